"""What a steady step asks of a GPU, counted on a simulated one. It is eager, and not captured."""

from __future__ import annotations

import tempfile
from argparse import Namespace
from typing import Any
from unittest import mock

from benchmarks.simulated_device import simulated_gpu
from ivme_train import train
from ivme_train.training.trainer import Trainer


def counted_steps(overrides: list[str]) -> dict[int, dict[str, int]]:
    """Trains, and gives each step's launches, host reads, and shapes that were new."""
    steps: dict[int, dict[str, int]] = {}
    real = Trainer.train_step

    def step(trainer: Trainer, number: int, *arguments: Any) -> Any:
        before = counts.launches, counts.reads, len(counts.shapes), counts.copies
        metrics = real(trainer, number, *arguments)
        steps[number] = {
            "launches": counts.launches - before[0],
            "host_reads": counts.reads - before[1],
            "copies_from_host": counts.copies - before[3],
            "new_shapes": len(counts.shapes) - before[2],
        }
        return metrics

    with simulated_gpu() as counts, mock.patch.object(Trainer, "train_step", step):
        train(overrides, quiet=True)
    return steps


def measure(arguments: Namespace) -> list[dict[str, Any]]:
    rows = []
    for recipe in (arguments.models or "null,quick").split(","):
        with tempfile.TemporaryDirectory() as out:
            chosen = [] if recipe == "null" else [f"recipe={recipe}"]
            settings = [*chosen, "steps=5", "eval_every=null", "data.max_bytes=1e6", f"out={out}"]
            rows.append({"recipe": recipe} | counted_steps([*settings, *arguments.overrides])[4])
    return rows

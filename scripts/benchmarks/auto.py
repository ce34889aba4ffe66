"""model=auto beside hand-made sizes. Each is a whole command with the same minutes=, timed."""

from __future__ import annotations

import math
import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks.common import Row, run_command
from ivme_train.planning.sizing import shape_of_width
from ivme_train.runs.folder import RunFolder


def _settings(name: str) -> list[str]:
    if name.isdecimal():
        shape = shape_of_width(int(name), 1e9).items()
        return ["recipe=portable", *(f"{key}={value}" for key, value in shape)]
    if name.startswith("auto"):  # such as auto+quick
        return ["model=auto", *(f"recipe={recipe}" for recipe in name.split("+")[1:])]
    return [f"model={name}", "recipe=fast"]


def measure(arguments: Namespace) -> list[Row]:
    minutes = float(next((o[8:] for o in arguments.overrides if o.startswith("minutes=")), 1))
    rows = []
    for name in (arguments.models or "auto+quick,auto,64,96,128,192,256,tiny").split(","):
        with tempfile.TemporaryDirectory() as out:
            took = run_command(
                *_settings(name), f"minutes={minutes}", *arguments.overrides, f"out={out}"
            )
            summary, spec = RunFolder(Path(out)).summary(), RunFolder(Path(out)).spec()
        rows.append(
            {
                "model": name,
                "width": spec.model.width,
                "steps": spec.steps,
                "seconds": took,
                "val_bpb": summary["val_bpb"],
                "best_val_bpb": summary["best_val_bpb"],
                "nats_per_byte": summary["val_bpb"] * math.log(2),
            }
        )
    return rows

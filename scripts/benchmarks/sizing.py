"""Which width does best in a given time. planning/sizing.py is fitted to this.

The time is the process's own, on one thread, so other programs may run meanwhile.
"""

from __future__ import annotations

import functools
import tempfile
import time
from argparse import Namespace

import numpy as np

from benchmarks.common import Row, configured, trained, without_out
from ivme_train import train
from ivme_train.model.size import body_matrices
from ivme_train.planning.cost import step_flops
from ivme_train.planning.sizing import shape_of_width

# Each budget in seconds, and the widths around its best.
LADDERS = {15: (32, 64, 96, 128), 60: (64, 96, 128, 160), 240: (96, 128, 192)}


def measure(arguments: Namespace) -> list[Row]:
    overrides, kept = without_out(arguments.overrides)
    rows = []
    for seconds in [arguments.size] if arguments.size else LADDERS:
        for width in (
            map(int, arguments.models.split(",")) if arguments.models else LADDERS[seconds]
        ):
            shape = [f"{key}={value}" for key, value in shape_of_width(width, 2e7).items()]
            spec = configured(*(settings := ["recipe=portable", *shape, "threads=1", *overrides]))
            steps = round(seconds / (pace := _step_seconds(*settings)))
            rows.append(
                {
                    "width": width,
                    "seconds": seconds,
                    "step_seconds": pace,
                    "step_gflop": step_flops(spec) / 1e9,
                    "tokens_per_parameter": steps * spec.step_tokens / body_matrices(spec.model),
                    "val_bpb": trained([*settings, f"steps={steps}"], kept)["val_bpb"],
                }
            )
    return rows


@functools.cache
def _step_seconds(*settings: str) -> float:
    times: list[float] = []
    with tempfile.TemporaryDirectory() as out:
        short = [*settings, "steps=50", "eval_every=null", f"out={out}"]
        train(short, lambda _: times.append(time.process_time()), quiet=True)
    return float(np.median(np.diff(times[1:-1]))) / 10

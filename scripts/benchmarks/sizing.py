"""Which width does best for a budget of arithmetic. planning/sizing.py is fitted to this."""

from __future__ import annotations

from argparse import Namespace

from benchmarks.common import Row, configured, trained, without_out
from ivme_train.model.size import body_matrices
from ivme_train.planning.lengths import step_flops
from ivme_train.planning.sizing import shape_of_width

# Each budget as a share of the largest, and the widths around its best.
LADDERS = {1 / 16: (32, 64, 96), 1 / 4: (64, 96, 128), 1: (96, 128, 160)}


def measure(arguments: Namespace) -> list[Row]:
    overrides, kept = without_out(arguments.overrides)
    rows = []
    for share, widths in LADDERS.items():
        budget = share * (arguments.size or 8000) * 1e9
        for width in map(int, arguments.models.split(",")) if arguments.models else widths:
            shape = [f"{key}={value}" for key, value in shape_of_width(width, 1e9).items()]
            spec = configured(*(settings := ["recipe=portable", *shape, *overrides]))
            steps = round(budget / step_flops(spec))
            rows.append(
                {
                    "width": width,
                    "gflop": round(budget / 1e9),
                    "tokens_per_parameter": steps * spec.step_tokens / body_matrices(spec.model),
                    "val_bpb": trained([*settings, f"steps={steps}"], kept)["val_bpb"],
                }
            )
            print(rows[-1], flush=True)
    return rows

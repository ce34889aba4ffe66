"""Take back one part of recipe=quick at a time, and train on equal tokens. --size is the steps."""

from __future__ import annotations

from argparse import Namespace

from benchmarks.common import Row, trained, without_out

TAKEN_BACK = {
    "nothing": [],
    "the seed": ["seed=1"],
    "induction head": ["counts.induction_head=false"],
    "first weights": ["counts.init=false"],
    "soft targets": ["counts.neighbors=0"],
    "context": ["model.context=256", "batch_size=8"],
}


def measure(arguments: Namespace) -> list[Row]:
    overrides, kept = without_out(arguments.overrides)
    common = ["recipe=quick", f"steps={arguments.size or 300}", *overrides]
    return [
        {"taken back": name, "val_bpb": trained([*common, *changes], kept)["val_bpb"]}
        for name, changes in TAKEN_BACK.items()
    ]

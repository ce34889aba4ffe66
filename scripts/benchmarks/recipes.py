"""Race the recipes and the optimizer presets on equal tokens. --size is the tokens."""

from __future__ import annotations

from argparse import Namespace

from benchmarks.common import Row, trained, without_out

ENTRANTS = {
    "recipe=quick": ["recipe=quick"],
    "the default": [],
    "optim=adamw": ["optim=adamw"],
    "optim=muon_hybrid": ["optim=muon_hybrid"],
}
DEFAULT_TOKENS = 614_400


def measure(arguments: Namespace) -> list[Row]:
    overrides, kept = without_out(arguments.overrides)
    length = f"tokens={arguments.size or DEFAULT_TOKENS}"
    rows = []
    for name, settings in ENTRANTS.items():
        summary = trained([*settings, length, *overrides], kept)
        rows.append(
            {
                "run": name,
                "steps": summary["steps"],
                "train_seconds": summary["train_seconds"],
                "val_bpb": summary["val_bpb"],
            }
        )
    return rows

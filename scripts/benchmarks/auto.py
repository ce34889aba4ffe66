"""Time model=auto beside fixed widths. Each is a whole command with the same minutes."""

from __future__ import annotations

import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks.common import Row, run_command
from ivme_train.runs.folder import RunFolder


def measure(arguments: Namespace) -> list[Row]:
    rows = []
    for width in (arguments.models or "auto,64,128,192").split(","):
        fixed_width = [] if width == "auto" else [f"model.width={width}"]
        with tempfile.TemporaryDirectory() as out:
            settings = ["model=auto", "minutes=1", *fixed_width, *arguments.overrides]
            seconds = run_command(*settings, f"out={out}")
            folder = RunFolder(Path(out))
            summary = folder.summary()
            rows.append(
                {
                    "asked": width,
                    "width": folder.spec().model.width,
                    "steps": summary["steps"],
                    "seconds": seconds,
                    "val_bpb": summary["val_bpb"],
                    "best_val_bpb": summary["best_val_bpb"],
                }
            )
    return rows

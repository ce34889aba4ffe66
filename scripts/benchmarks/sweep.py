"""Wall time of four values of decay_frac, with and without a shared trunk."""

from __future__ import annotations

import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks.common import Row, run_command
from ivme_train.files import read_json
from ivme_train.runs.sweep_index import SWEEP_FILE


def measure(arguments: Namespace) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        run_command(*arguments.overrides, "steps=2", "warmup=0", f"out={scratch}/warms-the-caches")
        for sweeper in ("trunk", "basic"):
            out = Path(scratch, sweeper)
            took = run_command(
                "-m",
                *arguments.overrides,
                "decay_frac=0.1,0.2,0.3,0.4",
                f"hydra/sweeper={sweeper}",
                f"out={out}",
            )
            steps = read_json(out / SWEEP_FILE)["steps_computed"]
            rows.append({"sweeper": sweeper, "steps_computed": steps, "seconds": took})
    return [row | {"speedup": rows[1]["seconds"] / row["seconds"]} for row in rows]

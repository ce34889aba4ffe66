"""A report on copies of one small run, each with a made-up log of 10,000 noisy records."""

from __future__ import annotations

import random
import shutil
import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks.common import Row, run_command
from benchmarks.kills import SMALL
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.records import Record

RECORDS = 10_000


def measure(arguments: Namespace) -> list[Row]:
    count, rng = arguments.size or 200, random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        first, runs, page = (Path(scratch, name) for name in ("first", "runs", "report.html"))
        run_command(*SMALL, "save_every=null", f"out={first}")
        record = next(iter(RunFolder(first).log))
        for number in range(count):
            copy = RunFolder(shutil.copytree(first, runs / str(number)))
            copy.log.replace(_noisy(record, rng) | {"step": i + 1} for i in range(RECORDS))
        took = run_command("report", str(runs), "--out", str(page))
        return [{"runs": count, "seconds": took, "megabytes": page.stat().st_size / 1e6}]


def _noisy(record: Record, rng: random.Random) -> Record:
    """Smooth curves would be simplified to a few points, and flatter the page's size."""
    noisy = dict(record)
    for key, value in record.items():
        if isinstance(value, dict):
            noisy[key] = _noisy(value, rng)
        elif isinstance(value, float):
            noisy[key] = (value or 1e-3) * rng.uniform(0.8, 1.2)
    return noisy

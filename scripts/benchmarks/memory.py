"""The planned memory and time of a run, beside what the run really takes."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace

from benchmarks.common import COMMAND, Row, megabytes, run_command
from ivme_train.errors import IvmeError


def measure(arguments: Namespace) -> list[Row]:
    """A name with a slash is a model to fine-tune."""
    return [_row(name, arguments) for name in (arguments.models or "tiny,p1,base,xl").split(",")]


def _row(name: str, arguments: Namespace) -> Row:
    chosen = ["recipe=finetune", f"init_from={name}"] if "/" in name else [f"model={name}"]
    settings = [*chosen, f"steps={arguments.size or 3}", *arguments.overrides]
    run_command("prepare", *settings)
    plan = json.loads(subprocess.check_output([*COMMAND, "plan", *settings, "--json"]))
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        process = subprocess.Popen([*COMMAND, *settings, f"out={out}"], stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise IvmeError(f"The run of {name} failed.")
    planned, peak = plan["peak_memory_bytes"] / 1e6, megabytes(usage.ru_maxrss)
    return {
        "model": name,
        "planned_mb": round(planned),
        "peak_mb": round(peak),
        "memory_ratio": planned / peak,
        "planned_seconds": " to ".join(f"{3600 * h:.0f}" for h in plan["hours"].values()),
        "seconds": round(time.perf_counter() - started),
    }

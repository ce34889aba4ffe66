"""Kills a small run at random moments, resumes it, and compares it with an unbroken one."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import random
import tempfile
import time
from argparse import Namespace
from pathlib import Path

from benchmarks.common import Row
from ivme_train import train
from ivme_train.runs.folder import RunFolder

# It saves after every step, so that many kills land inside a save.
SMALL = ["model.layers=2", "model.width=32", "model.ffn=64", "model.vocab_size=512", "seq_len=64"]
SMALL += ["batch_size=4", "micro_batch_size=2", "steps=100", "compile=false", "save_every=1"]
SMALL += ["log_every=1", "eval_every=30", "data.max_bytes=40000"]


def measure(arguments: Namespace) -> list[Row]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ivme_train.api.sweeps", "torch._dynamo"])
    rng, overrides = random.Random(0), [*SMALL, *arguments.overrides]
    row: Row = {"signal": "SIGKILL", "kills": 0, "inside_a_write": 0, "runs": 0, "identical": 0}
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        train([*overrides, f"out={scratch}/unbroken"])
        lifetime = (time.perf_counter() - started) / 4
        for number in itertools.count():
            if row["kills"] >= (arguments.size or 100):
                break
            out = Path(scratch, str(number))
            while True:
                process = context.Process(target=_quietly_train, args=([*overrides, f"out={out}"],))
                process.start()
                process.join(
                    rng.uniform(0, lifetime) if row["kills"] < (arguments.size or 100) else None
                )
                if process.exitcode is not None:
                    break
                process.kill()
                process.join()
                row["kills"] += 1
                row["inside_a_write"] += any(out.rglob("*.partial"))
            row["runs"] += 1
            row["identical"] += process.exitcode == 0 and _outcome(out) == _outcome(
                Path(scratch, "unbroken")
            )
    return [row]


def _quietly_train(overrides: list[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    train(overrides)


def _outcome(path: Path) -> object:
    folder = RunFolder(path)
    return folder.summary()["weights_sha256"], [r | {"tokens_per_s": 0} for r in folder.log]

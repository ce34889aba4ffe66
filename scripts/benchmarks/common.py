"""What the benchmarks share."""

from __future__ import annotations

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ivme_train import train
from ivme_train.config.composer import Composer
from ivme_train.config.run import RunSpec
from ivme_train.events import Listener
from ivme_train.files import checksum
from ivme_train.planning.resolve import resolve
from ivme_train.planning.sources import Sources
from ivme_train.runs.records import Summary
from ivme_train.runtime.cores import fastest_dtype

Row = dict[str, Any]
COMMAND = [sys.executable, "-m", "ivme_train"]
CPU_STEP_TOKENS = 4096


def configured(*overrides: str) -> RunSpec:
    config = Composer().config(overrides)
    return resolve(config, Sources(), Listener()).spec


def timed_config(*overrides: str) -> RunSpec:
    """With a batch that suits the device, and its data prepared in another process."""
    config = configured(*overrides)
    if config.device == "cpu":
        overrides = (f"batch_size={CPU_STEP_TOKENS // config.seq_len}", *overrides)
    run_command("prepare", *overrides)
    return configured(*overrides)


def peer_muon_step(matrices: list[torch.nn.Parameter]) -> Callable[[], None]:
    """torch.optim.Muon's step. It insists on bf16, so where that is slow we give it fp32."""
    optimizer = torch.optim.Muon(matrices, lr=0.02, weight_decay=0)
    dtype = fastest_dtype(matrices[0].device)
    if dtype == torch.bfloat16:
        return optimizer.step

    def step() -> None:
        with mock.patch.object(torch.Tensor, "bfloat16", lambda x: x.to(dtype, copy=True)):
            optimizer.step()

    return step


def seconds(work: Callable[[], object], device: str) -> float:
    wait = getattr(torch, device).synchronize
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def run_command(*arguments: str, command: Sequence[str] = COMMAND, **environment: str) -> float:
    """Runs ivme-train, and returns the seconds that it took."""
    started = time.perf_counter()
    subprocess.run(
        [*command, *arguments], env=os.environ | environment, stdout=sys.stderr, check=True
    )
    return time.perf_counter() - started


def peak_megabytes(device: str) -> int:
    """Of this process, or of its GPU."""
    if device == "cuda":
        return round(torch.cuda.max_memory_allocated() / 1e6)
    if sys.platform == "linux":  # where ru_maxrss starts at the parent's peak
        status = Path("/proc/self/status").read_text(encoding="utf-8")
        return round(megabytes(int(status.split("VmHWM:")[1].split()[0])))
    return round(megabytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))


def megabytes(max_rss: int) -> float:
    return max_rss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def without_out(overrides: list[str]) -> tuple[list[str], str | None]:
    """For a benchmark that makes many runs, and keeps them in out= if that is given."""
    outs = [override for override in overrides if override.startswith("out=")]
    return [o for o in overrides if o not in outs], outs[-1].removeprefix("out=") if outs else None


def trained(overrides: list[str], kept: str | None) -> Summary:
    """The summary of a run in this process. One that is in `kept` already is not trained again."""
    with tempfile.TemporaryDirectory() as scratch:
        name = checksum(overrides)[:12]
        return train(["eval_every=null", *overrides, f"out={kept or scratch}/{name}"])

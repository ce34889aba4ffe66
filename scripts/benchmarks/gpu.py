"""Training on an NVIDIA GPU, beside a compiled transformers Llama with fused AdamW.

Each side trains in a process of its own, one after the other, on the same batches.
"""

from __future__ import annotations

import multiprocessing
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch

from benchmarks.common import Row, configured
from benchmarks.peer import train_llama
from ivme_train import train
from ivme_train.model.size import flops_per_token
from ivme_train.planning.memory import peak_bytes
from ivme_train.runtime.devices import choose_device, hardware_name
from ivme_train.runtime.machine import peak_flops
from ivme_train.training.trainer import Trainer

BATCH_SIZES = {"tiny": 16, "p1": 64, "ivme_v3": 64, "base": 64, "xl": 32}
WARM, PROFILED = 20, 13  # the steps before the timed ones, and the one whose launches are counted


class Timer:
    """Call it between steps. It waits for the GPU only at the two ends of the timed steps."""

    def __init__(self, steps: int) -> None:
        self._steps, self._calls, self._times = steps, 0, list[float]()

    def __call__(self) -> None:
        self._calls += 1
        if self._calls in (WARM, WARM + self._steps):
            torch.cuda.synchronize()
            self._times.append(time.perf_counter())

    @property
    def step_seconds(self) -> float:
        return (self._times[1] - self._times[0]) / self._steps


def measure(arguments: Namespace) -> list[Row]:
    choose_device("cuda")
    return [_row(name, arguments) for name in (arguments.models or "tiny,ivme_v3,xl").split(",")]


def _row(model: str, arguments: Namespace) -> Row:
    steps = arguments.size or 50
    common = [f"model={model}", f"batch_size={BATCH_SIZES.get(model, 64)}", "device=cuda"]
    common += [f"steps={WARM + steps + 1}", "decay_frac=0", "eval_every=null", *arguments.overrides]
    spec = configured(*common)
    ours, peer = (_in_own_process(side, common, steps) for side in (_ours, _peer))
    speed, name = spec.step_tokens / ours["seconds"], hardware_name("cuda")
    peak = peak_flops(name)
    return {
        "model": model,
        "gpu": name,
        "step_tokens": spec.step_tokens,
        "ours_tokens_per_s": round(speed),
        "peer_tokens_per_s": round(spec.step_tokens / peer["seconds"]),
        "speedup": peer["seconds"] / ours["seconds"],
        "mfu": speed * flops_per_token(spec.model, spec.seq_len) / peak if peak else "unknown",
        "host_launches": ours["launches"],
        "kernels": ours["kernels"],
        "ours_peak_mb": ours["peak_mb"],
        "estimated_mb": round(peak_bytes(spec, 1) / 1e6),
        "peer_peak_mb": peer["peak_mb"],
    }


def _in_own_process(side: Any, settings: list[str], steps: int) -> Row:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        row: Row = pool.submit(side, settings, steps).result()
    return row


def _ours(settings: list[str], steps: int) -> Row:
    timer, real, events = Timer(steps), Trainer.train_step, list[Any]()

    def step(trainer: Trainer, number: int, *arguments: Any) -> Any:
        timer()
        if number != PROFILED:
            return real(trainer, number, *arguments)
        torch.cuda.synchronize()
        with torch.profiler.profile() as profile:
            metrics = real(trainer, number, *arguments)
            torch.cuda.synchronize()
        events.extend(profile.events())
        return metrics

    with tempfile.TemporaryDirectory() as out, mock.patch.object(Trainer, "train_step", step):
        train([*settings, f"out={out}"], quiet=True)
    calls = [event.name for event in events if event.name.startswith("cu")]
    return _result(timer) | {
        "launches": sum("Launch" in name or "Memcpy" in name for name in calls),
        "kernels": sum(event.device_type.name == "CUDA" for event in events),
    }


def _peer(settings: list[str], steps: int) -> Row:
    train_llama(configured("optim=adamw", *settings), timer := Timer(steps))
    return _result(timer)


def _result(timer: Timer) -> Row:
    return {"seconds": timer.step_seconds, "peak_mb": round(torch.cuda.max_memory_reserved() / 1e6)}

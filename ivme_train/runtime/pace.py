"""How fast this machine multiplies matrices. It is measured once, so that plans repeat."""

from __future__ import annotations

import time

import torch

from ivme_train.runtime.cores import using_threads

# The share of that rate which a whole training step reaches, by its FLOPs. The GPU's is a guess.
STEP_EFFICIENCY = {"cpu": 0.5, "cuda": 0.25, "mps": 0.25}
PROBE_SECONDS = 0.3


def step_flops_per_second(device: str, dtype: torch.dtype, threads: int) -> float:
    size = 384 if device == "cpu" else 4096
    matrix, wait = torch.ones(size, size, dtype=dtype, device=device), getattr(torch, device)
    times: list[float] = []
    with using_threads(1):  # one core's best time is the least disturbed by other programs
        while len(times) < 3 or sum(times) < PROBE_SECONDS:
            started = time.perf_counter()
            torch.mm(matrix, matrix)
            wait.synchronize()
            times.append(time.perf_counter() - started)
    cores = threads**0.9 if device == "cpu" else 1
    return float(2 * size**3 / min(times) * cores * STEP_EFFICIENCY[device])

"""Short measurements of this host, from which a step's time is estimated."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

from ivme_train.config.model import ModelConfig
from ivme_train.model.build import new_model
from ivme_train.model.size import forward_pass
from ivme_train.runtime.cores import map_on_cores, using_threads
from ivme_train.runtime.devices import keep_freed_memory
from ivme_train.training.replicas import MAX_REPLICAS

PROBE_SECONDS = 0.3
WARM_UPS = 2  # the first calls fetch memory from the system, and take up to twice as long
# So narrow that little of its time goes into matrix products.
NARROW_MODEL = ModelConfig(
    layers=2,
    width=32,
    heads=1,
    kv_heads=None,
    ffn=64,
    vocab_size=256,
    context=32,
    rope_theta=10_000,
    norm_eps=1e-5,
    tie_embeddings=True,
    qk_norm=True,
    xsa=False,
    init_std=0.02,
)
NARROW_SEQUENCES = 128


def matmul_rate(device: str, dtype: torch.dtype) -> float:
    """FLOPs a second. One core's best time is the least disturbed by other programs."""
    size = 384 if device == "cpu" else 4096
    matrix = torch.ones(size, size, dtype=dtype, device=device)

    def multiply() -> None:
        torch.mm(matrix, matrix)
        torch.get_device_module(device).synchronize()

    with using_threads(1):
        return 2 * size**3 / min(_times(multiply))


def activation_rate(threads: int) -> float:
    """The bytes of activations that a CPU takes through both passes in a second, in eager mode.

    Norms, gates and sums are bound by memory, so their time does not follow from the FLOPs.
    """
    models = [new_model(NARROW_MODEL, 0) for _ in range(min(threads, MAX_REPLICAS))]
    ids = torch.zeros(NARROW_SEQUENCES, NARROW_MODEL.context, dtype=torch.int64)

    def step() -> None:
        map_on_cores(lambda model: model.hidden_states(ids).sum().backward(), models, len(models))

    keep_freed_memory()  # as training does
    with using_threads(threads), torch.enable_grad():
        seconds = statistics.median(_times(step))
    return len(models) * ids.numel() * forward_pass(NARROW_MODEL).saved_bytes / seconds


def _times(work: Callable[[], None]) -> list[float]:
    for _ in range(WARM_UPS):
        work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < PROBE_SECONDS:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return times

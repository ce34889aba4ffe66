"""Copies of the model, one for each CPU thread, for a CPU that runs torch's own operations.

In a small model those are too short to split among threads, so each thread gets micro-batches of
its own. Replicas share their weights, but not their gradients. A GPU has just the model itself,
and so have the CPU's kernels, which divide their work among any number of threads.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Container
from typing import TypeVar

import torch
from torch import Tensor, nn

from ivme_train.config.run import RunSpec
from ivme_train.model.protocol import Model
from ivme_train.runtime.cores import map_on_cores
from ivme_train.runtime.devices import MPS_LONGEST_SUM
from ivme_train.runtime.kernels import HAS_THREADS

T = TypeVar("T")
Forward = Callable[..., Tensor]  # gives a replica's hidden states

# k threads that share every operation of one replica are taken to be k to this power times as fast.
THREAD_SCALING = 0.6
# A model has operations long enough for one more thread with each this much of its width.
WIDTH_PER_THREAD = 256
# Python runs one replica at a time. Its part of a pass takes about as long as the arithmetic for
# this many tokens times the square of the width.
PYTHON_WORK = 2**20
# On a CPU, a micro-batch with a larger residual stream costs memory and gains no speed.
CPU_MICRO_BATCH_ELEMENTS = 2**18


def divide_batch(spec: RunSpec, sequences: int, processes: int) -> tuple[int, int]:
    """Return the number of replicas for a process's `sequences`, and a micro-batch's rows."""
    at_once = min(spec.micro_batch_size or sequences, sequences)
    if spec.device == "mps":  # a weight's gradient is a sum over the micro-batch's tokens
        return 1, min(at_once, max(1, MPS_LONGEST_SUM // spec.seq_len))
    if spec.device != "cpu":
        return 1, at_once
    threads = spec.threads
    replicas = 1
    shares_every_pass = spec.uses_cpu_kernels and HAS_THREADS
    if processes == 1 and not (spec.model._target_ or shares_every_pass):
        replicas = _fastest_count(spec, sequences, at_once)
    fits = CPU_MICRO_BATCH_ELEMENTS * (threads // replicas) // (spec.seq_len * spec.model.width)
    limit = max(1, min(at_once // replicas, fits))
    # Equal micro-batches let the matrix libraries reuse their plans.
    even = max(n for n in range(1, limit + 1) if sequences // replicas % n == 0)
    return replicas, even if 2 * even >= limit else limit


def _fastest_count(spec: RunSpec, sequences: int, at_once: int) -> int:
    """Return the number of replicas that uses the threads best. They get equal shares of rows."""
    width = spec.model.width
    # n replicas each compute for work / n while Python takes n, so the root of the work is best.
    work = sequences * spec.seq_len * width**2 // PYTHON_WORK
    most = min(at_once, max(2, math.isqrt(work)), spec.threads // max(1, width // WIDTH_PER_THREAD))
    counts = [count for count in range(1, max(1, most) + 1) if sequences % count == 0]
    return max(counts, key=lambda count: count * (spec.threads // count) ** THREAD_SCALING)


class Replicas:
    """The model and its copies, each with its forward pass for training."""

    def __init__(self, model: Model, count: int, forward_of: Callable[[Model], Forward]) -> None:
        self._models = [model, *(_with_own_gradients(model) for _ in range(count - 1))]
        self._forwards = [forward_of(own) for own in self._models]

    def map(self, run: Callable[[Forward, Model, int], T], count: int) -> list[T]:
        """Call `run` for each index below `count`, which the replicas share out among them."""
        replicas = len(self._models)
        results: dict[int, T] = {}

        def work(replica: int) -> None:
            for index in range(replica, count, replicas):
                results[index] = run(self._forwards[replica], self._models[replica], index)

        map_on_cores(work, range(replicas), replicas)
        return [results[index] for index in range(count)]

    def sum_gradients(self, may_be_sparse: Container[Tensor]) -> None:
        """Give the model the sum of all gradients, in a fixed order so that it repeats."""
        for total, *parts in zip(*(own.parameters() for own in self._models), strict=True):
            gradient = total.grad
            if gradient is None:
                continue
            if gradient.is_sparse and total not in may_be_sparse:
                gradient = torch.zeros_like(total).add_(gradient)
            for part in parts:
                if part.grad is not None:
                    gradient += part.grad
                part.grad = None
            total.grad = _coalesced(gradient) if gradient.is_sparse else gradient


def _coalesced(gradient: Tensor) -> Tensor:
    """Return the gradient with each row listed once. Autograd forgets when that is so already."""
    if (gradient._indices().diff() > 0).all():
        return gradient._coalesced_(True)
    return gradient.coalesce()


def _with_own_gradients(model: Model) -> Model:
    """Return a copy of the model whose parameters use the same memory."""
    shared = {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, shared)

"""Copies of the model, one for each CPU thread. Any other device has just the model itself.

A small model's operations are too short to split among threads, so each thread gets micro-batches
of its own. Replicas share their weights, but not their gradients.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

from ivme_train.config.run import RunSpec
from ivme_train.model.protocol import Model
from ivme_train.runtime.compiler import Compile, compiler_for, eager
from ivme_train.runtime.cores import map_on_cores
from ivme_train.runtime.devices import DTYPES, MPS_LONGEST_SUM
from ivme_train.runtime.world import World

T = TypeVar("T")
Forward = Callable[..., Tensor]  # a replica's hidden states

# Each replica needs its own gradients and its turn with Python's lock, so many do not pay.
MAX_REPLICAS = 4
# On a CPU, a micro-batch with a larger residual stream costs memory and gains no speed.
CPU_MICRO_BATCH_ELEMENTS = 2**18


def divide_batch(spec: RunSpec, sequences: int, processes: int) -> tuple[int, int]:
    """The number of replicas, and the sequences in each of their micro-batches."""
    at_once = min(spec.micro_batch_size or sequences, sequences)
    if spec.device == "mps":  # a weight's gradient is a sum over the micro-batch's tokens
        return 1, min(at_once, max(1, MPS_LONGEST_SUM // spec.seq_len))
    if spec.device != "cpu":
        return 1, at_once
    threads = spec.threads
    most = min(MAX_REPLICAS, at_once) if processes == 1 and not spec.model._target_ else 1
    replicas = max(n for n in range(1, most + 1) if threads % n == sequences % n == 0)
    fits = CPU_MICRO_BATCH_ELEMENTS * (threads // replicas) // (spec.seq_len * spec.model.width)
    limit = max(1, min(at_once // replicas, fits))
    # Equal micro-batches need only one compiled shape.
    even = max(n for n in range(1, limit + 1) if sequences // replicas % n == 0)
    return replicas, even if 2 * even >= limit else limit


class Replicas:
    def __init__(self, model: Model, spec: RunSpec, world: World) -> None:
        count, self.rows = divide_batch(spec, len(world.share(spec.batch_size)), world.size)
        self.compile: Compile = eager
        if spec.compile:
            frozen = tuple(not parameter.requires_grad for parameter in model.parameters())
            sizes = spec.model, spec.seq_len, spec.batch_size, world.size, count, self.rows
            modes = frozen, model.head.device, spec.precision, spec.tf32, spec.deterministic
            self.compile = compiler_for((sizes, modes), spec.threads // count)
        self.model = model
        self._models = [model, *(_with_own_gradients(model) for _ in range(count - 1))]
        dtype = DTYPES[spec.precision]
        self._forwards = [own.for_training(dtype, self.compile) for own in self._models]

    def map(self, run: Callable[[Forward, Model, int], T], count: int, may_compile: int) -> list[T]:
        """Runs each index below `count` on some replica.

        The compiler patches global state, so those below `may_compile` run one at a time.
        """
        replicas, lock, results = len(self._models), threading.Lock(), dict[int, T]()

        def work(replica: int) -> None:
            for index in range(replica, count, replicas):
                with lock if index < may_compile else contextlib.nullcontext():
                    results[index] = run(self._forwards[replica], self._models[replica], index)

        map_on_cores(work, range(replicas), replicas)
        return [results[index] for index in range(count)]

    def sum_gradients(self) -> None:
        """Into the model's own, and in a fixed order, so that the sum is reproducible."""
        for replica in self._models[1:]:
            for total, part in zip(self.model.parameters(), replica.parameters(), strict=True):
                if total.grad is not None and part.grad is not None:
                    total.grad += part.grad
                part.grad = None


def _with_own_gradients(model: Model) -> Model:
    shared = {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, shared)

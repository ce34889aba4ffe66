"""Gradient accumulation: a batch's forward and backward passes, in micro-batches.

A small model's operations are too short to split among CPU threads. So each thread gets a replica
of the model and micro-batches of its own. Replicas share their weights, but not their gradients.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from ivme_train.config.run import RunSpec
from ivme_train.model.protocol import Model
from ivme_train.objectives.protocol import Batch, Objective
from ivme_train.optim.rowwise import sparse_parameters
from ivme_train.runtime.compiler import Compile, compiler_for, eager
from ivme_train.runtime.cores import map_on_cores
from ivme_train.runtime.devices import DTYPES, MPS_LONGEST_SUM
from ivme_train.runtime.world import World
from ivme_train.training.exchange import GradientAllReduce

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


class Gradients:
    def __init__(self, model: Model, spec: RunSpec, world: World) -> None:
        replicas, self.rows = divide_batch(spec, len(world.share(spec.batch_size)), world.size)
        self.compile: Compile = eager
        if spec.compile:
            frozen = tuple(not parameter.requires_grad for parameter in model.parameters())
            sizes = spec.model, spec.seq_len, spec.batch_size, world.size, replicas, self.rows
            modes = frozen, model.head.device, spec.precision, spec.tf32, spec.deterministic
            self.compile = compiler_for((sizes, modes), spec.threads // replicas)
        self.model, self._sparse = model, sparse_parameters(model)
        self._replicas = [model, *(_with_own_gradients(model) for _ in range(replicas - 1))]
        self._dtype = DTYPES[spec.precision]
        self._forwards = [own.for_training(self._dtype, self.compile) for own in self._replicas]
        self._all_reduce = GradientAllReduce(model, self._sparse) if world.size > 1 else None
        self._is_compiling = spec.compile

    def backward(self, objective: Objective, batch: Batch, scale: Tensor | None) -> Tensor:
        """Leaves the mean gradient, times `scale`. Returns this rank's part of the mean loss."""
        starts = range(0, len(batch.inputs["ids"]), self.rows)

        def run(forward: Forward, model: Model, index: int) -> Tensor:
            if self._all_reduce and index == len(starts) - 1:
                self._all_reduce.before_last_micro_batch()
            micro_batch = batch.rows(slice(starts[index], starts[index] + self.rows))
            hidden = forward(**micro_batch.inputs)
            loss = objective.loss(model, hidden, micro_batch) / batch.shared["scored"]
            (loss if scale is None else loss * scale).backward()
            return loss.detach()

        self.model.zero_grad()
        if self._all_reduce:
            self._all_reduce.zero()
        with torch.enable_grad():
            losses = self.on_replicas(run, len(starts), len(starts) if self._is_compiling else 0)
        self._is_compiling = False
        for replica in self._replicas[1:]:  # in a fixed order, so that the sum is reproducible
            for total, part in zip(self.model.parameters(), replica.parameters(), strict=True):
                if total.grad is not None and part.grad is not None:
                    total.grad += part.grad
                part.grad = None
        if self._all_reduce:
            self._all_reduce.finish()
        for table in self._sparse:
            table.grad = cast(Tensor, table.grad).coalesce()
        return torch.stack(losses).sum()

    def on_replicas(
        self, run: Callable[[Forward, Model, int], T], count: int, may_compile: int
    ) -> list[T]:
        """Runs each index below `count` on some replica.

        The compiler patches global state, so those below `may_compile` run one at a time.
        """
        replicas, lock, results = len(self._replicas), threading.Lock(), dict[int, T]()

        def work(replica: int) -> None:
            for index in range(replica, count, replicas):
                with lock if index < may_compile else contextlib.nullcontext():
                    results[index] = run(self._forwards[replica], self._replicas[replica], index)

        map_on_cores(work, range(replicas), replicas)
        return [results[index] for index in range(count)]


def _with_own_gradients(model: Model) -> Model:
    shared = {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, shared)

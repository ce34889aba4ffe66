"""Runs the model over a batch, in passes that suit the device."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import threading
from collections.abc import Callable, Hashable
from typing import cast

import torch
from torch import Tensor, nn

from ivme_train.config.run import Config, RunSpec
from ivme_train.data.dataset import Source
from ivme_train.model.loss import NextTokenLoss
from ivme_train.model.transformer import Transformer
from ivme_train.runtime.cores import map_on_cores
from ivme_train.runtime.devices import DTYPES
from ivme_train.runtime.world import World
from ivme_train.training.exchange import GradientExchange
from ivme_train.training.feed import Batch
from ivme_train.training.validation import held_out_batches

# Each lane needs its own gradients and its turn with Python's lock, so many lanes do not pay.
MAX_LANES = 4
# On a CPU, passes with a residual stream larger than this cost memory and gain no speed.
CPU_PASS_ELEMENTS = 2**18


def most_cpu_sequences(config: Config, threads: int) -> int:
    return CPU_PASS_ELEMENTS * threads // ((config.seq_len or 1) * config.model.width)


def plan_passes(spec: RunSpec, sequences: int, processes: int) -> tuple[int, int]:
    """How many lanes run side by side, and the sequences in each of their passes.

    On a CPU, a lane is a share of the threads that works through passes of its own.
    """
    at_once = min(spec.micro_batch_size or sequences, sequences)
    if spec.device != "cpu":
        return 1, at_once
    threads = spec.threads
    most = MAX_LANES if processes == 1 else 1
    lanes = max(n for n in range(1, min(most, at_once) + 1) if threads % n == sequences % n == 0)
    fits = most_cpu_sequences(spec, threads // lanes)
    limit = max(1, min(at_once // lanes, fits))
    # Equal passes need only one compiled shape.
    even = max(n for n in range(1, limit + 1) if sequences // lanes % n == 0)
    return lanes, even if 2 * even >= limit else limit


@functools.lru_cache(maxsize=1)
def _compiled_loss(dtype: torch.dtype, threads: int, _shapes: Hashable) -> NextTokenLoss:
    """Jobs of the same shape share their kernels. Any other starts with a clean compiler."""
    torch.compiler.reset()
    return NextTokenLoss(dtype, compiled=True, threads=threads)


class Passes:
    def __init__(self, model: Transformer, spec: RunSpec, world: World) -> None:
        self._spec, self._world, self._device = spec, world, model.head.device
        lanes, self._rows = plan_passes(spec, len(world.share(spec.batch_size)), world.size)
        self._lanes = [model, *(_with_own_gradients(model) for _ in range(lanes - 1))]
        self._tables = [model.ngrams.weight] if model.ngrams and model.ngrams.sparse else []
        self._exchange = GradientExchange(model, self._tables) if world.size > 1 else None
        dtype = DTYPES[spec.precision]
        frozen = tuple(not parameter.requires_grad for parameter in model.parameters())
        sizes = (spec.model, spec.seq_len, spec.batch_size, world.size, lanes, self._rows)
        shapes = (*sizes, frozen, self._device, spec.deterministic)
        self._loss = (
            _compiled_loss(dtype, spec.threads // lanes, shapes)
            if spec.compile
            else NextTokenLoss(dtype, compiled=False)
        )

    def backward(self, batch: Batch, scale: float = 1) -> Tensor:
        """Leaves `scale` times the mean gradient. Returns this rank's part of the loss."""
        passes = list(
            zip(batch.inputs.split(self._rows), batch.targets.split(self._rows), strict=True)
        )
        noises = [None] * len(passes) if batch.noise is None else batch.noise.split(self._rows)

        def run(model: Transformer, index: int) -> Tensor:
            if self._exchange and index == len(passes) - 1:
                self._exchange.before_last_pass()
            total = self._loss(model, *passes[index], True, batch.shortlist, noises[index])
            loss = total / batch.scored
            (loss if scale == 1 else loss * scale).backward()  # type: ignore[no-untyped-call]
            return loss.detach()

        self._lanes[0].zero_grad()
        if self._exchange:
            self._exchange.zero()
        with torch.enable_grad():
            losses = self._on_lanes(run, len(passes), self._loss, training=True)
        for lane in self._lanes[1:]:  # in a fixed order, so that the sum is reproducible
            for total, part in zip(self._lanes[0].parameters(), lane.parameters(), strict=True):
                if total.grad is not None and part.grad is not None:
                    total.grad += part.grad
                part.grad = None
        if self._exchange:
            self._exchange.finish()
        for table in self._tables:
            table.grad = cast(Tensor, table.grad).coalesce()
        return losses.sum()

    def total_nats(self, source: Source, end_id: int) -> float:
        """The loss summed over the source's validation text."""
        batches = held_out_batches(
            source, end_id, self._spec.seq_len, self._rows, self._world, self._device
        )
        # Conversations come in many shapes, each of which would be compiled.
        loss = NextTokenLoss(self._loss.dtype, compiled=False) if source.is_chat else self._loss
        losses = self._on_lanes(
            lambda model, index: loss.score(model, *batches[index]), len(batches), loss, False
        )
        return self._world.sum_number(math.fsum(losses.tolist()))

    def _on_lanes(
        self,
        run: Callable[[Transformer, int], Tensor],
        passes: int,
        loss: NextTokenLoss,
        training: bool,
    ) -> Tensor:
        cold = loss.compiled and training not in loss.warm_modes
        count, turn = len(self._lanes), threading.Lock()
        losses = torch.zeros(passes, device=self._device)

        def run_lane(lane: int) -> None:
            for index in range(lane, passes, count):
                # The compiler patches global state, so lanes take turns while it may be at work.
                # Scoring has a single shape, which the first pass compiles.
                may_compile = cold and (training or index < count)
                with turn if may_compile else contextlib.nullcontext():
                    losses[index] = run(self._lanes[lane], index)

        map_on_cores(run_lane, range(count), count)
        loss.warm_modes.add(training)
        return losses


def _with_own_gradients(model: Transformer) -> Transformer:
    """A twin that shares the model's weights."""
    shared = {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, shared)

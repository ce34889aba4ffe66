"""Gradient accumulation: a batch's forward and backward passes, in micro-batches."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.model.protocol import Model
from ivme_train.optim.rowwise import sparse_parameters
from ivme_train.runtime.world import World
from ivme_train.training.distributed import GradientAllReduce
from ivme_train.training.losses.protocol import Batch, Objective
from ivme_train.training.replicas import Forward, Replicas


class Gradients:
    def __init__(self, model: Model, spec: RunSpec, world: World) -> None:
        self.model, self.replicas = model, Replicas(model, spec, world)
        self._sparse, self._is_compiling = sparse_parameters(model), spec.compile
        self._all_reduce = GradientAllReduce(model, self._sparse) if world.size > 1 else None

    def backward(self, objective: Objective, batch: Batch, scale: Tensor | None) -> Tensor:
        """Leaves the mean gradient, times `scale`. Returns this rank's part of the mean loss."""
        micro_batches = batch.split(self.replicas.rows)
        count = len(micro_batches)

        def run(forward: Forward, model: Model, index: int) -> Tensor:
            if self._all_reduce and index == count - 1:
                self._all_reduce.before_last_micro_batch()
            hidden = forward(**micro_batches[index].inputs)
            loss = objective.loss(model, hidden, micro_batches[index]) / batch.shared["scored"]
            (loss if scale is None else loss * scale).backward()
            return loss.detach()

        self.model.zero_grad()
        if self._all_reduce:
            self._all_reduce.zero()
        with torch.enable_grad():
            losses = self.replicas.map(run, count, may_compile=count if self._is_compiling else 0)
        self._is_compiling = False
        self.replicas.sum_gradients()
        if self._all_reduce:
            self._all_reduce.finish()
        for table in self._sparse:
            table.grad = cast(Tensor, table.grad).coalesce()
        return torch.stack(losses).sum()

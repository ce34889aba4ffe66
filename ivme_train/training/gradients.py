"""Gradient accumulation: a batch's forward and backward passes, in micro-batches."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.model.protocol import Model
from ivme_train.model.transformer import Transformer
from ivme_train.optim.groups import Group
from ivme_train.optim.statistics import elements
from ivme_train.runtime.compiler import Compile, compiler_for, eager
from ivme_train.runtime.devices import DTYPES
from ivme_train.runtime.world import World
from ivme_train.training.batch import Batch
from ivme_train.training.distributed import GradientAllReduce
from ivme_train.training.fused.transformer import fused_forward
from ivme_train.training.losses.objective import Objective
from ivme_train.training.replicas import Forward, Replicas, divide_batch


class Gradients:
    """Computes the gradient of a step's batch, over micro-batches, threads and ranks."""

    def __init__(self, model: Model, spec: RunSpec, world: World, groups: list[Group]) -> None:
        self.model = model
        self._dtype = DTYPES[spec.precision]
        sequences = len(world.share(spec.batch_size))
        replicas, self.micro_batch_rows = divide_batch(spec, sequences, world.size)
        self.compile: Compile = eager
        if spec.uses_torch_compile:
            frozen = tuple(not parameter.requires_grad for parameter in model.parameters())
            sizes = (spec.model, spec.seq_len, spec.batch_size, world.size, self.micro_batch_rows)
            modes = (frozen, model.head.device, spec.precision, spec.tf32, spec.deterministic)
            self.compile = compiler_for((sizes, modes))

        def forward_of(replica: Model) -> Forward:
            if spec.uses_cpu_kernels:
                return fused_forward(replica, self._dtype)
            return replica.for_training(self._dtype, self.compile)

        # A replica uses few rows of the embedding and the head, so it is quicker to pass on only
        # those. Over several micro-batches, such lists of rows would keep growing.
        self.sparse_tables = replicas > 1 and replicas * self.micro_batch_rows == sequences
        if self.sparse_tables:
            cast(Transformer, model).embed.sparse = True
        # Only the kernels' AdamW takes such a list. Every other optimizer gets a dense gradient.
        adamw = [p for g in groups if g.rule.optimizer == "adamw" for p in g.parameters.values()]
        self._may_be_sparse = set(adamw if spec.is_all_on_cpu_kernels else ())
        self._replicas = Replicas(model, replicas, forward_of)
        self._all_reduce = GradientAllReduce(model) if world.size > 1 else None

    def backward(self, objective: Objective, batch: Batch, scale: Tensor | None) -> Tensor:
        """Set the gradients to those of the mean loss, times `scale`.

        Return this rank's part of the mean loss.
        """
        micro_batches = batch.split(self.micro_batch_rows)

        def run(forward: Forward, model: Model, index: int) -> Tensor:
            if self._all_reduce and index == len(micro_batches) - 1:
                self._all_reduce.before_last_micro_batch()
            micro_batch = micro_batches[index]
            hidden = forward(**micro_batch.inputs)
            loss = objective.loss(model, hidden, micro_batch) / batch.shared["scored_tokens"]
            (loss if scale is None else loss * scale).backward()
            return loss.detach()

        self.model.zero_grad()
        if self._all_reduce:
            self._all_reduce.zero()
        with torch.enable_grad():
            losses = self._replicas.map(run, len(micro_batches))
        self._replicas.sum_gradients(self._may_be_sparse)
        if self._all_reduce:
            self._all_reduce.finish()
        return torch.stack(losses).sum()

    def stop_compiling(self) -> None:
        """Run the model in eager mode from now on. Only a GPU compiles, so it has no copies."""
        self.compile = eager
        self._replicas = Replicas(self.model, 1, lambda own: own.for_training(self._dtype, eager))

    def multiply(self, factor: Tensor) -> None:
        """Multiply every gradient in place."""
        if factor.is_cpu and factor == 1:
            return
        gradients = [elements(p.grad) for p in self.model.parameters() if p.grad is not None]
        torch._foreach_mul_(gradients, factor)

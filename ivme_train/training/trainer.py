"""One training step, from a batch to an update.

On a GPU the step never reads a value back, so the host queues the next steps while the GPU works.
Even the choice to skip a step is a tensor. `metrics.read` fetches what happened afterwards.
"""

from __future__ import annotations

import contextlib
import functools

import torch
from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.model.protocol import Model
from ivme_train.optim import statistics
from ivme_train.optim.groups import split_parameters
from ivme_train.optim.hybrid import HybridOptimizer
from ivme_train.optim.rowwise import use_sparse_gradients
from ivme_train.runtime.devices import DTYPES, pinned
from ivme_train.runtime.seeding import seeded
from ivme_train.runtime.world import World
from ivme_train.training.cuda_graphs import captured
from ivme_train.training.distributed import MuonShards
from ivme_train.training.gradients import Gradients
from ivme_train.training.loader import Loader
from ivme_train.training.loss_scale import LossScale
from ivme_train.training.losses.choose import choose_objective
from ivme_train.training.losses.protocol import Batch
from ivme_train.training.metrics import Metrics, StepMeter


class Trainer:
    def __init__(
        self, model: Model, spec: RunSpec, data: Dataset, world: World, loss_scale: float
    ) -> None:
        self.model, self.data, self.world, self.device = model, data, world, model.head.device
        self.groups = split_parameters(model, spec.optim.groups)
        for group in self.groups:
            for parameter in group.parameters.values():
                parameter.requires_grad_(group.rule.optimizer != "frozen")
        use_sparse_gradients(model, self.groups)
        self.shards = MuonShards(self.groups, world)
        # Newton-Schulz squares numbers that are already too small for fp16.
        dtype = torch.float32 if spec.precision == "fp16" else DTYPES[spec.precision]
        self.optimizer = HybridOptimizer(
            self.groups, spec.optim, spec.peak_rates, dtype, self.shards.elsewhere, spec.seed
        )
        self.gradients = Gradients(model, spec, world)
        self.objective = choose_objective(spec, model, data, self.gradients.replicas.compile)
        self.loss_scale = LossScale(loss_scale, self.device) if spec.precision == "fp16" else None
        self._captured = None
        can_capture = model.static_graph and self.optimizer.is_asynchronous and world.size == 1
        if spec.cuda_graph and self.device.type == "cuda" and can_capture:
            self._captured = captured(self.device)
        self.follow(spec)

    def follow(self, spec: RunSpec) -> None:
        """A run in minutes learns late where its decay begins, and so which batches come next."""
        self.spec = spec
        self.loader = Loader(self.data, spec, self.world, self.model, self.objective)

    def step(self, step: int, multiplier: float, measure: bool) -> Metrics:
        """`multiplier` is the schedule's. With `measure`, the result has the groups' statistics."""
        batch = self.loader.batch(step)
        if self.optimizer.is_asynchronous:
            batch.shared["multiplier"] = pinned(torch.tensor(multiplier), self.device)
        if self.loss_scale:
            self.loss_scale.grow_if_due(step)
        update = functools.partial(self._update, step, multiplier, measure)
        if self._captured:
            return self._captured(update, batch, measure)
        is_pinned = self.device.type == "cuda"
        batch = batch.map(lambda tensor: tensor.to(self.device, non_blocking=is_pinned))
        with self._random_numbers(step):
            metrics = update(batch)
            # Where reading is free, a step that overflowed fp16 is taken again at a lower scale.
            while not self.optimizer.is_asynchronous and self.loss_scale and self.loss_scale.fell:
                metrics = update(batch)
        return metrics

    def _update(self, step: int, multiplier: float, measure: bool, batch: Batch) -> Metrics:
        scale = self.loss_scale.value if self.loss_scale else None
        loss = self.world.sum(self.gradients.backward(self.objective, batch, scale))
        if scale is not None:
            self._multiply_gradients(1 / scale)
        group_norms = statistics.gradient_norms(self.groups, self.device)
        grad_norm = statistics.total_norm(group_norms)
        # A bad step is skipped, not zeroed: Muon would still take a full step along its momentum.
        skip = ~(loss.isfinite() & grad_norm.isfinite())
        meter = StepMeter(self.groups, self.spec.stats, self.world) if measure else None
        if limit := self.spec.grad_clip:
            self._multiply_gradients((limit / grad_norm).clamp(max=1).float())
        rate = batch.shared.get("multiplier", multiplier)
        self.optimizer.step(step, rate, skip, meter.errors if meter else None)
        self.shards.share_weights()
        if self.loss_scale:
            self.loss_scale.update(overflowed=skip & loss.isfinite())
        return Metrics.of(loss, group_norms, scale, meter)

    def _multiply_gradients(self, factor: Tensor) -> None:
        grads = map(statistics.dense_gradient, self.model.parameters())
        torch._foreach_mul_([grad for grad in grads if grad is not None], factor)

    def _random_numbers(self, step: int) -> contextlib.AbstractContextManager[None]:
        if self.model.static_graph:
            return contextlib.nullcontext()
        return seeded(self.device, self.spec.seed, step, self.world.rank)

    def weight_rms(self) -> dict[str, float]:
        return statistics.weight_rms(self.groups, self.device)

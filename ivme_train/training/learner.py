"""The model, its optimizers and its data: everything that one step touches."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.model.transformer import Transformer
from ivme_train.optim import statistics
from ivme_train.optim.groups import split_parameters
from ivme_train.optim.hybrid import HybridOptimizer
from ivme_train.runs.checkpoint import Progress
from ivme_train.runtime.devices import DTYPES
from ivme_train.runtime.world import World
from ivme_train.training.exchange import MuonShards
from ivme_train.training.feed import Batch, Feed, to_device
from ivme_train.training.passes import Passes
from ivme_train.training.validation import scores

STEPS_TO_DOUBLE_SCALE, LARGEST_SCALE = 500, 2.0**24


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    skipped: bool
    clipped: bool
    statistics: dict[str, Any]  # empty unless the step was measured or skipped
    votes: list[float]


class Learner:
    def __init__(self, model: Transformer, spec: RunSpec, data: Dataset, world: World) -> None:
        self.model, self.spec, self.data, self.world = model, spec, data, world
        self.device = model.head.device
        self.groups = split_parameters(model, spec.optim.groups)
        for group in self.groups:
            for parameter in group.parameters.values():
                parameter.requires_grad_(group.rule.optimizer != "frozen")
            if model.ngrams and "ngrams.weight" in group.parameters:
                model.ngrams.sparse = group.rule.optimizer == "rowwise"
        self.shards = MuonShards(self.groups, world)
        # Newton-Schulz squares numbers that are already too small for fp16.
        dtype = torch.float32 if spec.precision == "fp16" else DTYPES[spec.precision]
        self.optimizer = HybridOptimizer(
            self.groups, spec.optim, spec.peak_rates, dtype, self.shards.elsewhere, spec.seed
        )
        self.passes = Passes(model, spec, world)
        self.follow(spec)

    def follow(self, spec: RunSpec) -> None:
        """A run in minutes learns late where its decay begins, and so which batches come next."""
        self.feed = Feed(self.data, spec, self.world, self.device)

    def step(
        self, step: int, multiplier: float, measure: bool, votes: list[float], progress: Progress
    ) -> StepResult:
        """One update. `votes` are summed over the ranks, on the same trip as the loss."""
        batch, is_scaled = self.feed.batch(step), self.spec.precision == "fp16"
        if is_scaled and step % STEPS_TO_DOUBLE_SCALE == 0:
            progress.loss_scale = min(2 * progress.loss_scale, LARGEST_SCALE)
        while True:
            scale = progress.loss_scale if is_scaled else 1
            loss, summed_votes, group_norms = self._gradients(batch, scale, votes)
            grad_norm = math.hypot(*group_norms)
            if scale == 1 or math.isfinite(grad_norm) or not math.isfinite(loss):
                break
            progress.loss_scale /= 2  # fp16 overflowed, so the same step is taken again

        # A bad step is skipped, not zeroed: Muon would still take a full step along its momentum.
        skipped = not (math.isfinite(loss) and math.isfinite(grad_norm))
        limit = self.spec.grad_clip or math.inf
        clipped = not skipped and grad_norm > limit
        meter = statistics.UpdateMeter(self.groups, self.device) if measure or skipped else None
        layers = statistics.one_by_one(self.groups) if meter and self.spec.stats == "layers" else []
        layer_norms = statistics.gradient_norms(layers, self.device) if layers else None
        if clipped:
            self._scale_gradients(limit / grad_norm)
        if not skipped:
            self.optimizer.step(step, multiplier, meter.errors if meter else None)
            self.shards.share_weights()
        measured = {}
        if meter:
            rates = {g.name: self.spec.peak_rates[g.name] * multiplier for g in self.groups}
            measured["groups"] = meter.read(
                self.groups, [*rates.values()], group_norms, self.world.sum
            )
            if layer_norms is not None:
                each = [rates[group.name] for group in self.groups for _ in group.parameters]
                measured["layers"] = meter.read(layers, each, layer_norms.tolist(), self.world.sum)
        return StepResult(loss, grad_norm, skipped, clipped, measured, summed_votes)

    def _gradients(
        self, batch: Batch, scale: float, votes: list[float]
    ) -> tuple[float, list[float], list[float]]:
        """The loss, the votes and each group's gradient norm."""
        own_loss = self.passes.backward(batch, scale)
        if scale != 1:  # it lifted small gradients into fp16's range
            self._scale_gradients(1 / scale)
        shared = self.world.sum(
            torch.cat([own_loss[None], to_device(torch.tensor(votes), self.device)])
        )
        norms = statistics.gradient_norms(self.groups, self.device)
        loss, *numbers = torch.cat([shared, norms]).tolist()  # the step's one wait for the device
        return loss, numbers[: len(votes)], numbers[len(votes) :]

    def _scale_gradients(self, factor: float) -> None:
        grads = map(statistics.dense_gradient, self.model.parameters())
        torch._foreach_mul_([grad for grad in grads if grad is not None], factor)

    def validate(self, step: int) -> dict[str, Any]:
        sources, end_id = self.data.sources.items(), self.data.tokenizer.end_id
        nats = {name: self.passes.total_nats(source, end_id) for name, source in sources}
        return scores(nats, self.data, self.feed.mixture, step)

    def weight_rms(self) -> dict[str, float]:
        trained = [group for group in self.groups if group.rule.optimizer != "frozen"]
        return statistics.weight_rms(trained, self.device)

    def optimizer_tensors(self) -> dict[str, Tensor]:
        """Complete on the leader, and the same whatever the number of ranks."""
        tensors = self.world.merged_on_leader(self.optimizer.tensors(self.optimizer.muon))
        for optimizer in (self.optimizer.adamw, self.optimizer.rowwise):  # the same on every rank
            tensors |= self.optimizer.tensors(optimizer)
        for custom in self.optimizer.custom:
            tensors |= custom.tensors()
        return tensors

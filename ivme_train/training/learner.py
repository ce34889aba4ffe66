"""The model, its optimizers and its data: everything that one step touches."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.data.prepare import Dataset
from ivme_train.data.tokenizer import end_id
from ivme_train.model.transformer import Transformer
from ivme_train.optim import statistics
from ivme_train.optim.groups import split_parameters
from ivme_train.optim.hybrid import HybridOptimizer
from ivme_train.runtime.devices import DTYPES
from ivme_train.runtime.world import World
from ivme_train.training.exchange import MuonShards
from ivme_train.training.feed import Feed, to_device
from ivme_train.training.passes import Passes
from ivme_train.training.validation import bits_per_byte


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    skipped: bool
    clipped: bool
    groups: dict[str, dict[str, Any]] | None  # only for a step that was measured or skipped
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
        dtype = DTYPES[spec.precision]
        self.optimizer = HybridOptimizer(
            self.groups, spec.optim, spec.peak_rates, dtype, self.shards.elsewhere
        )
        self.passes = Passes(model, spec, world)
        self._feed = Feed(data.tokens("train"), spec, world, self.device)
        self._end_id = end_id(data.tokenizer)

    def step(self, step: int, multiplier: float, measure: bool, votes: list[float]) -> StepResult:
        """One update. `votes` are summed over the ranks, on the same trip as the loss."""
        own_loss = self.passes.backward(self._feed.batch(step))
        shared = self.world.sum(
            torch.cat([own_loss[None], to_device(torch.tensor(votes), self.device)])
        )
        norms = statistics.gradient_norms(self.groups, self.device)
        loss, *numbers = torch.cat([shared, norms]).tolist()  # the step's one wait for the device
        votes, group_norms = numbers[: len(votes)], numbers[len(votes) :]
        grad_norm = math.hypot(*group_norms)

        # A bad step is skipped, not zeroed: Muon would still take a full step along its momentum.
        skipped = not (math.isfinite(loss) and math.isfinite(grad_norm))
        limit = self.spec.grad_clip or math.inf
        clipped = not skipped and grad_norm > limit
        meter = statistics.UpdateMeter(self.groups, self.device) if measure or skipped else None
        if clipped:
            grads = map(statistics.dense_gradient, self.model.parameters())
            torch._foreach_mul_([g for g in grads if g is not None], limit / grad_norm)
        if not skipped:
            self.optimizer.step(multiplier, meter.errors if meter else None)
            self.shards.share_weights()
        rates = [self.spec.peak_rates[group.name] * multiplier for group in self.groups]
        groups = meter.read(rates, group_norms, self.world.sum) if meter else None
        return StepResult(loss, grad_norm, skipped, clipped, groups, votes)

    def validate(self) -> dict[str, float | None]:
        tokens = self.data.tokens("val")
        nats = self.passes.total_nats(tokens, self._end_id)
        return {
            "val_loss": statistics.finite(nats / len(tokens)),
            "val_bpb": statistics.finite(bits_per_byte(nats, self.data.facts["val_bytes"])),
        }

    def weight_rms(self) -> dict[str, float]:
        trained = [group for group in self.groups if group.rule.optimizer != "frozen"]
        return statistics.weight_rms(trained, self.device)

    def optimizer_tensors(self) -> dict[str, Tensor]:
        """Complete on the leader, and the same whatever the number of ranks."""
        tensors = self.world.merged_on_leader(self.optimizer.tensors(self.optimizer.muon))
        for optimizer in (self.optimizer.adamw, self.optimizer.rowwise):  # the same on every rank
            tensors |= self.optimizer.tensors(optimizer)
        return tensors

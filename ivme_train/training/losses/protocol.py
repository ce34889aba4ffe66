"""A batch, and what training needs of an objective."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from ivme_train.model.protocol import Model

PADDING = -1  # a target that is not scored


@dataclass(frozen=True)
class Batch:
    """All that a step reads. On a GPU, every step's tensors must have the same shapes."""

    inputs: dict[str, Tensor]  # the model's arguments, such as "ids" [B, T]
    targets: dict[str, Tensor]  # "ids" [B, T], and what the objective adds for each row
    shared: dict[str, Tensor]  # what holds for the whole step, however its rows are divided

    def rows(self, rows: slice) -> Batch:
        inputs = {name: tensor[rows] for name, tensor in self.inputs.items()}
        targets = {name: tensor[rows] for name, tensor in self.targets.items()}
        return replace(self, inputs=inputs, targets=targets)

    def split(self, rows: int) -> list[Batch]:
        return [self.rows(slice(at, at + rows)) for at in range(0, len(self.inputs["ids"]), rows)]

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        parts = self.inputs, self.targets, self.shared
        return Batch(*({name: change(tensor) for name, tensor in part.items()} for part in parts))

    def tensors(self) -> list[Tensor]:
        return [*self.inputs.values(), *self.targets.values(), *self.shared.values()]


class Objective(Protocol):
    needs_whole_batch: bool  # `prepare` then sees the rows of every rank, and not just its own

    def prepare(self, batch: Batch, step: int) -> Batch:
        """Adds what the loss will need. It runs on the CPU, one step ahead of training."""

    def loss(self, model: Model, hidden: Tensor, batch: Batch) -> Tensor:
        """The loss in nats of a micro-batch, summed over its tokens. `hidden` is [B, T, C]."""

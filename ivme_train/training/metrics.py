"""What a step measured. It stays on the device until several steps are read in one go."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ivme_train.config.optim import GroupRule
from ivme_train.optim import statistics
from ivme_train.optim.groups import Group
from ivme_train.runtime.world import World

# For "groups", and perhaps for "layers": each row's group and its number of weights.
Tables = dict[str, list[tuple[Group, int]]]


class StepMeter:
    """The statistics of a logged step. Create it before clipping and the update."""

    def __init__(self, groups: list[Group], detail: str, world: World) -> None:
        device = next(iter(groups[0].parameters.values())).device
        self._rows = {"groups": groups}
        if detail == "layers":
            self._rows["layers"] = statistics.one_by_one(groups)
        self._grad_norms = [statistics.gradient_norms(g, device) for g in self._rows.values()]
        self._meter, self._world = statistics.UpdateMeter(groups, device), world
        self.errors = self._meter.errors

    def numbers(self) -> list[Tensor]:
        both = zip(self._rows.values(), self._grad_norms, strict=True)
        return [self._meter.table(rows, norms, self._world.sum).flatten() for rows, norms in both]

    def tables(self) -> Tables:
        rows = self._rows.items()
        return {name: [(g, self._meter.size(g)) for g in groups] for name, groups in rows}


@dataclass(frozen=True)
class Metrics:
    values: Tensor  # the loss, the loss scale, each group's gradient norm, and then the tables
    groups: int
    tables: Tables

    @classmethod
    def of(
        cls, loss: Tensor, group_norms: Tensor, scale: Tensor | None, meter: StepMeter | None
    ) -> Metrics:
        scalars = [loss[None], (loss if scale is None else scale)[None]]
        values = torch.cat([*scalars, group_norms, *(meter.numbers() if meter else ())])
        return cls(values, len(group_norms), meter.tables() if meter else {})


@dataclass(frozen=True)
class StepResult:
    loss: float
    loss_scale: float  # only of a run in fp16
    group_norms: list[float]
    tables: dict[str, list[tuple[Group, int, list[float]]]]

    @property
    def grad_norm(self) -> float:
        return math.hypot(*self.group_norms)

    @property
    def skipped(self) -> bool:
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm))

    def statistics(self, rate: Callable[[GroupRule], float]) -> dict[str, Any]:
        """As the log holds them."""
        return {
            name: {g.name: statistics.describe(g, rate(g.rule), size, row) for g, size, row in rows}
            for name, rows in self.tables.items()
        }


def read(steps: list[Metrics]) -> list[StepResult]:
    """The one place where training waits for the device."""
    numbers = iter(torch.cat([metrics.values for metrics in steps]).tolist())

    def take(count: int) -> list[float]:
        return [next(numbers) for _ in range(count)]

    return [
        StepResult(
            next(numbers),
            next(numbers),
            take(metrics.groups),
            {
                name: [(group, size, take(statistics.COLUMNS)) for group, size in rows]
                for name, rows in metrics.tables.items()
            },
        )
        for metrics in steps
    ]

"""What a step measured. It stays on the device until several steps are read in one go."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.optim import statistics
from ivme_train.optim.groups import Group
from ivme_train.runs.history import schedule_of
from ivme_train.runs.records import Record
from ivme_train.runtime.world import World
from ivme_train.training.health import weight_rms

# The groups whose statistics are the rows of each table: "groups", and perhaps "layers".
Tables = dict[str, list[Group]]


class StepMeter:
    """Measures a logged step's statistics. Create it before clipping and the update."""

    def __init__(self, groups: list[Group], detail: str, world: World) -> None:
        """With a `detail` of "layers", every parameter also gets statistics of its own."""
        device = next(iter(groups[0].parameters.values())).device
        self.tables: Tables = {"groups": groups}
        if detail == "layers":
            self.tables["layers"] = statistics.one_by_one(groups)
        self._grad_norms = [statistics.gradient_norms(g, device) for g in self.tables.values()]
        self._meter = statistics.UpdateMeter(groups, device)
        self._world = world
        self.errors = self._meter.errors  # which Muon fills in

    def numbers(self) -> list[Tensor]:
        """Return each table as a flat tensor. Call it after the update."""
        both = zip(self.tables.values(), self._grad_norms, strict=True)
        return [self._meter.table(rows, norms, self._world.sum).flatten() for rows, norms in both]


@dataclass(frozen=True)
class Metrics:
    """What a step measured, as one tensor on the device."""

    values: Tensor  # the loss, the loss scale, each group's gradient norm, and then the tables
    groups: int
    tables: Tables

    @classmethod
    def of(
        cls, loss: Tensor, group_norms: Tensor, scale: Tensor | None, meter: StepMeter | None
    ) -> Metrics:
        """Pack a step's measurements. Only a logged step has a `meter`."""
        scalars = [loss[None], (torch.ones_like(loss) if scale is None else scale)[None]]
        values = torch.cat([*scalars, group_norms, *(meter.numbers() if meter else ())])
        return cls(values, len(group_norms), meter.tables if meter else {})


@dataclass(frozen=True)
class StepResult:
    """What a step measured, as numbers on the host."""

    loss: float
    loss_scale: float
    group_norms: list[float]
    tables: dict[str, list[tuple[Group, list[float]]]]

    @property
    def grad_norm(self) -> float:
        """The norm of the whole gradient, before clipping."""
        return math.hypot(*self.group_norms)

    @property
    def skipped(self) -> bool:
        """Whether the step changed no weight, because its loss or gradient was not finite."""
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm))

    def record(self, step: int, seconds: float, spec: RunSpec, groups: list[Group]) -> Record:
        """Return the step's record for the log. `seconds` is what recent steps have each taken."""
        schedule = schedule_of(spec)
        multiplier = schedule.multiplier(step - 1)
        record = {
            "step": step,
            "phase": schedule.phase(step - 1),
            "loss": statistics.finite(self.loss),
            "grad_norm": statistics.finite(self.grad_norm),
            "tokens_per_s": spec.step_tokens / seconds,
        }
        for name, rows in (self.tables or {"groups": self._rows_of_no_update(groups)}).items():
            record[name] = {
                g.name: statistics.describe(g, spec.peak_rate(g.rule) * multiplier, row)
                for g, row in rows
            }
        if self.skipped:
            record["skipped"] = True
        return record

    def _rows_of_no_update(self, groups: list[Group]) -> list[tuple[Group, list[float]]]:
        """Return the table of a skipped step that was not measured."""
        rms = weight_rms(groups)
        return [
            (group, [grad_norm, rms[group.name] * math.sqrt(group.size), 0, 0])
            for group, grad_norm in zip(groups, self.group_norms, strict=True)
        ]


def read(steps: list[Metrics]) -> list[StepResult]:
    """Fetch the metrics of some steps. This is the one place where training waits for a GPU."""
    numbers = iter(torch.cat([metrics.values for metrics in steps]).tolist())

    def take(count: int) -> list[float]:
        return list(itertools.islice(numbers, count))

    results = []
    for metrics in steps:
        loss, loss_scale = take(2)
        group_norms = take(metrics.groups)
        tables = {
            name: [(group, take(statistics.COLUMNS)) for group in groups]
            for name, groups in metrics.tables.items()
        }
        results.append(StepResult(loss, loss_scale, group_norms, tables))
    return results

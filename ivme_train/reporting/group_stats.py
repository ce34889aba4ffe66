"""The table of group statistics, for a run's display and for any loop."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import Any, Self

import torch
from rich.console import Console
from rich.table import Table
from torch import nn
from torch.optim import Optimizer

from ivme_train.config.optim import GroupRule
from ivme_train.errors import InputError
from ivme_train.optim.groups import Group
from ivme_train.optim.muon import Muon
from ivme_train.optim.statistics import UpdateMeter, describe, gradient_norms, one_by_one
from ivme_train.reporting.terminal import literal, number, plain_table
from ivme_train.runs.records import Record

COLUMNS = {
    "lr": ("\nlr", ".2e"),
    "grad_norm": ("grad\nnorm", ".3g"),
    "weight_rms": ("weight\nrms", ".3g"),
    "update_rms": ("update\nrms", ".2e"),
    "update_ratio": ("update\nratio", ".2e"),
    "orthogonality_error": ("orth.\nerror", ".2f"),
}

# Outside these ranges, a group hardly learns or is being overwritten. docs/method.md explains them.
HEALTHY = {"update_ratio": (1e-5, 0.2), "orthogonality_error": (0, 0.95)}
SETTLING_STEPS = 20  # The first updates are large beside the small initial weights.


def unhealthy(record: Record) -> dict[tuple[str, str], str]:
    """Return "low" or "high" for each group's statistic that is out of its healthy range."""
    if record.get("step", 0) < SETTLING_STEPS or record.get("skipped"):
        return {}
    found = {}
    for name, group in record["groups"].items():
        # Updates are meant to be small while the rate is below its peak, and in a frozen group.
        may_be_low = record["phase"] != "stable" or not group["lr"]
        for key, (lowest, highest) in HEALTHY.items():
            value = group.get(key)
            if value is not None and value > highest:
                found[name, key] = "high"
            elif value is not None and value < lowest and not may_be_low:
                found[name, key] = "low"
    return found


def group_table(
    groups: dict[str, dict[str, Any]], marks: dict[tuple[str, str], str] | None = None
) -> Table:
    """Return a table with a row of statistics for each group. `marks` come from `unhealthy`."""
    marks = marks or {}
    table = plain_table(["\ngroup", "\noptimizer"], [heading for heading, _ in COLUMNS.values()])
    for name, group in groups.items():
        cells = []
        for key, (_, form) in COLUMNS.items():
            text = number(group.get(key), form)
            cells.append(
                literal(f"{text}!", "bold yellow") if (name, key) in marks else literal(text)
            )
        table.add_row(literal(name), literal(group["optimizer"]), *cells)
    if marks:
        named = ", ".join(f"{name} {key} is {side}" for (name, key), side in marks.items())
        table.caption = literal(f"! {named}", "yellow")
        table.caption_justify = "left"
    return table


class GroupStats:
    """Measures what the optimizers do inside a `with` block. Printing it gives the table.

    There is a row for each of the optimizers' parameter groups, or with `layers` for each
    parameter. `latest` holds the numbers, as a training record's `groups` does.
    """

    def __init__(
        self, model: nn.Module, optimizers: Optimizer | Iterable[Optimizer], layers: bool = False
    ) -> None:
        self._optimizers = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
        self._rows: list[tuple[Group, dict[str, Any]]] = []
        self.latest: dict[str, dict[str, Any]] = {}
        names = {parameter: name for name, parameter in model.named_parameters()}
        for optimizer in self._optimizers:
            kind = type(optimizer).__name__.lower()
            for theirs in optimizer.param_groups:
                name = theirs.get("name", f"group {len(self._rows)}")
                held = {names[p]: p for p in theirs["params"] if p in names}
                group = Group(name, GroupRule(("*",), kind), held)
                self._rows += [
                    (g, theirs) for g in (one_by_one([group]) if layers else [group]) if held
                ]
        if not self._rows:
            raise InputError("These optimizers step none of this model's parameters.")

    def __enter__(self) -> Self:
        groups = [group for group, _ in self._rows]
        device: torch.device = next(iter(groups[0].parameters.values())).device
        self._rates = [float(theirs["lr"]) for _, theirs in self._rows]
        self._grad_norms, self._meter = gradient_norms(groups, device), UpdateMeter(groups, device)
        self._measure_errors(self._meter.errors)
        return self

    def __exit__(self, *_: object) -> None:
        groups = [group for group, _ in self._rows]
        rows = zip(groups, self._rates, self._meter.table(groups, self._grad_norms), strict=True)
        self.latest = {group.name: describe(group, rate, row.tolist()) for group, rate, row in rows}
        self._measure_errors(None)
        del self._meter

    def _measure_errors(self, errors: dict[torch.Tensor, torch.Tensor] | None) -> None:
        for optimizer in self._optimizers:
            if isinstance(optimizer, Muon):
                optimizer.measured_errors = errors

    def __rich__(self) -> Table:
        return group_table(self.latest)

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=120, force_jupyter=False).print(self)
        return text.getvalue().rstrip()

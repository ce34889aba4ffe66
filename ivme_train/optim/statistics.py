"""What each group is doing, measured from the real change in its weights.

On a CPU, a table has a sparse gradient, and its figures are about the rows that the step used.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ivme_train.optim.groups import Group

COLUMNS = 4  # of UpdateMeter.table


def finite(value: float) -> float | None:
    """Strict JSON has no NaN or infinity."""
    return value if math.isfinite(value) else None


def norm(tensors: Iterable[Tensor | None], device: torch.device) -> Tensor:
    present = [tensor.detach() for tensor in tensors if tensor is not None]
    if not present:
        return torch.zeros((), device=device)
    total: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(present)))
    return total


def dense_gradient(parameter: Tensor) -> Tensor | None:
    """The gradient's numbers, which may be changed in place."""
    gradient = parameter.grad
    return gradient.coalesce().values() if gradient is not None and gradient.is_sparse else gradient


def _in_use(parameter: Tensor) -> Tensor:
    gradient = parameter.grad
    if gradient is not None and gradient.is_sparse:
        return parameter.detach()[gradient.coalesce().indices()[0]]
    return parameter.detach()


def gradient_norms(groups: list[Group], device: torch.device) -> Tensor:
    return torch.stack([norm(map(dense_gradient, g.parameters.values()), device) for g in groups])


def total_norm(norms: Tensor) -> Tensor:
    """In float64 where the device has it, so that the squares cannot overflow."""
    total: Tensor = torch.linalg.vector_norm(norms if norms.is_mps else norms.double())
    return total


def weight_rms(groups: list[Group], device: torch.device) -> dict[str, float]:
    return {g.name: norm(g.parameters.values(), device).item() / math.sqrt(g.size) for g in groups}


def one_by_one(groups: list[Group]) -> list[Group]:
    return [Group(name, g.rule, {name: p}) for g in groups for name, p in g.parameters.items()]


class UpdateMeter:
    """Create it before an update and read it after. It holds a copy of the weights meanwhile."""

    def __init__(self, groups: list[Group], device: torch.device) -> None:
        self._device = device
        self._before = {p: _in_use(p).clone() for g in groups for p in g.parameters.values()}
        self.errors: dict[Tensor, Tensor] = {}

    @functools.cached_property
    def _norms(self) -> dict[Tensor, Tensor]:
        """Of each parameter's weights and of their change."""
        weights, changes = list(map(_in_use, self._before)), list(self._before.values())
        torch._foreach_sub_(changes, weights)
        both = [torch.stack(torch._foreach_norm(part)).float() for part in (weights, changes)]
        return dict(zip(self._before, torch.stack(both, dim=1), strict=True))

    def size(self, group: Group) -> int:
        return max(1, sum(self._before[p].numel() for p in group.parameters.values()))

    @torch.no_grad()
    def table(
        self,
        groups: list[Group],
        grad_norms: Tensor,
        sum_over_ranks: Callable[[Tensor], Tensor] = lambda errors: errors,
    ) -> Tensor:
        """For each group, the norms of gradient, weights and update, and Muon's summed error."""
        norms, errors, zero = [], [], torch.zeros((), device=self._device)
        for group in groups:
            each = torch.stack([self._norms[p] for p in group.parameters.values()])
            norms.append(torch.linalg.vector_norm(each, dim=0))
            own = [self.errors[p] for p in group.parameters.values() if p in self.errors]
            errors.append(torch.stack(own).sum() if own else zero)
        columns = [grad_norms.float(), torch.stack(norms), sum_over_ranks(torch.stack(errors))]
        return torch.column_stack(columns)


def describe(group: Group, rate: float, size: int, row: list[float]) -> dict[str, Any]:
    """A row of `UpdateMeter.table` as the log holds it."""
    grad_norm, weight, update, error = row
    statistics = {
        "optimizer": group.rule.optimizer,
        "lr": rate,
        "grad_norm": finite(grad_norm),
        "weight_rms": finite(weight / math.sqrt(size)),
        "update_rms": finite(update / math.sqrt(size)),
        "update_ratio": finite(update / weight) if weight else None,
    }
    if group.rule.optimizer == "muon":
        # Only a skipped step has no update to measure, and then the sum is exactly 0.
        statistics["orthogonality_error"] = finite(error / len(group.parameters)) if error else None
    return statistics

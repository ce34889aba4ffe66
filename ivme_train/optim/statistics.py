"""Statistics of each group of parameters, measured from the real change in its weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ivme_train.optim.groups import Group

COLUMNS = 4  # The number of values in a row of UpdateMeter.table.


def finite(value: float) -> float | None:
    """Return the value, or None if it is NaN or infinite, which strict JSON cannot hold."""
    return value if math.isfinite(value) else None


def elements(tensor: Tensor) -> Tensor:
    """Return a dense tensor as it is, and the listed rows of a sparse one that lists each once."""
    return tensor.values() if tensor.is_sparse else tensor


def norm(tensors: Iterable[Tensor | None], device: torch.device) -> Tensor:
    """Return the Euclidean norm of all the tensors' elements together."""
    present = [elements(tensor.detach()) for tensor in tensors if tensor is not None]
    if not present:
        return torch.zeros((), device=device)
    total: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(present)))
    return total


def gradient_norms(groups: list[Group], device: torch.device) -> Tensor:
    """Return the norm of each group's gradient."""
    return torch.stack([norm((p.grad for p in g.parameters.values()), device) for g in groups])


def total_norm(norms: Tensor) -> Tensor:
    """Combine norms into one, in float64 where the device has it so that nothing overflows."""
    total: Tensor = torch.linalg.vector_norm(norms if norms.is_mps else norms.double())
    return total


def weight_rms(groups: list[Group], device: torch.device) -> dict[str, float]:
    """Return the root mean square of each group's weights."""
    return {g.name: norm(g.parameters.values(), device).item() / math.sqrt(g.size) for g in groups}


def one_by_one(groups: list[Group]) -> list[Group]:
    """Return a group of its own for each parameter, under that parameter's name."""
    return [Group(name, g.rule, {name: p}) for g in groups for name, p in g.parameters.items()]


class UpdateMeter:
    """Measures one update. Create it before the update, and read its table afterwards.

    It holds a copy of the weights meanwhile. Pass its `errors` to Muon's step.
    """

    def __init__(self, groups: list[Group], device: torch.device) -> None:
        self._device = device
        self._before = {p: p.detach().clone() for g in groups for p in g.parameters.values()}
        self.errors: dict[Tensor, Tensor] = {}

    @functools.cached_property
    def _norms(self) -> dict[Tensor, Tensor]:
        """For each parameter, the norm of its weights and the norm of their change."""
        weights = [parameter.detach() for parameter in self._before]
        changes = list(self._before.values())
        torch._foreach_sub_(changes, weights)
        weight_norms = torch.stack(torch._foreach_norm(weights)).float()
        change_norms = torch.stack(torch._foreach_norm(changes)).float()
        pairs = torch.stack([weight_norms, change_norms], dim=1)
        return dict(zip(self._before, pairs, strict=True))

    @torch.no_grad()
    def table(
        self,
        groups: list[Group],
        grad_norms: Tensor,
        sum_over_ranks: Callable[[Tensor], Tensor] = lambda errors: errors,
    ) -> Tensor:
        """Return a row for each group: the norms of gradient, weights and update, and Muon's error.

        The table stays on the device, so that measuring does not make the host wait.
        """
        norms, errors = [], []
        zero = torch.zeros((), device=self._device)
        for group in groups:
            each = torch.stack([self._norms[p] for p in group.parameters.values()])
            norms.append(torch.linalg.vector_norm(each, dim=0))
            measured = [self.errors[p] for p in group.parameters.values() if p in self.errors]
            errors.append(torch.stack(measured).sum() if measured else zero)
        columns = [grad_norms.float(), torch.stack(norms), sum_over_ranks(torch.stack(errors))]
        return torch.column_stack(columns)


def describe(group: Group, rate: float, row: list[float]) -> dict[str, Any]:
    """Turn a row of `UpdateMeter.table` into the statistics that the log holds."""
    grad_norm, weight_norm, update_norm, summed_error = row
    size = max(1, group.size)
    statistics = {
        "optimizer": group.rule.optimizer,
        "lr": rate,
        "grad_norm": finite(grad_norm),
        "weight_rms": finite(weight_norm / math.sqrt(size)),
        "update_rms": finite(update_norm / math.sqrt(size)),
        "update_ratio": finite(update_norm / weight_norm) if weight_norm else None,
    }
    if group.rule.optimizer == "muon":
        # Only a skipped step has no update to measure, and then the sum is exactly 0.
        mean_error = summed_error / len(group.parameters)
        statistics["orthogonality_error"] = finite(mean_error) if summed_error else None
    return statistics

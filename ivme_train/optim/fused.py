"""Muon and AdamW on a CPU's compiled kernels, for contiguous fp32 weights.

They take the steps of muon.py and of torch's AdamW, and keep the same state. In a small model,
those spend most of their time going from one short operation to the next.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

from ivme_train.optim.muon import ROW_MOMENTUM, Muon, ParamGroup, cost
from ivme_train.optim.newton_schulz import coefficients_by_step
from ivme_train.runtime.kernels import call

# In a larger matrix the products are nearly all the time, and muon.py needs fewer of them.
MOST_ELEMENTS = 2**18


class FusedMuon(Muon):
    """Muon for gradients that are known to be finite. Its settings must name the `dtype`."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every matrix that has a gradient."""
        if not all(map(_suits_the_kernel, self.param_groups)):
            super().step()
            return
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            self._step_group(group, sorted(weights, key=cost, reverse=True))

    def _step_group(self, group: ParamGroup, weights: list[Any]) -> None:
        states = [self.state_of(weight, group) for weight in weights]
        triples = coefficients_by_step(group["coefficients"], group["ns_steps"])
        errors = None if self.measured_errors is None else torch.empty(len(weights))
        call(
            "muon",
            getattr(torch, group["dtype"]),
            len(weights),
            array("q", [size for weight in weights for size in weight.shape]),
            array("f", [self.update_scale(*weight.shape, group) for weight in weights]),  # type: ignore[call-arg]
            *(float(group[name]) for name in ("lr", "momentum", "weight_decay")),
            *(ROW_MOMENTUM, group["nesterov"], len(triples)),
            array("f", [number for triple in triples for number in triple]),
            weights,
            [weight.grad.contiguous() for weight in weights],
            [state["momentum_buffer"] for state in states],
            [state["row_squares"] if group["normalize_rows"] else None for state in states],
            errors,
        )
        if self.measured_errors is not None and errors is not None:
            self.measured_errors.update(zip(weights, errors, strict=True))


def _suits_the_kernel(group: ParamGroup) -> bool:
    is_small = all(weight.numel() <= MOST_ELEMENTS for weight in group["params"])
    return is_small and not (group["cautious_decay"] or group["momentum_warmup"])


class FusedAdamW(AdamW):
    """AdamW that also takes a sparse gradient, which lists some rows of a table once each.

    The other rows get the step of a zero gradient, so the result is that of the dense gradient.
    """

    def __init__(self, params: Any, dtype: torch.dtype, **settings: Any) -> None:
        """`dtype` is the run's precision, for which the kernels have been built."""
        super().__init__(params, **settings)
        self._dtype = dtype

    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)

    def _update(self, weight: Tensor, gradient: Tensor, group: ParamGroup) -> None:
        state = self.state[weight]
        if not state:
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            state.update(step=torch.zeros(()), **moments)
        step = float(state["step"].add_(1))
        lr, (beta1, beta2) = group["lr"], group["betas"]
        ids = gradient.indices().contiguous() if gradient.is_sparse else None
        rows = (gradient.values() if gradient.is_sparse else gradient).contiguous()
        width = weight.size(-1)
        corrections = (lr / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step))
        numbers = (1 - lr * group["weight_decay"], *corrections, 1 - beta1, 1 - beta2, group["eps"])
        call(
            "adamw",
            self._dtype,
            *(weight.numel() // width, width, len(rows), ids, rows),
            *map(float, numbers),
            *(weight, state["exp_avg"], state["exp_avg_sq"]),
        )

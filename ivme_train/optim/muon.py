"""Muon: SGD with momentum, in which each matrix's update is orthogonalised.

A weight matrix's gradient is dominated by a few directions. Setting all singular values of the
update to about 1 lets the weak directions learn as fast as the strong ones. For a matrix W with
gradient G, a step is:

    M = momentum * M + G
    O = NewtonSchulz(G + momentum * M)
    W = (1 - lr * weight_decay) * W - lr * scale * O

Muon is Keller Jordan's (github.com/KellerJordan/Muon).
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ivme_train.config.checks import NonNegative, check, field_types
from ivme_train.config.optim import MuonConfig, UpdateScale
from ivme_train.errors import InputError
from ivme_train.optim.newton_schulz import orthogonality_error, zeropower_via_newtonschulz5
from ivme_train.runtime.cores import map_on_cores

# Matrices of one shape are stacked to save calls. On a CPU that pays only within a core's cache.
CPU_STACK_ELEMENTS = 2**18
GPU_STACK_ELEMENTS = 2**26
# The share of a row's running mean square that is kept at each step, for `normalize_rows`.
ROW_MOMENTUM = 0.95

ParamGroup = dict[str, Any]
Stack = tuple[ParamGroup, list[Tensor]]


class Muon(torch.optim.Optimizer):
    """The Muon optimizer, for 2-D parameters.

    Args:
        nesterov: looks one step ahead along the momentum.
        ns_steps: the number of Newton-Schulz iterations.
        weight_decay: decoupled, as in AdamW.
        scale: "shape" multiplies the update by sqrt(max(1, rows / cols)). "adamw_rms" multiplies
            it by 0.2 sqrt(max(rows, cols)), so that AdamW's rates carry over (arXiv:2502.16982).
        normalize_rows: evens out the update's rows, so that no neuron is left behind (NorMuon).
        dtype: the precision of the orthogonalisation. By default it is bf16 where the device has
            that natively, and otherwise fp32.
        check_finite: leaves a matrix and its momentum alone when its gradient is not finite.
            This waits for the device, so turn it off if the caller has checked already.
    """

    # GroupStats sets this, to receive the orthogonality errors of steps that others call.
    measured_errors: dict[Tensor, Tensor] | None = None
    # As for torch's fused optimizers, a 1 in this tensor skips the step without a read by the host.
    found_inf: Tensor | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.02,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        *,
        weight_decay: float = 0.0,
        scale: UpdateScale = "shape",
        normalize_rows: bool = False,
        dtype: torch.dtype | None = None,
        check_finite: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_steps": ns_steps,
            "weight_decay": weight_decay,
            "scale": scale,
            "normalize_rows": normalize_rows,
            # The dtype is kept by name, so that state_dict() stays plain data.
            "dtype": dtype and str(dtype).removeprefix("torch."),
            "check_finite": check_finite,
        }
        # torch refuses an empty list of parameters, but accepts an empty group.
        groups: Any = params if isinstance(params, Tensor) else list(params) or [{"params": []}]
        super().__init__(groups, defaults)

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Add a group of matrices, unless its settings or its shapes are invalid."""
        super().add_param_group(param_group)  # This fills in the defaults.
        group = self.param_groups.pop()
        for name, kind in (field_types(MuonConfig) | {"lr": NonNegative}).items():
            check(kind, group[name], name)
        for parameter in group["params"]:
            if parameter.ndim != 2:
                raise InputError(
                    f"Muon takes only matrices, not a parameter of shape {tuple(parameter.shape)}. "
                    "Give that one to AdamW, as build_optimizers does."
                )
        self.param_groups.append(group)

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        *,
        errors: dict[Tensor, Tensor] | None = None,
    ) -> Any:
        """Update every matrix that has a gradient. `errors` receives their orthogonality errors."""
        errors = self.measured_errors if errors is None else errors
        with torch.enable_grad():
            loss = closure() if closure else None
        skip = None if self.found_inf is None else self.found_inf > 0

        with torch.no_grad():
            # On a CPU each thread takes whole stacks, and the costliest go first.
            stacks = sorted(self._stacks(), key=_stack_cost, reverse=True)
            threads = torch.get_num_threads()
            in_parallel = len(stacks) >= threads and all(weights[0].is_cpu for _, weights in stacks)
            workers = threads if in_parallel else 1
            map_on_cores(lambda stack: self._update(*stack, skip, errors), stacks, workers)
        return loss

    def _update(
        self,
        group: ParamGroup,
        weights: list[Tensor],
        skip: Tensor | None,
        errors: dict[Tensor, Tensor] | None,
    ) -> None:
        """Take one step for matrices of the same shape."""
        grads = [weight.grad for weight in weights if weight.grad is not None]
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        rows, cols = weights[0].shape
        lr, momentum = group["lr"], group["momentum"]
        if skip is not None:  # With no gradient, no rate and a momentum of 1, nothing changes.
            grads = list(torch.where(skip, 0, torch.stack(grads)).unbind())
            lr = torch.where(skip, 0, lr)
            momentum = torch.where(skip, 1, momentum)

        # Momentum.
        torch._foreach_mul_(momenta, momentum)
        torch._foreach_add_(momenta, grads)
        directions = momenta
        if group["nesterov"]:
            directions = list(torch._foreach_add(grads, momenta, alpha=group["momentum"]))

        # Orthogonalisation.
        stacked = torch.stack(directions) if len(weights) > 1 else directions[0]
        dtype = group["dtype"] and getattr(torch, group["dtype"])
        updates = zeropower_via_newtonschulz5(stacked, group["ns_steps"], dtype=dtype)
        if errors is not None:
            errors.update(zip(weights, orthogonality_error(updates).reshape(-1), strict=True))
        updates = updates.to(weights[0].dtype).reshape(-1, rows, cols)
        if group["normalize_rows"]:
            running_squares = [self.state[weight]["row_squares"] for weight in weights]
            _normalize_rows(updates, running_squares, skip)

        # Weight decay and the step itself.
        if group["scale"] == "shape":
            scale = math.sqrt(max(1, rows / cols))
        else:
            scale = 0.2 * math.sqrt(max(rows, cols))
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        if isinstance(lr, Tensor):  # On a GPU the rate stays on the device.
            torch._foreach_sub_(weights, (updates * (lr * scale)).unbind())
        else:
            torch._foreach_add_(weights, updates.unbind(), alpha=-lr * scale)

    def _stacks(self) -> Iterator[Stack]:
        """Yield the matrices that can step together, and create their state if they have none."""
        for group in self.param_groups:
            same_shape = defaultdict(list)
            for weight in _with_usable_gradient(group):
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                if group["normalize_rows"] and "row_squares" not in state:
                    state["row_squares"] = weight.new_zeros(len(weight), 1)
                same_shape[weight.shape, weight.dtype, weight.device].append(weight)
            for weights in same_shape.values():
                most_elements = CPU_STACK_ELEMENTS if weights[0].is_cpu else GPU_STACK_ELEMENTS
                size = max(1, most_elements // weights[0].numel())
                for start in range(0, len(weights), size):
                    yield group, weights[start : start + size]


def _normalize_rows(updates: Tensor, running_squares: list[Tensor], skip: Tensor | None) -> None:
    """Divide each row by its running size, in place, and restore each matrix's norm (NorMuon)."""
    squares = torch.linalg.vector_norm(updates, dim=-1, keepdim=True).square()
    if skip is not None:
        squares = torch.where(skip, torch.stack(running_squares), squares)
    torch._foreach_lerp_(running_squares, squares.unbind(), 1 - ROW_MOMENTUM)
    factors = (torch.stack(running_squares).float() + 1e-20).rsqrt()
    total_before = squares.sum(1, keepdim=True)
    total_after = (squares * factors**2).sum(1, keepdim=True)
    updates *= factors * (total_before / (total_after + 1e-20)).sqrt()


def _with_usable_gradient(group: ParamGroup) -> list[Tensor]:
    """Return the group's matrices that have a gradient, and with `check_finite` a finite one."""
    weights = [weight for weight in group["params"] if weight.grad is not None and weight.numel()]
    if not (weights and group["check_finite"]):
        return weights
    sums = [weight.grad.sum(dtype=torch.float32).to(weights[0].device) for weight in weights]
    are_finite = torch.stack(sums).isfinite().tolist()
    return [weight for weight, is_finite in zip(weights, are_finite, strict=True) if is_finite]


def cost(matrix: Tensor) -> int:
    """Return the multiplications in one plain Newton-Schulz iteration on this matrix."""
    short, long = sorted(matrix.shape)
    return short * short * (2 * long + short)


def _stack_cost(stack: Stack) -> int:
    _, weights = stack
    return sum(map(cost, weights))

"""Muon: momentum, orthogonalised.

A weight matrix's gradient is dominated by a few directions. Setting all singular values of the
update to about 1 lets the weak directions learn as fast as the strong ones.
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

# Same-shaped matrices are stacked to save calls. On a CPU that pays only within a core's cache.
CPU_STACK_ELEMENTS = 2**18
GPU_STACK_ELEMENTS = 2**26
ROW_MOMENTUM = 0.95

Stack = tuple[dict[str, Any], list[Tensor]]


class Muon(torch.optim.Optimizer):
    """Muon for 2-D parameters.

    Args:
        weight_decay: decoupled, as in AdamW.
        scale: "shape" multiplies the update by sqrt(max(1, rows / cols)). "adamw_rms" multiplies
            it by 0.2 sqrt(max(rows, cols)), so that AdamW's rates carry over (arXiv:2502.16982).
        normalize_rows: evens out the update's rows, so that no neuron is left behind (NorMuon).
        dtype: of the orthogonalisation. By default bf16 where it is native, else fp32.
        check_finite: leaves a matrix and its momentum alone when its gradient is not finite.
            This waits for the device, so turn it off if the caller has checked already.
    """

    measured_errors: dict[Tensor, Tensor] | None = None  # the `errors` of a step that names none
    found_inf: Tensor | None = None  # as for torch's fused optimizers: 1 on the device skips a step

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
            "dtype": dtype and str(dtype).removeprefix("torch."),  # keeps state_dict() plain data
            "check_finite": check_finite,
        }
        groups: Any = params if isinstance(params, Tensor) else list(params) or [{"params": []}]
        super().__init__(groups, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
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
        """One update. `errors`, if given, receives each update's orthogonality error."""
        errors = self.measured_errors if errors is None else errors
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            stacks = sorted(self._stacks(), key=lambda stack: -cost(stack[1][0]) * len(stack[1]))
            threads = torch.get_num_threads()
            in_parallel = len(stacks) >= threads and all(stack[1][0].is_cpu for stack in stacks)
            map_on_cores(
                lambda stack: self._update(*stack, errors), stacks, threads if in_parallel else 1
            )
        return loss

    def _update(
        self, group: dict[str, Any], weights: list[Tensor], errors: dict[Tensor, Tensor] | None
    ) -> None:
        grads = [weight.grad for weight in weights if weight.grad is not None]
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        lr, decay = group["lr"], group["momentum"]
        if self.found_inf is not None:  # with no gradient, decay or rate, nothing changes
            skip = self.found_inf > 0
            grads = list(torch.where(skip, 0, torch.stack(grads)).unbind())
            lr, decay = torch.where(skip, 0, lr), torch.where(skip, 1, decay)
        torch._foreach_mul_(momenta, decay)
        torch._foreach_add_(momenta, grads)
        directions = (
            torch._foreach_add(grads, momenta, alpha=group["momentum"])
            if group["nesterov"]
            else momenta
        )
        rows, cols = weights[0].shape
        update = zeropower_via_newtonschulz5(
            torch.stack(list(directions)) if len(weights) > 1 else directions[0],
            group["ns_steps"],
            dtype=group["dtype"] and getattr(torch, group["dtype"]),
        )
        if errors is not None:
            errors.update(zip(weights, orthogonality_error(update).reshape(-1), strict=True))
        if group["scale"] == "shape":
            scale = math.sqrt(max(1, rows / cols))
        else:
            scale = 0.2 * math.sqrt(max(rows, cols))
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        updates = update.to(weights[0].dtype).reshape(-1, rows, cols)
        if group["normalize_rows"]:
            self._normalize_rows(updates, weights)
        if isinstance(lr, Tensor):
            torch._foreach_sub_(weights, (updates * (lr * scale)).unbind())
        else:
            torch._foreach_add_(weights, updates.unbind(), alpha=-lr * scale)

    def _normalize_rows(self, updates: Tensor, weights: list[Tensor]) -> None:
        """Divides each row by its running size, and keeps each matrix's norm."""
        squares = torch.linalg.vector_norm(updates, dim=-1, keepdim=True).square()
        running = [self.state[weight]["row_squares"] for weight in weights]
        if self.found_inf is not None:
            squares = torch.where(self.found_inf > 0, torch.stack(running), squares)
        torch._foreach_lerp_(running, squares.unbind(), 1 - ROW_MOMENTUM)
        factors = (torch.stack(running).float() + 1e-20).rsqrt()
        before, after = (part.sum(1, keepdim=True) for part in (squares, squares * factors**2))
        updates *= factors * (before / (after + 1e-20)).sqrt()

    def _stacks(self) -> Iterator[Stack]:
        for group in self.param_groups:
            alike = defaultdict(list)
            for weight in _with_usable_gradient(group):
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                if group["normalize_rows"] and "row_squares" not in state:
                    state["row_squares"] = weight.new_zeros(len(weight), 1)
                alike[weight.shape, weight.dtype, weight.device].append(weight)
            for weights in alike.values():
                room = CPU_STACK_ELEMENTS if weights[0].is_cpu else GPU_STACK_ELEMENTS
                size = max(1, room // weights[0].numel())
                for start in range(0, len(weights), size):
                    yield group, weights[start : start + size]


def _with_usable_gradient(group: dict[str, Any]) -> list[Tensor]:
    weights = [weight for weight in group["params"] if weight.grad is not None and weight.numel()]
    if not (weights and group["check_finite"]):
        return weights
    sums = [weight.grad.sum(dtype=torch.float32).to(weights[0].device) for weight in weights]
    finite = torch.stack(sums).isfinite().tolist()
    return [weight for weight, usable in zip(weights, finite, strict=True) if usable]


def cost(matrix: Tensor) -> int:
    """Multiplications in one plain Newton-Schulz step."""
    short, long = sorted(matrix.shape)
    return short * short * (2 * long + short)

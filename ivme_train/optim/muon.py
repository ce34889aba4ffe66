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
from ivme_train.config.optim import Coefficients, MuonConfig, UpdateScale
from ivme_train.errors import InputError
from ivme_train.optim.low_precision import in_float32, keeping_float32_state
from ivme_train.optim.newton_schulz import orthogonality_error, zeropower_via_newtonschulz5
from ivme_train.runtime.cores import map_on_cores

# Matrices of one shape are stacked to save calls. On a CPU that pays only within a core's cache.
CPU_STACK_ELEMENTS = 2**18
GPU_STACK_ELEMENTS = 2**26
# The share of a row's running mean square that is kept at each step, for `normalize_rows`.
ROW_MOMENTUM = 0.95
# How far below its value the momentum starts with `momentum_warmup`: from 0.85 for the usual 0.95.
MOMENTUM_RISE = 0.1

ParamGroup = dict[str, Any]
Stack = tuple[ParamGroup, list[Tensor]]


class Muon(torch.optim.Optimizer):
    """The Muon optimizer, for 2-D parameters.

    To try an idea, derive a class from this one and override `orthogonalize` or `update_scale`.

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
        coefficients: of Newton-Schulz: "quintic", "polar_express", or a list with the (a, b, c)
            of each step, whose length then takes the place of `ns_steps`.
        cautious_decay: decays a weight only where its update also moves it towards zero
            (arXiv:2510.12402).
        momentum_warmup: the number of steps over which the momentum rises linearly to its value,
            from 0.1 below it.
    """

    # While this is a dict, each step puts the orthogonality error of each matrix into it.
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
        coefficients: Coefficients = "quintic",
        cautious_decay: bool = False,
        momentum_warmup: int = 0,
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
            "coefficients": coefficients,
            "cautious_decay": cautious_decay,
            "momentum_warmup": momentum_warmup,
        }
        # torch refuses an empty list of parameters, but accepts an empty group.
        groups: Any = params if isinstance(params, Tensor) else list(params) or [{"params": []}]
        super().__init__(groups, defaults)

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Add a group of matrices, unless its settings or its shapes are invalid."""
        super().add_param_group(param_group)  # This fills in the defaults.
        group = self.param_groups.pop()
        for name, kind in (field_types(MuonConfig) | {"lr": NonNegative}).items():
            if name != "_target_":
                check(kind, group[name], name)
        for parameter in group["params"]:
            if parameter.ndim != 2:
                raise InputError(
                    f"Muon takes only matrices, not a parameter of shape {tuple(parameter.shape)}. "
                    "Give that one to AdamW, as build_optimizers does."
                )
        self.param_groups.append(group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. A setting that it lacks is this optimizer's own."""
        groups = [self.defaults | group for group in state_dict["param_groups"]]
        with keeping_float32_state(self):
            super().load_state_dict(state_dict | {"param_groups": groups})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every matrix that has a gradient."""
        with torch.enable_grad():
            loss = closure() if closure else None
        skip = None if self.found_inf is None else self.found_inf > 0

        with torch.no_grad(), in_float32(self):
            # On a CPU each thread takes whole stacks, and the costliest go first.
            stacks = sorted(self._stacks(), key=_stack_cost, reverse=True)
            on_cpu = all(weights[0].is_cpu for _, weights in stacks)
            workers = min(len(stacks), torch.get_num_threads()) if on_cpu else 1
            map_on_cores(lambda stack: self._update(*stack, skip), stacks, workers)
        return loss

    def orthogonalize(self, directions: Tensor, group: ParamGroup) -> Tensor:
        """Return the directions with their singular values pushed towards 1.

        `directions` has the shape (matrices, rows, cols), and `group` holds the settings.
        """
        return zeropower_via_newtonschulz5(
            directions.squeeze(0),  # A lone matrix takes the plain products, which are faster.
            group["ns_steps"],
            dtype=group["dtype"] and getattr(torch, group["dtype"]),
            coefficients=group["coefficients"],
        ).reshape(directions.shape)

    def update_scale(self, rows: int, cols: int, group: ParamGroup) -> float:
        """Return the factor on the update of a matrix of this shape, besides the rate."""
        if group["scale"] == "shape":
            return math.sqrt(max(1, rows / cols))
        return 0.2 * math.sqrt(max(rows, cols))

    def _update(self, group: ParamGroup, weights: list[Tensor], skip: Tensor | None) -> None:
        """Take one step for matrices of the same shape."""
        lr = group["lr"] if skip is None else torch.where(skip, 0, group["lr"])

        updates = self.orthogonalize(self._directions(group, weights, skip), group)
        if self.measured_errors is not None:
            self.measured_errors.update(zip(weights, orthogonality_error(updates), strict=True))
        updates = updates.to(weights[0].dtype)
        if group["normalize_rows"]:
            running_squares = [self.state[weight]["row_squares"] for weight in weights]
            _normalize_rows(updates, running_squares, skip)

        if group["weight_decay"] and group["cautious_decay"]:
            # The update is subtracted, so it shrinks a weight where the two have the same sign.
            is_shrinking = updates * torch.stack(weights) >= 0
            kept = 1 - lr * group["weight_decay"] * is_shrinking.to(updates.dtype)
            torch._foreach_mul_(weights, kept.unbind())
        elif group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        rows, cols = weights[0].shape
        scale = self.update_scale(rows, cols, group)
        if isinstance(lr, Tensor):  # On a GPU the rate stays on the device.
            torch._foreach_sub_(weights, (updates * (lr * scale)).unbind())
        else:
            torch._foreach_add_(weights, updates.unbind(), alpha=-lr * scale)

    def _directions(self, group: ParamGroup, weights: list[Tensor], skip: Tensor | None) -> Tensor:
        """Add the gradients to the momenta, and return the stacked directions to orthogonalise."""
        grads = torch.stack([weight.grad for weight in weights if weight.grad is not None])
        buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
        momentum = self._momentum(group, weights, skip)
        if skip is not None:  # With no gradient and a momentum of 1, the buffers do not change.
            grads = torch.where(skip, 0, grads)
            momentum = torch.where(skip, 1, momentum)

        if isinstance(momentum, Tensor) and momentum.ndim:
            torch._foreach_mul_(buffers, momentum.unbind())
        else:
            torch._foreach_mul_(buffers, momentum)
        torch._foreach_add_(buffers, grads.unbind())
        if not group["nesterov"]:
            return torch.stack(buffers)
        if isinstance(momentum, Tensor):
            return grads.addcmul_(torch.stack(buffers), momentum)
        torch._foreach_add_(grads.unbind(), buffers, alpha=momentum)
        return grads

    def _momentum(
        self, group: ParamGroup, weights: list[Tensor], skip: Tensor | None
    ) -> float | Tensor:
        """Return the momentum of this step: a number, or with a warm-up one for each matrix.

        The steps are counted on the device, so that a replayed CUDA graph goes on counting.
        """
        final: float = group["momentum"]
        if not group["momentum_warmup"]:
            return final
        counts = [self.state[weight]["step"] for weight in weights]
        steps_taken = torch.stack(counts).to(weights[0]).reshape(-1, 1, 1)
        for count in counts:
            count.add_(1 if skip is None else ~skip)
        first = max(0.0, final - MOMENTUM_RISE)
        progress: Tensor = (steps_taken / group["momentum_warmup"]).clamp(max=1)
        return first + (final - first) * progress

    def state_of(self, weight: Tensor, group: ParamGroup) -> dict[str, Tensor]:
        """Return a matrix's state, which is created at its first step."""
        state: dict[str, Tensor] = self.state[weight]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        if group["normalize_rows"] and "row_squares" not in state:
            state["row_squares"] = weight.new_zeros(len(weight), 1)
        if group["momentum_warmup"] and "step" not in state:
            state["step"] = weight.new_zeros(())
        return state

    def _stacks(self) -> Iterator[Stack]:
        """Yield the matrices that can step together, and create their state if they have none."""
        for group in self.param_groups:
            same_shape = defaultdict(list)
            for weight in _with_usable_gradient(group):
                self.state_of(weight, group)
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

"""Muon as a torch optimizer: its settings, its state, and the matrices that step together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ivme_train.config.checks import NonNegative, check, field_types
from ivme_train.config.optim import MuonConfig, UpdateScale
from ivme_train.errors import InputError
from ivme_train.optim.muon_update import muon_update
from ivme_train.runtime.cores import map_on_cores

# Same-shaped matrices are stacked to save calls. On a CPU that pays only within a core's cache.
CPU_STACK_ELEMENTS = 2**18
GPU_STACK_ELEMENTS = 2**26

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
        skip = None if self.found_inf is None else self.found_inf > 0

        def update(stack: Stack) -> None:
            group, weights = stack
            muon_update(weights, [self.state[weight] for weight in weights], group, skip, errors)

        with torch.no_grad():
            stacks = sorted(self._stacks(), key=lambda stack: -cost(stack[1][0]) * len(stack[1]))
            threads = torch.get_num_threads()
            in_parallel = len(stacks) >= threads and all(stack[1][0].is_cpu for stack in stacks)
            map_on_cores(update, stacks, threads if in_parallel else 1)
        return loss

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

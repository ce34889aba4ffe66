"""The optimizers of a run, side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

from ivme_train.config.optim import OptimConfig
from ivme_train.optim.custom import CustomOptimizer
from ivme_train.optim.groups import Group
from ivme_train.optim.muon import Muon
from ivme_train.optim.rowwise import RowwiseAdagrad


class HybridOptimizer:
    """Steps each group with its own optimizer, except the matrices that `elsewhere` names."""

    def __init__(
        self,
        groups: list[Group],
        config: OptimConfig,
        peak_rates: dict[str, float],
        dtype: torch.dtype,
        elsewhere: Container[str] = (),
        seed: int = 0,
    ) -> None:
        self._names: dict[Tensor, str] = {
            p: name for group in groups for name, p in group.parameters.items()
        }

        def param_groups(optimizer: str) -> list[dict[str, Any]]:
            return [
                group.param_group(elsewhere) | {"peak_lr": peak_rates[group.name]}
                for group in groups
                if group.rule.optimizer == optimizer
            ] or [{"params": [], "peak_lr": 0.0}]

        self.custom = [
            CustomOptimizer(name, call, own, seed)
            for name, call in config.custom.items()
            if (own := [group for group in groups if group.rule.optimizer == name])
        ]
        # Whether the rate and the choice to skip stay on the device. A user's optimizer takes the
        # rate as a number, and we do not rely on the fused AdamW of MPS to skip.
        device = next(iter(self._names)).device
        self.is_asynchronous = device.type not in ("cpu", "mps") and not self.custom
        muon, adamw = dataclasses.asdict(config.muon), dataclasses.asdict(config.adamw)
        self.muon = Muon(param_groups("muon"), **muon, dtype=dtype, check_finite=False)
        self.adamw = AdamW(param_groups("adamw"), **adamw, fused=True)
        self.rowwise = RowwiseAdagrad(param_groups("rowwise"), config.rowwise.beta)
        self._all: tuple[Any, ...] = (self.muon, self.adamw, self.rowwise)
        self._peak_rates = peak_rates

    def step(
        self,
        step: int,
        multiplier: float | Tensor,
        skip: Tensor,
        errors: dict[Tensor, Tensor] | None = None,
    ) -> None:
        """Where `skip` is true, neither the weights nor any state change."""
        if self.is_asynchronous:
            found_inf = skip.float()
            for optimizer in self._all:
                optimizer.found_inf = found_inf
        elif skip:
            return
        for group in (group for optimizer in self._all for group in optimizer.param_groups):
            group["lr"] = group["peak_lr"] * multiplier
        for group in self.adamw.param_groups:  # torch insists on this flag, and warns if it is idle
            group["capturable"] = skip.is_cuda and torch.cuda.is_current_stream_capturing()
        self.muon.step(errors=errors)
        self.adamw.step()
        self.rowwise.step()
        for custom in self.custom:
            rates = {name: rate * float(multiplier) for name, rate in self._peak_rates.items()}
            custom.step(rates, step)

    def muon_tensors(self) -> dict[str, Tensor]:
        return self._tensors(self.muon)

    def other_tensors(self) -> dict[str, Tensor]:
        custom = {name: tensor for own in self.custom for name, tensor in own.tensors().items()}
        return self._tensors(self.adamw) | self._tensors(self.rowwise) | custom

    def _tensors(self, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
        """One optimizer's state as "parameter/entry". The schedule sets the rates."""
        return {
            f"{self._names[parameter]}/{entry}": value
            for parameter, state in optimizer.state.items()
            for entry, value in state.items()
        }

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        for custom in self.custom:
            custom.load_tensors(tensors)
        holders = {
            self._names[parameter]: (optimizer, parameter)
            for optimizer in self._all
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        for key, value in tensors.items():
            name, entry = key.split("/")
            if name in holders:
                optimizer, parameter = holders[name]
                optimizer.state[parameter][entry] = value.to(parameter.device, copy=True)

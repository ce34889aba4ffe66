"""The optimizers of a run, which step side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from ivme_train.config.optim import OptimConfig
from ivme_train.optim.custom import CustomOptimizer
from ivme_train.optim.groups import Group
from ivme_train.optim.muon import Muon


class HybridOptimizer:
    """Steps each group of parameters with the optimizer that its rule names.

    Args:
        peak_rates: the rate of each group, by name, which the schedule multiplies.
        dtype: the precision of Muon's orthogonalisation.
        elsewhere: the names of the Muon matrices that other ranks step.
        seed: seeds the random numbers that a user's optimizer draws.
    """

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
            parameter: name for group in groups for name, parameter in group.parameters.items()
        }
        self._peak_rates = peak_rates

        def groups_of(optimizer: str) -> list[Group]:
            return [group for group in groups if group.rule.optimizer == optimizer]

        def param_groups(optimizer: str) -> list[dict[str, Any]]:
            found = [
                group.param_group(without=elsewhere) | {"peak_lr": peak_rates[group.name]}
                for group in groups_of(optimizer)
            ]
            return found or [{"params": [], "peak_lr": 0.0}]

        self.muon = Muon(
            param_groups("muon"), **dataclasses.asdict(config.muon), dtype=dtype, check_finite=False
        )
        self.adamw = AdamW(param_groups("adamw"), **dataclasses.asdict(config.adamw), fused=True)
        self.custom = [
            CustomOptimizer(name, call, groups_of(name), seed)
            for name, call in config.custom.items()
            if groups_of(name)
        ]
        # Whether the rate and the choice to skip stay on the device. A user's optimizer takes the
        # rate as a number, and we do not rely on the fused AdamW of MPS to skip.
        device = next(iter(self._names)).device
        self.is_asynchronous = device.type not in ("cpu", "mps") and not self.custom

    def step(
        self,
        step: int,
        multiplier: float | Tensor,
        skip: Tensor,
        errors: dict[Tensor, Tensor] | None = None,
    ) -> None:
        """Update all groups at `multiplier` times their peak rates.

        If `skip` is true, neither the weights nor any state change. `errors` receives the
        orthogonality error of each of Muon's updates.
        """
        if self.is_asynchronous:
            self.muon.found_inf = self.adamw.found_inf = skip.float()  # type: ignore[attr-defined]
        elif skip:
            return
        for group in self.muon.param_groups + self.adamw.param_groups:
            group["lr"] = group["peak_lr"] * multiplier
        for group in self.adamw.param_groups:
            # torch needs this flag while a CUDA graph is captured, and warns of it otherwise.
            group["capturable"] = skip.is_cuda and torch.cuda.is_current_stream_capturing()
        self.muon.step(errors=errors)
        self.adamw.step()
        for custom in self.custom:
            rates = {name: rate * float(multiplier) for name, rate in self._peak_rates.items()}
            custom.step(rates, step)

    def muon_tensors(self) -> dict[str, Tensor]:
        """Return Muon's state, of which each rank holds a part."""
        return self._tensors(self.muon)

    def other_tensors(self) -> dict[str, Tensor]:
        """Return the state of the other optimizers, which is the same on all ranks."""
        tensors = self._tensors(self.adamw)
        for custom in self.custom:
            tensors |= custom.tensors()
        return tensors

    def _tensors(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """Return one optimizer's state, under names such as "embed.weight/exp_avg"."""
        return {
            f"{self._names[parameter]}/{entry}": value
            for parameter, state in optimizer.state.items()
            for entry, value in state.items()
        }

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Restore the state that `muon_tensors` and `other_tensors` returned."""
        for custom in self.custom:
            custom.load_tensors(tensors)
        optimizers = [self.muon, self.adamw, *(custom.optimizer for custom in self.custom)]
        owners = {
            self._names[parameter]: (optimizer, parameter)
            for optimizer in optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter in self._names
        }
        for key, value in tensors.items():
            name, entry = key.split("/")
            if name in owners:
                optimizer, parameter = owners[name]
                optimizer.state[parameter][entry] = value.to(parameter.device, copy=True)

"""The optimizers of a run, which step side by side."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from ivme_train import targets
from ivme_train.config.optim import MuonConfig, OptimConfig
from ivme_train.errors import InputError
from ivme_train.optim.custom import TRIAL_STEPS, CustomOptimizer, miniature, small_noise
from ivme_train.optim.fused import FusedAdamW, FusedMuon
from ivme_train.optim.groups import Group
from ivme_train.optim.muon import Muon


class HybridOptimizer:
    """Steps each group of parameters with the optimizer that its rule names.

    Args:
        peak_rates: the rate of each group, by name, which the schedule multiplies.
        dtype: the precision of Muon's orthogonalisation.
        elsewhere: the names of the Muon matrices that other ranks step.
        seed: seeds the random numbers that a user's optimizer draws.
        kernels: whether to use the CPU's compiled kernels, which need contiguous fp32 weights.
    """

    def __init__(
        self,
        groups: list[Group],
        config: OptimConfig,
        peak_rates: dict[str, float],
        dtype: torch.dtype,
        elsewhere: Container[str] = (),
        seed: int = 0,
        kernels: bool = False,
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

        self.muon = _new_muon(param_groups("muon"), config.muon, dtype, kernels)
        adamw = functools.partial(FusedAdamW, dtype=dtype) if kernels else AdamW
        self.adamw = adamw(param_groups("adamw"), **dataclasses.asdict(config.adamw), fused=True)
        self.custom = [
            CustomOptimizer(name, call, groups_of(name), seed)
            for name, call in config.custom.items()
            if groups_of(name)
        ]
        # Whether the rate and the choice to skip stay on the device. A user's code takes the rate
        # as a number and may do what no CUDA graph can replay, and we do not rely on the fused
        # AdamW of MPS to skip.
        has_own_code = bool(self.custom or config.muon._target_)
        device = next(iter(self._names)).device
        self.is_asynchronous = device.type not in ("cpu", "mps") and not has_own_code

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
        self.muon.measured_errors = errors
        self.muon.step()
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


def check_own_muon(groups: list[Group], config: OptimConfig) -> None:
    """Refuse a subclass of Muon that fails or would not resume exactly, by a trial in miniature."""
    muon_groups = [group for group in groups if group.rule.optimizer == "muon"]
    if not (config.muon._target_ and muon_groups):
        return
    name = f"optim.muon._target_={config.muon._target_}"
    generator = torch.Generator().manual_seed(0)
    rates = {group.name: 0.01 for group in muon_groups}

    def new_optimizer() -> HybridOptimizer:
        return HybridOptimizer(miniature(muon_groups, generator), config, rates, torch.float32)

    def take_steps(optimizer: HybridOptimizer, first: int) -> None:
        generator.manual_seed(first)
        for step in range(first, first + TRIAL_STEPS):
            for weight in optimizer._names:
                weight.grad = small_noise(weight, generator)
            try:
                optimizer.step(step, 1.0, torch.tensor(False), errors={})
            except Exception as error:  # The user's code can raise anything.
                raise InputError(f"{name} fails to step: {error!r}") from error

    unbroken, resumed = new_optimizer(), new_optimizer()
    pairs = list(zip(unbroken._names, resumed._names, strict=True))
    take_steps(unbroken, first=1)
    saved = unbroken.muon_tensors()
    if all(isinstance(value, Tensor) for value in saved.values()):
        resumed.load_tensors(saved)
        for weight, copy in pairs:
            copy.data.copy_(weight.data)
        take_steps(unbroken, first=1 + TRIAL_STEPS)
        take_steps(resumed, first=1 + TRIAL_STEPS)
        if all(weight.nan_to_num().equal(copy.nan_to_num()) for weight, copy in pairs):
            return
    raise InputError(
        f"{name} would not resume exactly. Keep all its state as tensors in self.state[weight], "
        "and draw no random numbers. An optimizer that needs more can go in optim.custom."
    )


def _new_muon(
    param_groups: list[dict[str, Any]], config: MuonConfig, dtype: torch.dtype, kernels: bool
) -> Muon:
    """Return Muon with these settings, or the subclass of it that they name."""
    settings = dataclasses.asdict(config)
    settings.update(dtype=dtype, check_finite=False)
    target = settings.pop("_target_")
    if not target:
        return (FusedMuon if kernels else Muon)(param_groups, **settings)
    found = targets.imported(target, "optim.muon")
    if not (isinstance(found, type) and issubclass(found, Muon)):
        raise InputError(
            f"optim.muon._target_={target} is not a subclass of ivme_train.Muon. Derive it from "
            "that class, or name it in optim.custom."
        )
    try:
        return found(param_groups, **settings)
    except Exception as error:  # The user's code can raise anything.
        raise InputError(
            f"optim.muon._target_={target} cannot be built: {error}. Its __init__ must pass "
            "Muon's arguments on."
        ) from error

"""Muon and AdamW side by side: for any module, and for the trainer's split rules."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW

from ivme_train.config.sections import OptimConfig
from ivme_train.optim.groups import Group
from ivme_train.optim.muon import Muon
from ivme_train.optim.rowwise import RowwiseAdagrad


def build_optimizers(
    model: nn.Module,
    muon_lr: float = 0.02,
    adamw_lr: float = 3e-4,
    weight_decay: float = 0.1,
    betas: tuple[float, float] = (0.9, 0.95),
) -> tuple[Muon, AdamW]:
    """Muon for the body's matrices and AdamW for the rest. Step both, and schedule both.

    The rest is all that is not a matrix, the tables of embedding layers whatever they are called,
    and parameters with "embed" or "lm_head" in any of their names. Either side may be empty.
    """
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if "embed" in name or "lm_head" in name:
            tables.add(parameter)
    body: list[Tensor] = []
    rest: list[Tensor] = []
    for parameter in model.parameters():
        if parameter.requires_grad:
            (body if parameter.ndim == 2 and parameter not in tables else rest).append(parameter)
    adamw = AdamW([{"params": rest}], lr=adamw_lr, betas=betas, weight_decay=weight_decay)
    return Muon(body, lr=muon_lr), adamw


class HybridOptimizer:
    """Steps each group with its own optimizer, except the matrices that `elsewhere` names."""

    def __init__(
        self,
        groups: list[Group],
        config: OptimConfig,
        peak_rates: dict[str, float],
        dtype: torch.dtype,
        elsewhere: Container[str] = (),
    ) -> None:
        self._names: dict[Tensor, str] = {
            p: name for group in groups for name, p in group.parameters.items()
        }

        def param_groups(optimizer: str) -> list[dict[str, Any]]:
            return [
                {
                    "params": [p for name, p in group.parameters.items() if name not in elsewhere],
                    "peak_lr": peak_rates[group.name],
                }
                | (
                    {}
                    if group.rule.weight_decay is None
                    else {"weight_decay": group.rule.weight_decay}
                )
                for group in groups
                if group.rule.optimizer == optimizer
            ] or [{"params": [], "peak_lr": 0.0}]

        muon, adamw = dataclasses.asdict(config.muon), dataclasses.asdict(config.adamw)
        self.muon = Muon(param_groups("muon"), **muon, dtype=dtype, check_finite=False)
        self.adamw = AdamW(param_groups("adamw"), **adamw, fused=True)
        self.rowwise = RowwiseAdagrad(param_groups("rowwise"), config.rowwise.beta)
        self._all = (self.muon, self.adamw, self.rowwise)

    def step(self, multiplier: float, errors: dict[Tensor, Tensor] | None = None) -> None:
        for group in (group for optimizer in self._all for group in optimizer.param_groups):
            group["lr"] = group["peak_lr"] * multiplier
        self.muon.step(errors=errors)
        self.adamw.step()
        self.rowwise.step()

    def tensors(self, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
        """One optimizer's state as "parameter/entry". The schedule sets the rates."""
        return {
            f"{self._names[parameter]}/{entry}": value
            for parameter, state in optimizer.state.items()
            for entry, value in state.items()
        }

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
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

"""The split between Muon and AdamW for any module, in any loop."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import AdamW

from ivme_train.config.checks import check
from ivme_train.config.optim import GroupRule
from ivme_train.errors import InputError
from ivme_train.optim.groups import Group, split_parameters
from ivme_train.optim.muon import Muon

Rules = Mapping[str, Mapping[str, Any]]
# Outside the numbered blocks, a layer with such a name is the output layer.
_OUTPUT_LAYER = re.compile(
    r"(?!.*\.\d+\..*\.)(.*[._])?(head|output|classifier|logits)(_layer|\.\d+)?\.weight"
)


def build_optimizers(
    model: nn.Module,
    muon_lr: float = 0.02,
    adamw_lr: float = 3e-4,
    weight_decay: float = 0.1,
    betas: tuple[float, float] = (0.9, 0.95),
    rules: Rules | None = None,
) -> tuple[Muon, AdamW]:
    """Muon for the body's matrices and AdamW for the rest. Step both, and schedule both.

    The rest is all that is not a matrix, the tables of embedding layers whatever they are called,
    and parameters with "embed" or "lm_head" in any of their names. Either side may be empty.
    `rules` refine that split, by name, with the fields of optim.groups. The last match wins.
    """
    groups = split_module(model, rules)
    for name in (
        name for g in groups if g.name == "body" not in (rules or ()) for name in g.parameters
    ):
        if _OUTPUT_LAYER.fullmatch(name):
            fix = {"head": {"match": name, "optimizer": "adamw"}}
            message = f"{name} looks like an output layer, and goes to Muon. Pass rules={fix}."
            warnings.warn(message, stacklevel=2)

    def param_groups(optimizer: str, lr: float) -> list[dict[str, Any]]:
        own = (group for group in groups if group.rule.optimizer == optimizer)
        found = [g.param_group() | {"name": g.name, "lr": lr * g.rule.lr_scale} for g in own]
        return found or [{"params": []}]

    adamw = AdamW(param_groups("adamw", adamw_lr), adamw_lr, betas, weight_decay=weight_decay)
    return Muon(param_groups("muon", muon_lr), lr=muon_lr), adamw


def split_module(model: nn.Module, rules: Rules | None) -> list[Group]:
    """Into `body`, `rest` and the groups of `rules`, without the parameters that are frozen."""
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if "embed" in name or "lm_head" in name:
            tables.add(parameter)
    given = {
        name: check(GroupRule, dict(rule), f"rules.{name}") for name, rule in (rules or {}).items()
    }
    if unknown := {rule.optimizer for rule in given.values()} - {"muon", "adamw", "frozen"}:
        raise InputError(f"A rule's optimizer is muon, adamw or frozen, not {unknown.pop()}.")
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    body = {name: p for name, p in trained.items() if p.ndim == 2 and p not in tables}
    rest = {name: p for name, p in trained.items() if name not in body}
    everything = GroupRule(("*",), "adamw")
    ruled = (
        [g for g in split_parameters(model, {"": everything} | given) if g.name] if given else []
    )
    taken = {name for group in ruled for name in group.parameters}
    groups = [
        Group(name, GroupRule(("*",), optimizer), {n: p for n, p in held.items() if n not in taken})
        for name, optimizer, held in (("body", "muon", body), ("rest", "adamw", rest))
    ]
    groups += [
        Group(g.name, g.rule, {n: p for n, p in g.parameters.items() if n in trained})
        for g in ruled
    ]
    return [group for group in groups if group.parameters]

"""The split between Muon and AdamW, for any module in anyone's training loop."""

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
from ivme_train.optim.groups import Group, embedding_tables, split_parameters
from ivme_train.optim.low_precision import Float32AdamW, is_low_precision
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
    """Return Muon for the body's matrices and AdamW for the rest. Step both, and schedule both.

    The rest is all that is not a matrix, the tables of embedding layers whatever they are called,
    and parameters with "embed" or "lm_head" in any of their names. Either side may be empty.
    `rules` refine that split, by name, with the fields of optim.groups. The last match wins.
    What a rule freezes gets no more gradients. Weights in 16 bits take their steps in float32.
    """
    groups = split_module(model, rules or {})
    for group in groups:
        if group.name == "body" and "body" not in (rules or {}):
            _warn_of_output_layers(group)
        if group.rule.optimizer == "frozen":  # No optimizer would ever clear their gradients.
            for parameter in group.parameters.values():
                parameter.requires_grad_(False)
                parameter.grad = None

    def param_groups(optimizer: str, lr: float) -> list[dict[str, Any]]:
        found = [
            group.param_group() | {"name": group.name, "lr": lr * group.rule.lr_scale}
            for group in groups
            if group.rule.optimizer == optimizer
        ]
        return found or [{"params": []}]

    muon = Muon(param_groups("muon", muon_lr), lr=muon_lr)
    kind = Float32AdamW if any(map(is_low_precision, model.parameters())) else AdamW
    adamw = kind(param_groups("adamw", adamw_lr), adamw_lr, betas, weight_decay=weight_decay)
    return muon, adamw


def split_module(model: nn.Module, rules: Rules) -> list[Group]:
    """Divide the parameters that need gradients into `body`, `rest` and the groups of `rules`."""
    tables = embedding_tables(model)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if "embed" in name or "lm_head" in name:
            tables.add(parameter)

    body = Group("body", GroupRule(("*",), "muon"), {})
    rest = Group("rest", GroupRule(("*",), "adamw"), {})
    groups = [body, rest]
    owners: dict[str, Group] = {}
    for matched in _matched_by_rules(model, rules):
        groups.append(Group(matched.name, matched.rule, {}))
        owners |= dict.fromkeys(matched.parameters, groups[-1])

    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            default = body if parameter.ndim == 2 and parameter not in tables else rest
            owners.get(name, default).parameters[name] = parameter
    return [group for group in groups if group.parameters]


def _matched_by_rules(model: nn.Module, rules: Rules) -> list[Group]:
    """Check the user's rules, and return the groups that they form."""
    if not rules:
        return []
    checked = {name: check(GroupRule, dict(rule), f"rules.{name}") for name, rule in rules.items()}
    for rule in checked.values():
        if rule.optimizer not in ("muon", "adamw", "frozen"):
            raise InputError(f"A rule's optimizer is muon, adamw or frozen, not {rule.optimizer}.")
    unnamed_catch_all = {"": GroupRule(("*",), "adamw")}
    return [group for group in split_parameters(model, unnamed_catch_all | checked) if group.name]


def _warn_of_output_layers(body: Group) -> None:
    """Warn of each matrix that goes to Muon although its name suggests an output layer."""
    for name in body.parameters:
        if _OUTPUT_LAYER.fullmatch(name):
            fix = {"head": {"match": name, "optimizer": "adamw"}}
            message = f"{name} looks like an output layer, and goes to Muon. Pass rules={fix}."
            warnings.warn(message, stacklevel=3)

"""Split rules: which optimizer steps which parameter."""

from __future__ import annotations

import glob
from collections.abc import Container
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from ivme_train.config.optim import GroupRule
from ivme_train.errors import InputError

BUILT_IN_RULES = {"embedding", "attention", "mlp", "norms", "convolution", "taps", "ngrams", "body"}


@dataclass(frozen=True)
class Group:
    name: str
    rule: GroupRule
    parameters: dict[str, nn.Parameter]

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters.values())

    def param_group(self, without: Container[str] = ()) -> dict[str, Any]:
        """As torch's optimizers take it."""
        own = {} if self.rule.weight_decay is None else {"weight_decay": self.rule.weight_decay}
        return own | {"params": [p for name, p in self.parameters.items() if name not in without]}


def split_parameters(model: nn.Module, rules: dict[str, GroupRule]) -> list[Group]:
    """Gives each parameter to the last rule that matches it. Groups left empty are dropped."""
    parameters = dict(model.named_parameters())
    owners: dict[str, str] = {}
    for group, rule in rules.items():
        matched = [
            name for name, parameter in parameters.items() if _matches(rule, name, parameter)
        ]
        if not matched:
            with_ndim = f" with ndim {rule.ndim}" if rule.ndim else ""
            examples = [n for n in parameters if not n.startswith("blocks.") or ".0." in n]
            raise InputError(
                f"The rule optim.groups.{group} matches no parameter: {', '.join(rule.match)}"
                f"{with_ndim}. Fix or remove it. Parameters are named like {', '.join(examples)}."
            )
        owners |= dict.fromkeys(matched, group)

    members: dict[str, dict[str, nn.Parameter]] = {group: {} for group in rules}
    for name, parameter in parameters.items():
        if name not in owners:
            raise InputError(f"No rule in optim.groups matches {name}. Add one, or widen a match.")
        if rules[owners[name]].optimizer == "muon" and parameter.ndim != 2:
            raise InputError(
                f"The rule optim.groups.{owners[name]} sends {name} to Muon, which takes only "
                "matrices. Add ndim:2 to the rule, or give it optimizer adamw."
            )
        if rules[owners[name]].optimizer == "rowwise" and parameter.ndim != 2:
            raise InputError(
                f"The rule optim.groups.{owners[name]} sends {name} to rowwise, which takes only "
                "tables. Add ndim:2 to the rule, or give it optimizer adamw."
            )
        members[owners[name]][name] = parameter
    groups = [Group(group, rules[group], held) for group, held in members.items() if held]
    if all(group.rule.optimizer == "frozen" for group in groups):
        raise InputError("Every group in optim.groups is frozen. Give one of them an optimizer.")
    return groups


def rules_for_any_model(
    model: nn.Module, head: Tensor, rules: dict[str, GroupRule]
) -> dict[str, GroupRule]:
    """The built-in rules go by the İvme model's names. This extends them to a model with others.

    Its embeddings and head form `embedding`. Matrices that no rule names form `body`, with the
    settings of `mlp`. What is left forms `rest`, with those of `norms`.
    """
    if "body" in rules or not rules.keys() >= {"embedding", "mlp", "norms"}:
        return rules
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    parameters = dict(model.named_parameters())
    embeddings = tuple(glob.escape(n) for n, p in parameters.items() if p in tables or p is head)
    extended = {
        "rest": replace(rules["norms"], match=("*",), ndim=None),
        "body": replace(rules["mlp"], match=("*",), ndim=2),
        **rules,
        "embedding": replace(rules["embedding"], match=embeddings),
    }
    return {
        group: rule
        for group, rule in extended.items()
        if group not in BUILT_IN_RULES or any(_matches(rule, *item) for item in parameters.items())
    }


def _matches(rule: GroupRule, name: str, parameter: nn.Parameter) -> bool:
    named = any(fnmatchcase(name, pattern) for pattern in rule.match)
    return named and rule.ndim in (None, parameter.ndim)

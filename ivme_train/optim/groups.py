"""Split rules, which say which optimizer steps which parameter."""

from __future__ import annotations

import glob
from collections.abc import Container
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from ivme_train.config.optim import GroupRule
from ivme_train.errors import InputError

BUILT_IN_RULES = {"embedding", "attention", "mlp", "norms", "convolution", "taps", "body"}


@dataclass(frozen=True)
class Group:
    """The parameters that one rule has taken, by name."""

    name: str
    rule: GroupRule
    parameters: dict[str, nn.Parameter]

    @property
    def size(self) -> int:
        """The number of elements in all its parameters."""
        return sum(parameter.numel() for parameter in self.parameters.values())

    def param_group(self, without: Container[str] = ()) -> dict[str, Any]:
        """Return the group as torch's optimizers take it, less the names in `without`."""
        group: dict[str, Any] = {}
        if self.rule.weight_decay is not None:
            group["weight_decay"] = self.rule.weight_decay
        group["params"] = [p for name, p in self.parameters.items() if name not in without]
        return group


def split_parameters(model: nn.Module, rules: dict[str, GroupRule]) -> list[Group]:
    """Give each parameter to the last rule that matches it, and return the groups that have any."""
    parameters = dict(model.named_parameters())
    owners: dict[str, str] = {}
    for group, rule in rules.items():
        matched = _matching(rule, parameters)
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
        group = owners[name]
        if rules[group].optimizer == "muon" and parameter.ndim != 2:
            raise InputError(
                f"The rule optim.groups.{group} sends {name} to Muon, which takes only "
                "matrices. Add ndim:2 to the rule, or give it optimizer adamw."
            )
        members[group][name] = parameter
    groups = [Group(group, rules[group], members[group]) for group in rules if members[group]]
    if all(group.rule.optimizer == "frozen" for group in groups):
        raise InputError("Every group in optim.groups is frozen. Give one of them an optimizer.")
    return groups


def rules_for_any_model(
    model: nn.Module, head: Tensor, rules: dict[str, GroupRule]
) -> dict[str, GroupRule]:
    """Extend the built-in rules, which go by the İvme model's names, to a model with other names.

    Its embeddings and head form `embedding`. Matrices that no rule names form `body`, with the
    settings of `mlp`. What is left forms `rest`, with those of `norms`. Built-in rules that match
    nothing are dropped.
    """
    if "body" in rules or not rules.keys() >= {"embedding", "mlp", "norms"}:
        return rules
    parameters = dict(model.named_parameters())
    covered = {name for rule in rules.values() for name in _matching(rule, parameters)}
    if covered != parameters.keys():
        tables = {head, *embedding_tables(model)}
        table_names = tuple(glob.escape(name) for name, p in parameters.items() if p in tables)
        rules = {
            "rest": replace(rules["norms"], match=("*",), ndim=None),
            "body": replace(rules["mlp"], match=("*",), ndim=2),
            **rules,
            "embedding": replace(rules["embedding"], match=table_names),
        }
    return {
        group: rule
        for group, rule in rules.items()
        if group not in BUILT_IN_RULES or _matching(rule, parameters)
    }


def embedding_tables(model: nn.Module) -> set[Tensor]:
    """Return the weights of the model's embedding layers, whatever they are called."""
    return {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}


def _matching(rule: GroupRule, parameters: dict[str, nn.Parameter]) -> list[str]:
    """Return the names of the parameters that a rule matches."""
    return [
        name
        for name, parameter in parameters.items()
        if rule.ndim in (None, parameter.ndim)
        and any(fnmatchcase(name, pattern) for pattern in rule.match)
    ]

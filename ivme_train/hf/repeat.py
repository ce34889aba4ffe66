"""Finds the shortest command that gives a stored run's settings again."""

from __future__ import annotations

import functools
import re
from typing import Any

from ivme_train.config.composer import Composer
from ivme_train.config.identity import role
from ivme_train.config.ignored import idle_groups, ignored_overrides
from ivme_train.config.overrides import BUILT_IN, quoted
from ivme_train.config.roles import Role
from ivme_train.config.run import LENGTHS, RunSpec, flatten
from ivme_train.hf.model_card import public_settings


def repeating_command(spec: RunSpec) -> list[str]:
    """Return the command's words, with local paths cut to their names and no machine settings."""
    wanted = {
        key: value
        for key, value in flatten(public_settings(spec)).items()
        if role(key) not in (Role.FREE, Role.RUNTIME) and not (key in LENGTHS and value is None)
    }
    if spec.minutes:  # The run has not fixed its steps yet.
        wanted.pop("steps", None)
    if spec.model._target_:  # Training derives these rules from the module again.
        derived = ("optim.groups.rest.", "optim.groups.body.", "optim.groups.embedding.match")
        wanted = {key: value for key, value in wanted.items() if not key.startswith(derived)}
    commands = []
    for preset, given in _presets().items():
        changed = {key: value for key, value in wanted.items() if given.get(key) != value}
        if spec.init_from and "steps" in wanted:  # Left out, they would follow from the data.
            changed["steps"] = wanted["steps"]
        overrides = [_override(key, value, key not in given) for key, value in changed.items()]
        overrides = [o for o in overrides if not ignored_overrides(spec, [o])]
        groups = {key.split(".")[2] for key in given if key.startswith("optim.groups.")}
        idle = groups if spec.model._target_ else idle_groups(spec.model)
        removed = groups - set(spec.optim.groups) - idle
        commands.append([*preset, *(f"~optim.groups.{g}" for g in sorted(removed)), *overrides])
    return ["ivme-train", *min(commands, key=len)]


@functools.cache
def _presets() -> dict[tuple[str, ...], dict[str, Any]]:
    """Return the settings of the bare command, and those of each recipe and optimizer."""
    composer = Composer()
    choices: list[tuple[str, ...]] = [()]
    for group in ("recipe", "optim"):
        choices += [(f"{group}={path.stem}",) for path in sorted((BUILT_IN / group).glob("*.yaml"))]
    return {
        choice: {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in composer.config(choice).flat.items()
        }
        for choice in choices
    }


def _override(key: str, value: Any, is_new: bool) -> str:
    """Return the override that sets a key. `is_new` says that the preset lacks it."""
    if key.endswith(".separator") and value and not re.search(r"^\[?\s*['\"]|\\|^null$", value):
        return f"{key}=" + str(value).replace("\n", r"\n")
    if key.endswith("path") and isinstance(value, list) and len(value) == 1:
        value = value[0]
    adding = "+" if is_new and key.startswith("optim.groups.") else ""
    return f"{adding}{key}={_typed(value)}"


def _typed(value: Any) -> str:
    """Return a value as it is typed in an override."""
    if isinstance(value, list):
        return f"[{','.join(map(_typed, value))}]"
    if isinstance(value, str):
        is_plain = re.fullmatch(r"[A-Za-z][\w./:*-]*", value, re.ASCII)
        is_keyword = value.lower() in ("null", "true", "false", "inf", "nan")
        return value if is_plain and not is_keyword else quoted(value)
    return "null" if value is None else str(value).lower()

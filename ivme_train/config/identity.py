"""When two configs are the same run. All of it follows from the role that each field declares."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Collection, Sequence
from typing import Any, get_args, get_origin

from ivme_train.config.checks import bare, field_types, is_section
from ivme_train.config.optim import GroupRule
from ivme_train.config.roles import Role
from ivme_train.config.run import OPEN_STEPS, Config

Differences = dict[str, tuple[Any, Any]]
THE_RUN = (Role.DEFINES, Role.RATES)
MOST_LISTED = 4


@functools.cache
def _declared(key: str) -> tuple[Role, Any, Any]:
    """A key's role, the value that it has in a saved run which lacks it, and its type."""
    kind, role, default = Config, Role.DEFINES, dataclasses.MISSING
    for name in key.split("."):
        if get_origin(section := bare(kind)) is dict:  # the user chose this name
            kind, default = get_args(section)[1], dataclasses.MISSING
        elif is_section(section):
            kind = field_types(section)[name]
            default = getattr(section, name, dataclasses.MISSING)
            default = dataclasses.MISSING if section is GroupRule else default  # always saved
        role = next((r for r in getattr(kind, "__metadata__", ()) if isinstance(r, Role)), role)
    return role, default, kind


def role(key: str) -> Role:
    return _declared(key)[0]


def declared_type(key: str) -> Any:
    return _declared(key)[2]


def settings(config: Config, *roles: Role, also: Collection[str] = ()) -> dict[str, Any]:
    """Leaves out a key at its default, so that adding a key changes no run's identity."""
    return {
        key: value
        for key, value in config.flat.items()
        if (role(key) in roles or key in also) and value != _declared(key)[1]
    }


def digest(config: Config, also: Collection[str] = (), roles: Sequence[Role] = THE_RUN) -> str:
    """Names the run. `also` adds keys that are not part of its identity."""
    named = settings(config, *roles, also=also)
    if config.minutes and "steps" in named:
        named["steps"] = OPEN_STEPS
    text = json.dumps(named)
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def differences(old: Config, new: Config, *roles: Role) -> Differences:
    pairs = {key: (old.flat.get(key), new.flat.get(key)) for key in old.flat | new.flat}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1] and role(key) in roles}


def varying_keys(configs: Sequence[Config]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config.flat)
    return [key for key in keys if len({config.flat.get(key) for config in configs}) > 1]


def listed(changes: Differences) -> str:
    """The first few, since another recipe or model changes many keys at once."""
    lines = [f"{key}: {old} -> {new}" for key, (old, new) in changes.items()]
    if len(lines) > MOST_LISTED + 1:
        lines[MOST_LISTED:] = [f"and {len(lines) - MOST_LISTED} more"]
    return "".join(f"\n  {line}" for line in lines)

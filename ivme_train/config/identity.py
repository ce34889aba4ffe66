"""Decides when two configs are the same run, from the role that each field declares."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, get_args, get_origin

from ivme_train.config.checks import bare, field_types, is_section
from ivme_train.config.optim import GroupRule
from ivme_train.config.roles import Role
from ivme_train.config.run import Config

Differences = dict[str, tuple[Any, Any]]  # the old and the new value of each key
# The roles of the settings that decide what a run learns.
THE_RUN = (Role.DEFINES, Role.RATES)
MOST_LISTED = 4


class _Declaration(NamedTuple):
    role: Role
    default: Any  # dataclasses.MISSING if the field has none
    kind: Any


@functools.cache
def _declared(key: str) -> _Declaration:
    """Look up a dotted key in the schema. A key without a role has that of its section."""
    kind, role, default = Config, Role.DEFINES, dataclasses.MISSING
    for name in key.split("."):
        section = bare(kind)
        if get_origin(section) is dict:  # the user chose this name
            kind, default = get_args(section)[1], dataclasses.MISSING
        elif is_section(section):
            kind = field_types(section)[name]
            default = getattr(section, name, dataclasses.MISSING)
            if section is GroupRule:  # Every field of a split rule is part of the digest.
                default = dataclasses.MISSING
        for annotation in getattr(kind, "__metadata__", ()):
            if isinstance(annotation, Role):
                role = annotation
    return _Declaration(role, default, kind)


def role(key: str) -> Role:
    """Return the role of a dotted key."""
    return _declared(key).role


def declared_type(key: str) -> Any:
    """Return the annotated type of a dotted key."""
    return _declared(key).kind


def takes_a_list(key: str) -> bool:
    """Return whether the schema lets a dotted key hold a list. An unknown key holds none."""

    def has_tuple(kind: Any) -> bool:
        return get_origin(kind) is tuple or any(map(has_tuple, get_args(kind)))

    try:
        return has_tuple(declared_type(key))
    except KeyError:
        return False


def settings(config: Config, *roles: Role, also: Collection[str] = ()) -> dict[str, Any]:
    """Return the settings that have one of these roles, and those named in `also`.

    A key at its field's default is left out, so that adding a key changes no run's identity.
    """
    return {
        key: value
        for key, value in config.flat.items()
        if (role(key) in roles or key in also) and value != _declared(key).default
    }


def digest(config: Config, also: Collection[str] = (), roles: Sequence[Role] = THE_RUN) -> str:
    """Return a short hash that names the run. `also` adds keys that are not in its identity."""
    text = json.dumps(settings(config, *roles, also=also))
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def differences(old: Config, new: Config, *roles: Role) -> Differences:
    """Return the settings with one of these roles in which two configs differ."""
    pairs = {key: (old.flat.get(key), new.flat.get(key)) for key in old.flat | new.flat}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1] and role(key) in roles}


def varying_keys(configs: Sequence[Config]) -> list[str]:
    """Return the keys whose value is not the same in all of these configs."""
    keys = dict.fromkeys(key for config in configs for key in config.flat)
    return [key for key in keys if len({config.flat.get(key) for config in configs}) > 1]


def listed(changes: Differences) -> str:
    """Format the first few changes for a message, one on each line."""
    lines = [f"{key}: {old} -> {new}" for key, (old, new) in changes.items()]
    if len(lines) > MOST_LISTED + 1:
        lines[MOST_LISTED:] = [f"and {len(lines) - MOST_LISTED} more"]
    return "".join(f"\n  {line}" for line in lines)

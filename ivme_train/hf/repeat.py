"""Finds the shortest command that gives a stored run's settings again."""

from __future__ import annotations

import functools
import json
import re
from pathlib import PureWindowsPath
from typing import Any

from ivme_train.config.composer import Composer
from ivme_train.config.identity import role
from ivme_train.config.ignored import idle_groups, ignored_overrides
from ivme_train.config.overrides import BUILT_IN, quoted
from ivme_train.config.roles import Role
from ivme_train.config.run import LENGTHS, RunSpec, flatten
from ivme_train.data import portable
from ivme_train.errors import InputError

TEXT_KEYS = ("separator", "text_field")  # Their values may look like paths, and are not.


def public_settings(spec: RunSpec) -> dict[str, Any]:
    """Return a run's settings, with each local path cut to the last parts that tell it apart."""
    paths = {p for part in spec.data.parts().values() for p in part.path or ()}
    paths |= {p for part in spec.data.parts().values() for p in part.val_path or ()}

    def public(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: v if key in TEXT_KEYS else public(v) for key, v in value.items()}
        if isinstance(value, list | tuple):
            return [public(item) for item in value]
        # This flavour of path reads both kinds of separator, wherever the run was made.
        if not (isinstance(value, str) and PureWindowsPath(value).root):
            return value
        parts = PureWindowsPath(value).parts[1:]
        others = [PureWindowsPath(path).parts for path in paths - {value}]
        length = 2 if value.endswith(portable.SUFFIX) else 1  # Prepared tokens need their folder.
        while length < len(parts) and any(o[-length:] == parts[-length:] for o in others):
            length += 1
        return "/".join(parts[-length:])

    settings: dict[str, Any] = public(spec.to_dict())
    return settings


def repeating_command(spec: RunSpec) -> list[str] | None:
    """Return the command's words, or None if overrides cannot give these settings.

    Local paths are cut to their names, and the settings of the machine are left out.
    """
    wanted = {
        key: value
        for key, value in flatten(public_settings(spec)).items()
        if role(key) not in (Role.FREE, Role.RUNTIME) and not (key in LENGTHS and value is None)
    }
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
    for command in sorted(commands, key=len):
        if _gives(command, wanted, spec):
            return ["ivme-train", *command]
    return None


def _gives(command: list[str], wanted: dict[str, Any], spec: RunSpec) -> bool:
    """Return whether a command really composes to these settings, with the rules in their order."""
    try:
        config = Composer().config(command)
    except InputError:
        return False
    composed = _plain(config.flat)
    for key, value in wanted.items():
        if composed.get(key) != value and not ignored_overrides(spec, [key]):
            return False
    shared_rules = config.optim.groups.keys() & spec.optim.groups.keys()
    composed_order = [name for name in config.optim.groups if name in shared_rules]
    return composed_order == [name for name in spec.optim.groups if name in shared_rules]


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with lists for tuples, as `public_settings` has them."""
    return dict(json.loads(json.dumps(settings)))


@functools.cache
def _presets() -> dict[tuple[str, ...], dict[str, Any]]:
    """Return the settings of the bare command, and those of each recipe and optimizer."""
    composer = Composer()
    choices: list[tuple[str, ...]] = [()]
    for group in ("recipe", "optim"):
        choices += [(f"{group}={path.stem}",) for path in sorted((BUILT_IN / group).glob("*.yaml"))]
    return {choice: _plain(composer.config(choice).flat) for choice in choices}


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

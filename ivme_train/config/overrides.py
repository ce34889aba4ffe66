"""Checks KEY=VALUE arguments, and quotes those that Hydra's grammar would misread."""

from __future__ import annotations

import glob
import inspect
import os
import re
from collections.abc import Collection, Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from ivme_train.config.checks import LISTS_EVERY_KEY, dotted_keys
from ivme_train.config.data import SourceConfig
from ivme_train.config.identity import takes_a_list
from ivme_train.config.ignored import key_of
from ivme_train.config.optim import GroupRule
from ivme_train.config.run import Config, flatten
from ivme_train.errors import InputError, suggest
from ivme_train.text import with_line_ends

BUILT_IN = Path(str(files("ivme_train.conf")))
KNOWN_KEYS = tuple(dotted_keys(Config))
# The user makes up the keys of these sections, so they need no + to add one.
OPEN_SECTIONS = ("data.sources", "optim.custom", "schedule.custom", "model.arguments")
UNCHECKED_PREFIXES = ("hydra.", "hydra/", "optim.custom.", "schedule.custom.", "model.arguments.")
# The values of TEXT_KEYS are paths and names, which may hold characters of Hydra's grammar.
PATH_LISTS = {"data.path", "data.val_path"}
NEVER_SWEPT = {"out", "data.separator"}
NAMES = {"init_from", "tokenizer.name", "data.text_field", "data.encoding"}
TEXT_KEYS = PATH_LISTS | NEVER_SWEPT | NAMES
# Keys that users know from other programs, each with ours.
OTHER_NAMES = {
    "hydra.run.dir": "out",
    "hydra.sweep.dir": "out",
    "learning_rate": "lr",
    "optim.lr": "lr",
    "optim.muon.lr": "lr",
    "optim.adamw.lr": "adamw_lr",
    "hours": "minutes",
}


def quoted(text: str) -> str:
    """Return Hydra's spelling of exactly this text.

    Its grammar wants backslashes doubled only before an interpolation, a quote or the end.
    """
    literal = re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + r"\${", text)
    escaped = re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + (found[2] and r"\'"), literal)
    return f"'{escaped}'"


def as_typed_again(override: str) -> str:
    """Undo the quoting of a path that exists, for a command that we show to the user."""
    key, _, value = override.partition("=")
    bare = value[1:-1]
    return f"{key}={bare}" if value == quoted(bare) and os.path.exists(bare) else override


def keys_set_by(override: str) -> list[str]:
    """Return the dotted keys that an override sets. One whose value is a mapping sets several."""
    key = key_of(override)
    if override.partition("=")[2].lstrip().startswith("{"):
        value = OverridesParser.create().parse_override(override).value()
        if isinstance(value, dict):
            return list(flatten(value, f"{key}."))
    return [key]


def from_mapping(
    settings: Mapping[str, Any], prefix: str = "", sweeping: bool = False
) -> Iterator[str]:
    """Yield the overrides for a dict, whose keys may be dotted, nested or both.

    With `sweeping`, a list holds the values to sweep. A key that takes a list, such as data.path,
    is swept by a list of lists.
    """
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from from_mapping(value, f"{key}.", sweeping)
            continue
        if hasattr(value, "tolist"):  # a NumPy number or array
            value = value.tolist()
        values = value if sweeping and _is_axis(key, value) else [value]
        if not values:
            raise InputError(f"{key} has no values to sweep. Give it at least one.")
        if "." not in key and (BUILT_IN / key).is_dir():  # The values are options of a group.
            yield f"{key}={','.join('null' if each is None else str(each) for each in values)}"
        else:
            adding = "++" if key.startswith("optim.groups.") else ""
            yield f"{adding}{key}={','.join(map(_as_hydra_value, values))}"


def _is_axis(key: str, value: Any) -> bool:
    """Return whether this value of a sweep lists alternatives, and is not itself one setting."""
    if not isinstance(value, list | tuple | range):
        return False
    if takes_a_list(key):
        return all(isinstance(each, list | tuple) for each in value)
    return True


def _as_hydra_value(value: Any) -> str:
    """Return a Python value in Hydra's syntax."""
    if isinstance(value, str | os.PathLike):
        return quoted(os.fspath(value))
    if inspect.isclass(value) or inspect.isfunction(value):  # for a _target_
        return quoted(f"{value.__module__}.{value.__qualname__}")
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_hydra_value, value))}]"
    return "null" if value is None else str(value).lower()


def for_hydra(argument: str, groups: Collection[str], sweeping: bool = False) -> str:
    """Check the key of a KEY=VALUE argument, and return it as an override for Hydra.

    `groups` are the names of the config groups, such as model and optim.
    """
    target, equals, value = argument.partition("=")
    key = key_of(argument)
    if not equals and not argument.startswith("~"):
        raise InputError(
            f"Expected KEY=VALUE, not '{argument}'. Put quotes around a value with spaces or a "
            "glob, and write a list as data.path=[a.txt,b.txt]."
        )
    if key.partition("@")[0] not in groups:
        _check_key(key, groups)
    if key.startswith(OPEN_SECTIONS) and not argument.startswith("~"):
        target = f"++{key}"
    # A source's keys are read as those of `data` are.
    key = re.sub(r"^data\.sources\.[^.]+", "data", key)
    if key in TEXT_KEYS and equals:
        value = _quoted_value(key, value, sweeping)
    return f"{target}{equals}{value}"


def _check_key(key: str, groups: Collection[str]) -> None:
    """Raise InputError, with the nearest known key, unless the schema has this one."""
    if key in OTHER_NAMES:
        raise InputError(f"There is no key {key}. Use {OTHER_NAMES[key]}= instead.")
    if key.startswith(UNCHECKED_PREFIXES):
        return
    known = [*KNOWN_KEYS, *groups]
    if rule := re.match(r"optim\.groups\.[^.]+", key):
        known = [rule[0], *dotted_keys(GroupRule, f"{rule[0]}.")]
    if source := re.match(r"data\.sources\.[^.]+", key):
        known = [source[0], *dotted_keys(SourceConfig, f"{source[0]}.")]
    if key in known:
        return
    last = key.rpartition(".")[2]
    same_ending = [name for name in known if name.rpartition(".")[2] == last]
    if same_ending:
        raise InputError(f"Unknown key {key}. Did you mean {' or '.join(same_ending)}?")
    raise InputError(f"Unknown key {key}. {suggest(key, known, LISTS_EVERY_KEY)}")


def _quoted_value(key: str, value: str, sweeping: bool) -> str:
    """Quote the value of a key in TEXT_KEYS, but keep any list or sweep that the user meant.

    A path that exists wins over every other reading.
    """
    if not value:
        raise InputError(f"{key}= is empty. Give it a value, or leave it out.")
    if os.path.lexists(value) or os.path.lexists(os.path.expanduser(value)):
        return quoted(value)
    in_hydra_quotes = re.fullmatch(r"""\[?\s*(['"]).*\1\s*\]?""", value, re.DOTALL)
    if value == "null" or in_hydra_quotes or (sweeping and value.startswith("choice(")):
        return value
    if key == "data.separator":
        return quoted(with_line_ends(value))
    is_bracketed = value.startswith("[") and value.endswith("]")
    if key in PATH_LISTS and is_bracketed and not glob.glob(value):
        lists = value[1:-1].split("],[")  # A sweep may give several.
        return ",".join(f"[{_quoted_items(items)}]" for items in lists)
    return _quoted_items(value) if sweeping and key not in NEVER_SWEPT else quoted(value)


def _quoted_items(text: str) -> str:
    """Quote each item of a comma-separated list."""
    items = (item.strip() for item in text.split(","))
    return ",".join(item if item == "null" else quoted(item) for item in items)

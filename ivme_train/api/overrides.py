"""Checks the settings and the paths that a Python caller gives."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ivme_train.config.overrides import from_mapping
from ivme_train.errors import InputError

Overrides = Sequence[str] | Mapping[str, Any]
PathName = str | os.PathLike[str]


def as_path(value: object) -> str:
    """Return a path or a model's name as text."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        hint = " Give it summary['out']." if isinstance(value, Mapping) and "out" in value else ""
        raise InputError(f"Expected a path, not {reprlib.repr(value)}.{hint}")
    return os.fsdecode(value)


def as_paths(values: object) -> list[str]:
    """Return one path, or several, as a list that is not empty."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        return [as_path(values)]
    return [as_path(value) for value in values] or [as_path(values)]


def as_list(overrides: Overrides, sweeping: bool = False) -> list[str]:
    """Return a list of KEY=VALUE strings, or a dict of settings, as a list of overrides."""
    if isinstance(overrides, Mapping):
        return list(from_mapping(overrides, sweeping=sweeping))
    if isinstance(overrides, str):
        raise InputError(f"Give the overrides as a list, such as {overrides.split()}.")
    if not (isinstance(overrides, Sequence) and all(isinstance(o, str) for o in overrides)):
        raise InputError("Give the overrides as a dict, or as a list of KEY=VALUE strings.")
    return list(overrides)

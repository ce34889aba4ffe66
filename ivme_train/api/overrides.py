"""The two forms in which a Python caller can give settings."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ivme_train.config.overrides import from_mapping
from ivme_train.errors import InputError

Overrides = Sequence[str] | Mapping[str, Any]
PathName = str | os.PathLike[str]


def as_list(overrides: Overrides) -> list[str]:
    """Return a list of KEY=VALUE strings, or a dict of settings, as a list of overrides."""
    if isinstance(overrides, Mapping):
        return list(from_mapping(overrides))
    if isinstance(overrides, str):
        raise InputError(f"Give the overrides as a list, such as {overrides.split()}.")
    if not (isinstance(overrides, Sequence) and all(isinstance(o, str) for o in overrides)):
        raise InputError("Give the overrides as a dict, or as a list of KEY=VALUE strings.")
    return list(overrides)

"""The only package that knows what earlier releases stored.

Every reader of a stored JSON or YAML file passes its content through `migrate`, and the rest of the
code sees only today's form. A migration works on plain data and never touches the file.

When you add, rename or remove a config key, add a line to a table in `config.py`.

An earlier run may also need code that new runs have no use for. `held_out.py` finds the text that
it held out, `old_reading.py` reads its files as its release did, and the `retired_*.py` files
hold the model parts and the optimizer that are no longer offered.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from typing import Any, Literal

from ivme_train.errors import InputError
from ivme_train.migrations import runs, sweeps
from ivme_train.migrations.config import migrate_config
from ivme_train.migrations.prepared import migrate_prepared

# Raise this when a file that we write would mislead or confuse the previous release.
FORMAT_VERSION = 2

Kind = Literal[
    "config",
    "checkpoint",
    "summary",
    "tokenizer_settings",
    "held_out",
    "sweep",
    "search",
    "prepared",
]

# Each function gets a file's content, which it may change in place, and the file's format version.
_MIGRATIONS: dict[Kind, Callable[[dict[str, Any], int], dict[str, Any]]] = {
    "config": migrate_config,
    "prepared": migrate_prepared,
    "checkpoint": runs.migrate_checkpoint,
    "summary": runs.migrate_summary,
    "sweep": sweeps.migrate_sweep,
    "search": sweeps.migrate_search,
}


class NewerFormat(InputError):
    """A file was written by a later release. It is not damaged, and must be left as it is."""


def migrate(kind: Kind, stored: dict[str, Any], path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the content of a stored file in today's form, without its `format_version`.

    `stored` is left unchanged, and `path` only names the file in an error. Empty content, which
    stands for a missing file, stays empty.
    """
    version = check_version(stored, path)
    content = copy.deepcopy(stored)
    content.pop("format_version", None)
    if not content or kind not in _MIGRATIONS:
        return content
    try:
        return _MIGRATIONS[kind](content, version)
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not as any release of ivme-train wrote it ({error!r}). "
            "If it was edited, undo that."
        ) from error


def is_stored_config(content: dict[str, Any]) -> bool:
    """Return whether a complete config was written by a run, or by an earlier release."""
    data = content.get("data")
    is_older = isinstance(data, dict) and ("version" in data or "prefer_conversations" not in data)
    return "format_version" in content or is_older


def check_version(stored: dict[str, Any], path: str | os.PathLike[str]) -> int:
    """Return the format version of a file's content, and refuse one that is newer than ours."""
    version = stored.get("format_version")
    if not isinstance(version, int):
        return 1
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}, but this ivme-train reads up to version "
            f"{FORMAT_VERSION}. Upgrade ivme-train."
        )
    return version


def versioned(content: dict[str, Any]) -> dict[str, Any]:
    """Return content that is about to be stored, with today's `format_version` as its first key."""
    return {"format_version": FORMAT_VERSION, **content}

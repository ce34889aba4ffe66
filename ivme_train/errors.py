"""Errors that reach the user as a message, without a traceback."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class IvmeError(Exception):
    """A failure whose message gives the cause and the fix."""

    exit_code = 1


class InputError(IvmeError, ValueError):
    """A bad setting, path or file."""

    exit_code = 2


def suggest(word: str, choices: Iterable[str], otherwise: str | None = None) -> str:
    """A sentence that offers the nearest choice, or all of them if none is near."""

    def likeness(name: str) -> float:
        """A section that both are in does not make two keys alike."""
        ours, theirs = word.split("."), name.split(".")
        while len(ours) > 1 < len(theirs) and ours[0] == theirs[0]:
            ours, theirs = ours[1:], theirs[1:]
        return difflib.SequenceMatcher(None, ".".join(ours), ".".join(theirs)).ratio()

    names = list(choices)
    if names and likeness(nearest := max(names, key=likeness)) >= 0.75:
        return f"Did you mean {nearest}?"
    return otherwise or f"Choose from: {', '.join(names)}."


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the '{extra}' extra ({error}). Install it from the project's folder, "
            f"with the same Python: pip install '.[{extra}]'"
        ) from error

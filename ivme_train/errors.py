"""Errors that reach the user as a message, without a traceback."""

from __future__ import annotations

import difflib
import importlib
import importlib.metadata
import sys
from collections.abc import Iterable
from types import ModuleType

from ivme_train.text import command_line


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


def install_hint(extra: str) -> str:
    """Names the extra's own packages, so the command works in any folder and any installation."""
    needs = (need.partition(";") for need in importlib.metadata.requires("ivme-train") or ())
    packages = [f'"{name.strip()}"' for name, _, marker in needs if f'"{extra}"' in marker]
    return f"Install it with: {command_line(sys.executable)} -m pip install {' '.join(packages)}"


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the '{extra}' extra ({error}). {install_hint(extra)}"
        ) from error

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
    """Return a sentence that offers the nearest choice, or else `otherwise` or all the choices."""

    def likeness(name: str) -> float:
        """Return how alike two keys are, from 0 to 1, ignoring the sections that both are in."""
        ours, theirs = word.split("."), name.split(".")
        while len(ours) > 1 and len(theirs) > 1 and ours[0] == theirs[0]:
            ours, theirs = ours[1:], theirs[1:]
        return difflib.SequenceMatcher(None, ".".join(ours), ".".join(theirs)).ratio()

    names = list(choices)
    nearest = max(names, key=likeness, default=None)
    if nearest and likeness(nearest) >= 0.75:
        return f"Did you mean {nearest}?"
    return otherwise or f"Choose from: {', '.join(names)}."


def install_hint(extra: str) -> str:
    """Return a sentence with the pip command that installs an extra.

    It names the extra's own packages, so that it works however ivme-train was installed.
    """
    needs = (need.partition(";") for need in importlib.metadata.requires("ivme-train") or ())
    packages = [f'"{name.strip()}"' for name, _, marker in needs if f'"{extra}"' in marker]
    return f"Install it with: {command_line(sys.executable)} -m pip install {' '.join(packages)}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that an extra provides, or raise InputError that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the '{extra}' extra ({error}). {install_hint(extra)}"
        ) from error

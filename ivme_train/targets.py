"""Imports the code that a config names as a _target_, if the user has typed or trusted it."""

from __future__ import annotations

import os
import pkgutil
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ivme_train.errors import InputError

if TYPE_CHECKING:
    from ivme_train.config.run import Config

_OWN_CLASSES = (
    "ivme_train.hf.adapter.TransformersModel",
    "ivme_train.migrations.retired_model.RetiredTransformer",
    "ivme_train.migrations.retired_optimizer.RowwiseAdagrad",
)
_allowed: set[str] = set()


def allow(targets: Iterable[str]) -> None:
    """Let this process import these targets."""
    _allowed.update(targets)


def is_built_in(target: str) -> bool:
    """Return whether a target needs no trust: a torch optimizer, or one of our own classes."""
    is_optimizer = re.fullmatch(r"torch\.optim\.([a-z_]+\.)?[A-Z][A-Za-z]*", target)
    return bool(is_optimizer) or target in _OWN_CLASSES


def is_allowed(target: str) -> bool:
    """Return whether the user has typed or trusted this target."""
    return target in _allowed


def require_trust(saved: Iterable[Config], is_trusted: bool) -> None:
    """Allow the code that saved configs name, or raise InputError unless the user trusts it.

    A saved run may be a stranger's.
    """
    named = set()
    for config in saved:
        named |= {target for target in config.targets if not is_built_in(target)}
        if config.schedule.custom:  # No built-in target is a schedule.
            named.add(config.schedule.custom["_target_"])
    if named and not is_trusted:
        raise InputError(
            f"Resuming would import and run {', '.join(sorted(named))}. If you trust that, add "
            "--trust."
        )
    allow(named)


def imported(target: str, key: str) -> Any:
    """Import and return a target. `key` is the setting that names it, for messages.

    The working folder is searched too, as it is for a script.
    """
    is_own = not is_built_in(target)
    if is_own and not is_allowed(target):
        raise InputError(
            f"The saved {key} names {target}, whose code would run. If you trust it, add --trust, "
            "or in Python trust=True."
        )
    added = [os.getcwd()] if is_own and os.getcwd() not in sys.path else []
    sys.path += added
    try:
        found = pkgutil.resolve_name(target)
    except Exception as error:  # importing runs the user's code
        raise InputError(
            f"Cannot import {key}._target_={target}: {type(error).__name__}: {error}. It must be "
            "installed, on PYTHONPATH, or in the working folder."
        ) from error
    finally:
        for folder in added:
            sys.path.remove(folder)
    if not callable(found):
        raise InputError(f"{key}._target_={target} is not a class or a function.")
    return found

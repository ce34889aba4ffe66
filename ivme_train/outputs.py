"""The rule for every command that writes to a path of the user's: replace only our own output.

A command says how to recognize what it wrote earlier. Anything else at that path is refused, before
the work begins and again just before the new file takes its place.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ivme_train.errors import InputError
from ivme_train.files import atomic, remove_partials, user_path

# Returns whether a file is an earlier output of the same command, as that command left it.
IsOurs = Callable[[Path], bool]


def check_replaceable(name: str | os.PathLike[str], is_ours: IsOurs, kind: str) -> Path:
    """Return the file that `name` stands for, or raise InputError if it may not be written.

    It may be written if it is new, empty or ours. `kind` names our output, such as "a report".
    """
    path = user_path(name).resolve()  # A link stays, and what it points at is written.
    if not path.exists():
        return path
    if not path.is_file():
        raise InputError(f"{name} exists, and is not a file. Name a new file.")
    if path.stat().st_size and not is_ours(path):
        raise InputError(
            f"{name} exists, and is not {kind} as ivme-train wrote it. Move it away, or name "
            "another file."
        )
    return path


def check_only_ours(folder: Path, is_ours: IsOurs, kind: str, option: str) -> None:
    """Raise InputError if replacing this folder would lose a file that is not ours.

    `option` is how the user named the folder, such as "out=".
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} exists, and is not a folder. Give {option} a new folder.")
    for path in sorted(folder.rglob("*")):
        if (path.is_symlink() or not path.is_dir()) and not is_ours(path):
            raise InputError(
                f"{folder} holds other files than those of {kind} ({path.relative_to(folder)}). "
                f"Move those away, or give {option} a new folder."
            )


@contextlib.contextmanager
def replacing(name: str | os.PathLike[str], is_ours: IsOurs, kind: str) -> Iterator[Path]:
    """Yield a free path to write to, and then move that file to `name` under this module's rule."""
    path = check_replaceable(name, is_ours, kind)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_partials(path.parent, path.name)
        with atomic(path) as partial:
            yield partial
            check_replaceable(path, is_ours, kind)  # A file may have appeared meanwhile.
    except OSError as error:
        raise InputError(
            f"Cannot write {name}: {error.strerror or error}. Name another file."
        ) from error

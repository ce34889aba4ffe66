"""Chooses the folder of a run or a sweep, and locks it for one process."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from ivme_train.errors import InputError
from ivme_train.files import PARTIAL, user_path

LOCK = ".lock"
_OWN_TEXT = re.compile(r"text-[0-9a-f]{16}\.jsonl")


def own_text_name(sha256: str) -> str:
    """Return the name of the file in which a folder keeps text that was passed in memory."""
    return f"text-{sha256[:16]}.jsonl"


def output_path(out: str | None) -> Path:
    """Return the absolute path that out= names, or a new one under outputs/."""
    if out is None:
        out = f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"
    return user_path(out)


def refuse_foreign(path: Path, kind: str) -> None:
    """Raise InputError unless the folder is new, or holds only what a killed start leaves behind.

    `kind` is what the folder was expected to be, such as "run".
    """
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give out= a new or empty folder.")
    for entry in path.glob("*"):
        if entry.is_dir():
            unused = entry.name in ("checkpoints", "lost+found") and not any(entry.glob("*"))
        else:
            unused = entry.name == "sweep.json" and not entry.stat().st_size
            unused = unused or bool(_OWN_TEXT.fullmatch(entry.name))
        if not (unused or entry.name in (LOCK, ".DS_Store") or entry.name.endswith(PARTIAL)):
            raise InputError(
                f"{path} holds other files ({entry.name}) and is not a {kind}. "
                "Give out= a new or empty folder."
            )


@contextlib.contextmanager
def claim(path: Path) -> Iterator[None]:
    """Make the folder if need be, and lock it for this process.

    The system frees the lock when the process dies. Folders that are still empty at the end are
    removed again, so a refused command leaves no trace.
    """
    created = [folder for folder in (path, *path.parents) if not folder.exists()]
    had_lock = (path / LOCK).exists()
    lock = filelock.FileLock(path / LOCK)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0.5)  # A report may be probing the lock.
    except filelock.Timeout:
        raise InputError(
            f"{path} is in use by another process. Stop that one, or choose another out=."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {path}: {error.strerror}. Fix that, or choose another out=."
        ) from error
    try:
        yield
    finally:
        if os.name == "nt":  # Windows cannot remove an open file.
            lock.release()
        with contextlib.suppress(OSError):  # A folder that holds files stays.
            if not had_lock:
                (path / LOCK).unlink(missing_ok=True)
            for folder in created:
                folder.rmdir()
        lock.release()


def is_claimed(path: Path) -> bool:
    """Return whether a live process holds this folder."""
    if not (path / LOCK).exists():
        return False
    try:
        with filelock.FileLock(path / LOCK, timeout=0):
            return False
    except OSError as error:
        return isinstance(error, filelock.Timeout)

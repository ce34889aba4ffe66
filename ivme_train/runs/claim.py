"""Takes a folder for one process, and leaves no trace of a command that was refused."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from ivme_train.errors import InputError
from ivme_train.files import PARTIAL, user_path

LOCK = ".lock"


def output_path(out: str | None) -> Path:
    if out is None:
        out = f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"
    return user_path(out)


def refuse_foreign(path: Path, kind: str) -> None:
    """Raises unless the folder is new, or holds only what a killed start leaves behind."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give out= a new or empty folder.")
    for entry in path.glob("*"):
        if entry.is_dir():
            unused = entry.name in ("checkpoints", "lost+found") and not any(entry.glob("*"))
        else:
            unused = entry.name == "sweep.json" and not entry.stat().st_size
        if not (unused or entry.name in (LOCK, ".DS_Store") or entry.name.endswith(PARTIAL)):
            raise InputError(
                f"{path} holds other files ({entry.name}) and is not a {kind}. "
                "Give out= a new or empty folder."
            )


@contextlib.contextmanager
def claim(path: Path) -> Iterator[None]:
    """Holds the folder for this process. The system frees the lock when the process dies."""
    created = [folder for folder in (path, *path.parents) if not folder.exists()]
    had_lock, lock = (path / LOCK).exists(), filelock.FileLock(path / LOCK)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0.5)  # a report may be probing the lock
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
        if os.name == "nt":  # which cannot remove an open file
            lock.release()
        with contextlib.suppress(OSError):  # it fails for a folder that is in use by now
            if not had_lock:
                (path / LOCK).unlink(missing_ok=True)
            for folder in created:
                folder.rmdir()
        lock.release()


def is_claimed(path: Path) -> bool:
    if not (path / LOCK).exists():
        return False
    try:
        with filelock.FileLock(path / LOCK, timeout=0):
            return False
    except OSError as error:
        return isinstance(error, filelock.Timeout)

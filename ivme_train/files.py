"""Writes that either happen whole or not at all, and reads that notice damage."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PARTIAL = ".partial"
# The errors which mean that a file is not there. Any other OSError may be temporary.
ABSENT = (FileNotFoundError, IsADirectoryError, NotADirectoryError)


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return a typed path as an absolute one. A ~ is the home folder unless it exists as typed."""
    return Path(os.path.abspath(path if os.path.lexists(path) else os.path.expanduser(path)))


def absolute_pattern(pattern: str) -> str:
    """Return a path, glob or hf:// address in the form that works from any folder."""
    if pattern.startswith("hf://"):
        return pattern
    whole = user_path(pattern)
    if os.path.lexists(whole) or not glob.has_magic(pattern):
        return str(whole)
    # A folder that exists is meant as it is written, whatever brackets its name has.
    existing = next(folder for folder in whole.parents if folder.is_dir())
    return os.path.join(glob.escape(str(existing)), whole.relative_to(existing))


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of entries, to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def partial_name(path: Path) -> Path:
    """Return a new hidden name beside `path`, for work that is not finished."""
    return path.with_name(f".{path.name[:64]}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def discard(path: Path) -> None:
    """Remove a folder by renaming it first, so that a kill never leaves half of it in place."""
    remove(path.rename(partial_name(path)))


def remove_partials(folder: Path, name: str | None = None) -> None:
    """Remove what killed writers of `name`, or of any file, left. No writer may be at work."""
    stem = glob.escape(name[:64]) if name else "*"
    for path in folder.glob(f".{stem}.????????{PARTIAL}"):
        remove(path)


@contextlib.contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a free path for a file or a new folder, then sync that and rename it to `target`."""
    partial = partial_name(target)
    try:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        partial.replace(target)
        sync(target.parent)
    finally:
        if partial.exists():
            remove(partial)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with atomic(path) as partial:
        partial.write_bytes(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    """Write a file of strict JSON atomically."""
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty dict if the file is missing or damaged."""
    try:
        value = json.loads(path.read_bytes(), parse_constant=lambda _: None)
    except (*ABSENT, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def checksum(value: Any) -> str:
    """Return the SHA-256 of a value's JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def sealed(value: dict[str, Any]) -> dict[str, Any]:
    """Return a dict with its own checksum added, so that `unsealed` can notice damage."""
    return value | {"checksum": checksum(value)}


def unsealed(value: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a sealed dict, or an empty dict if its checksum does not match."""
    content = {key: item for key, item in value.items() if key != "checksum"}
    return content if value.get("checksum") == checksum(content) else {}


def file_sha256(path: Path) -> str:
    """Return the SHA-256 of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Hard-link a file that is never changed in place, or copy it where links are not possible."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)

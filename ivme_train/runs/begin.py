"""Keeps a copy of a sweep's file that is about to be replaced."""

import shutil
from pathlib import Path

from ivme_train.events import Listener
from ivme_train.files import atomic, file_sha256


def set_aside(file: Path, listener: Listener) -> None:
    """Copies a file that is about to be replaced into damaged/."""
    if file.is_file() and file.stat().st_size:
        target = file.parent / "damaged" / f"{file_sha256(file)[:8]}-{file.name}"
        target.parent.mkdir(exist_ok=True)
        with atomic(target) as partial:
            shutil.copyfile(file, partial)
        listener.warning(f"{file} was damaged or changed. What it held is kept in {target}")

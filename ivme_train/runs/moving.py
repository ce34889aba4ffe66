"""Finds a saved run's inputs again, after the folder that holds them and the run has moved."""

from __future__ import annotations

import dataclasses
import glob
import os
from pathlib import Path
from typing import TypeVar

from ivme_train.config.run import Config
from ivme_train.data.read import hub

C = TypeVar("C", bound=Config)


def relocated(saved: C, folder: Path) -> C:
    """Return a saved config with its paths as they are now that its run is in `folder`.

    A path that is gone is looked for where it would be, had it moved with the run.
    """
    run = folder.parent.parent if folder.parent.name == "earlier" else folder

    def followed(path: str) -> str:
        if not os.path.isabs(path) or saved.out in (None, str(run)) or _is_there(path):
            return path
        for escape in (str, glob.escape):  # The folders of a pattern are saved escaped.
            from_run = os.path.relpath(path, escape(str(saved.out)))
            moved = os.path.normpath(os.path.join(escape(str(run)), from_run))
            if _is_there(moved):
                return moved
        return path

    def followed_text(path: str) -> str:
        # A relative path means text that travels inside the run.
        return path if path.startswith(hub.PREFIX) else followed(str(folder / path))

    name = saved.tokenizer.name
    return dataclasses.replace(
        saved,
        out=str(folder),
        init_from=saved.init_from and followed(saved.init_from),
        data=saved.data.with_paths(followed_text),
        tokenizer=dataclasses.replace(saved.tokenizer, name=name and followed(name)),
    )


def _is_there(path: str) -> bool:
    """Return whether a path exists, or a pattern matches anything."""
    return os.path.lexists(path) or any(glob.iglob(path, recursive=True))

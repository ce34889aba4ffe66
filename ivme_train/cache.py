"""Where the cache lives, and how its entries are named."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from ivme_train.files import read_json, write_json

# Part of every entry's name. Raising it also forgets which commit each Hub dataset was pinned to,
# so when one kind of entry changes its form, give that kind a new name instead.
CACHE_VERSION = 1


def cache_folder() -> Path:
    """Return IVME_CACHE, or else the user's cache folder."""
    chosen = os.environ.get("IVME_CACHE") or platformdirs.user_cache_dir("ivme-train")
    return Path(chosen).expanduser().absolute()


def cache_path(kind: str, *identity: object) -> Path:
    """Return the path of an entry. `identity` is all that its content depends on, as JSON."""
    folder = cache_folder() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder / hashlib.sha256(json.dumps([CACHE_VERSION, identity]).encode()).hexdigest()[:32]


def cached(kind: str, identity: object, compute: Callable[[], object]) -> Any:
    """Return the result of `compute` as JSON gives it back. It is computed only the first time."""
    path = cache_path(kind, identity)
    stored = read_json(path)
    if not stored:
        stored = json.loads(json.dumps({"result": compute()}))
        write_json(path, stored)
    return stored["result"]

"""Where the cache lives, and how its entries are named."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

import platformdirs

# Part of every name. Raise it when the same input would give different tokens.
CACHE_VERSION = 1


def cache_folder() -> Path:
    chosen = os.environ.get("IVME_CACHE") or platformdirs.user_cache_dir("ivme-train")
    return Path(chosen).expanduser().absolute()


def cache_path(kind: str, *identity: object) -> Path:
    folder = cache_folder() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder / hashlib.sha256(json.dumps([CACHE_VERSION, identity]).encode()).hexdigest()[:32]

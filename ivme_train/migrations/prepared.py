"""The manifest of a prepared folder."""

from __future__ import annotations

from typing import Any


def migrate_prepared(manifest: dict[str, Any], version: int) -> dict[str, Any]:
    """Mark the sources whose token files `complemented_chats.py` has to convert."""
    if version < 2:
        del manifest["data_version"]
        for source in manifest["sources"].values():
            source["is_complemented"] = "val_stored" in source["facts"]
    return manifest

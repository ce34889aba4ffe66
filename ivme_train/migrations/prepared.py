"""The manifest of a prepared folder."""

from __future__ import annotations

from typing import Any


def migrate_prepared(manifest: dict[str, Any], version: int) -> dict[str, Any]:
    """Mark the sources whose token files `complemented_chats.py` has to convert.

    A source without a record of its held-out text is scored on all of it, as it always was.
    """
    if version < 2:
        del manifest["data_version"]
        manifest["nfc_text"] = True  # The reader normalized the text, and the tokenizer does not.
        for source in manifest["sources"].values():
            source["is_complemented"] = "val_stored" in source["facts"]
    for source in manifest["sources"].values():
        hashes = {key: source["facts"][key] for key in ("fingerprint", "val_digest")}
        unrecorded = {"text_sha256": hashes["fingerprint"], "passages": [], "scored_whole": True}
        source.setdefault("held_out", hashes | unrecorded)
    return manifest

"""The conversations in a prepared folder of format 1, which has no loss masks.

It stores a token that is not scored as the complement of its id, and ends each validation
conversation with BOUNDARY. The folder is never changed: its files are converted into the cache.
"""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

from ivme_train.cache import cache_path
from ivme_train.data.dataset import MaskedTokens, Source
from ivme_train.data.tokenize.chats import ChatFiles
from ivme_train.files import atomic, discard

BOUNDARY = -(2**31)


def with_loss_masks(source: Source, entry: dict[str, Any], seq_len: int) -> Source:
    """Return a prepared source with its files in today's form. `entry` is from the manifest."""
    facts = source.facts
    if not entry.get("is_complemented") or not facts.val_stored:
        return source
    facts = dataclasses.replace(
        facts,
        val_stored=facts.val_stored - facts.val_documents,
        conversation_starts=facts.train_tokens,
    )
    folder = cache_path("converted", facts.fingerprint, source.facts.conversation_starts)
    converted = Source(folder, source.dtype, facts)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not converted.is_intact():
            if folder.exists():
                discard(folder)
            with atomic(folder) as partial:
                partial.mkdir()
                _convert(source, seq_len + 1, partial)
    return converted


def _convert(old: Source, window: int, folder: Path) -> None:
    def read(name: str, dtype: str) -> NDArray[Any]:
        return np.memmap(old.folder / name, dtype, "r")

    train = read("train.bin", old.dtype)
    # Without starts.bin, the conversations in a window attended to each other.
    starts = read("starts.bin", "u1") if old.facts.conversation_starts else np.empty(0)
    with contextlib.closing(ChatFiles(folder, "train", old.dtype)) as files:
        for start in range(0, len(train), window):
            cuts = np.flatnonzero(starts[start : start + window])[1:]
            conversations = np.split(train[start : start + window], cuts)
            files.write([_with_mask(stored) for stored in conversations], window)

    val = read("val.bin", old.dtype)
    with contextlib.closing(ChatFiles(folder, "val", old.dtype)) as files:
        for stored in np.split(val, np.flatnonzero(val == BOUNDARY) + 1)[:-1]:
            files.write([_with_mask(stored[:-1])], len(stored) - 1)


def _with_mask(stored: NDArray[Any]) -> MaskedTokens:
    return MaskedTokens(np.where(stored < 0, ~stored, stored), stored >= 0)

"""Conversations as token files. A token that is not scored is stored as its bitwise complement.

train.bin holds whole windows, each packed with whole conversations. In val.bin they follow each
other, with BOUNDARY after each, so that each can be scored alone.
"""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ivme_train.data.read.corpus import Piece
from ivme_train.data.tokenize.round_trip import RoundTrip
from ivme_train.data.tokenize.template import encode_chat
from ivme_train.data.tokenize.token_files import write_checksums
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError

DTYPE = np.dtype("<i4")
FILLER, BOUNDARY = ~0, -(2**31)
OPEN_WINDOWS = 16  # a conversation goes into the first of these that has room


def write_chats(
    pieces: Iterable[tuple[Piece, bool]],
    tokenizer: Tokenizer,
    folder: Path,
    seq_len: int,
    trains: bool = True,
) -> dict[str, Any]:
    size, counts, round_trip = seq_len + 1, Counter[str](), RoundTrip(tokenizer)
    windows: list[list[int]] = []
    with (folder / "train.bin").open("wb") as train, (folder / "val.bin").open("wb") as val:

        def flush(window: list[int]) -> None:
            train.write(np.array(window + [FILLER] * (size - len(window)), DTYPE).data)
            counts["train_tokens"] += size

        for (text, _, place), for_val in pieces:
            try:
                ids, scored = encode_chat(tokenizer, messages := json.loads(text))
            except InputError as error:
                raise InputError(f"{place}: {error}. Fix or remove that record.") from error
            round_trip.see(["".join(message["content"] for message in messages)], [ids])
            if not any(scored[1:size]):
                counts["lost"] += 1
                continue
            counts["cut"] += any(scored[size:])
            last = max(i for i, is_scored in enumerate(scored[:size]) if is_scored)
            scored[0] = False
            stored = [
                i if s else ~i for i, s in zip(ids[: min(size, last + 2)], scored, strict=False)
            ]
            replies = [number for number in stored if number >= 0]
            if for_val:
                val.write(np.array([*stored, BOUNDARY], DTYPE).data)
                counts["val_stored"] += len(stored) + 1
                counts["val_tokens"] += len(replies)
                counts["val_bytes"] += len(tokenizer.backend.decode(replies).encode())
                counts["val_documents"] += 1
                continue
            counts["scored"] += len(replies)
            if window := next((w for w in windows if len(w) + len(stored) <= size), None):
                window += stored
            else:
                windows.append(stored)
            if len(windows) > OPEN_WINDOWS:
                flush(windows.pop(0))
        for window in windows:
            flush(window)
    digest = hashlib.sha256()
    for path in (folder / "train.bin", folder / "val.bin"):
        write_checksums(path, DTYPE)
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    if not counts["val_bytes"] or (trains and not counts["train_tokens"]):
        raise InputError(
            f"There is nothing to score: in {counts['lost']:,} conversations, no reply begins "
            f"within seq_len={seq_len} tokens. Raise seq_len, or give shorter conversations."
        )
    kept = ("train_tokens", "val_tokens", "val_stored", "val_bytes", "val_documents")
    too_long = (
        f"Conversations longer than seq_len={seq_len}: {counts['cut']:,} were cut, and "
        f"{counts['lost']:,} were left out because no reply begins within it."
    )
    return {key: counts[key] for key in kept} | {
        "dtype": DTYPE.str,
        "val_duplicates": 0,
        "cut_conversations": counts["cut"] + counts["lost"],
        "fingerprint": digest.hexdigest(),
        "notes": [
            f"Conversations: the assistant's {counts['scored']:,} training tokens are scored."
        ],
        "warnings": [too_long] * bool(counts["cut"] + counts["lost"]) + round_trip.lost(),
    }

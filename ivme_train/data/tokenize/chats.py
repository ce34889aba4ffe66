"""Conversations as token files. A token that is not scored is stored as its bitwise complement.

train.bin holds whole windows, each packed with whole conversations, and starts.bin has a 1 at
the first token of each. In val.bin they follow each other, with BOUNDARY after each, so that each
can be scored alone.
"""

from __future__ import annotations

import array
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ivme_train.data.read.conversations import Conversation
from ivme_train.data.read.corpus import Piece
from ivme_train.data.tokenize.round_trip import RoundTrip
from ivme_train.data.tokenize.template import RefusedConversation, encode_chat, end_marker
from ivme_train.data.tokenize.template_v2 import encode_chat_v2
from ivme_train.data.tokenize.token_files import write_checksums
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError

DTYPE = np.dtype("<i4")
FILLER, BOUNDARY = ~0, -(2**31)
OPEN_WINDOWS = 16  # a conversation goes into the first of these that has room

Stored = list[int]  # a conversation's ids, or their complements


def encode_piece(
    tokenizer: Tokenizer, piece: Piece, max_tokens: int | None = None, version: int = 3
) -> tuple[list[int], list[bool]]:
    """A conversation's ids, and for each whether it is scored."""
    messages = Conversation.from_json(piece.text)
    try:
        if version < 3:
            return encode_chat_v2(tokenizer, messages)
        return encode_chat(tokenizer, messages, max_tokens=max_tokens)
    except RefusedConversation as error:
        raise InputError(f"{piece.place}: {error}. Fix or remove that record.") from error


def write_chats(
    pieces: Iterable[tuple[Piece, bool]],
    tokenizer: Tokenizer,
    folder: Path,
    seq_len: int,
    trains: bool = True,
    version: int = 3,
    share: float = 0.0,
) -> dict[str, Any]:
    """`share` is how much was held out of these very pieces, if validation has no files."""
    size, counts, round_trip = seq_len + 1, Counter[str](), RoundTrip(tokenizer)
    fields: set[str] = set()
    hashes = {
        False: array.array("q"),
        True: array.array("q"),
    }  # to find duplicates across the split

    def encoded() -> Iterator[tuple[Stored, bool]]:
        for piece, for_val in pieces:
            ids, scored = encode_piece(tokenizer, piece, size, version)
            messages = Conversation.from_json(piece.text)
            fields.update(messages.variables, *messages)
            round_trip.see(["".join(message["content"] for message in messages)], [ids])
            if not any(scored[1:size]):
                counts["lost" if any(scored[1:]) else "unscored"] += 1
                yield [], for_val
                continue
            counts["cut"] += any(scored[size:])
            last = max(i for i, is_scored in enumerate(scored[:size]) if is_scored)
            scored[0] = False
            kept = zip(ids[: min(size, last + 2)], scored, strict=False)
            yield [number if is_scored else ~number for number, is_scored in kept], for_val

    with (
        (folder / "train.bin").open("wb") as train,
        (folder / "starts.bin").open("wb") as starts,
        (folder / "val.bin").open("wb") as val,
    ):

        def flush(window: list[Stored]) -> None:
            ids, is_start = np.full(size, FILLER, DTYPE), np.zeros(size, np.uint8)
            at = 0
            for stored in window:
                ids[at : at + len(stored)], is_start[at] = stored, 1
                at += len(stored)
            train.write(ids.data)
            starts.write(is_start.data)
            counts["train_tokens"] += size

        windows: list[list[Stored]] = []
        for stored, for_val in _usable(encoded(), share if version > 2 else 0):
            hashes[for_val].append(hash(tuple(stored)))
            replies = [number for number in stored if number >= 0]
            if for_val:
                val.write(np.array([*stored, BOUNDARY], DTYPE).data)
                counts["val_stored"] += len(stored) + 1
                counts["val_tokens"] += len(replies)
                counts["val_bytes"] += len(tokenizer.backend.decode(replies).encode())
                counts["val_documents"] += 1
                continue
            counts["scored"] += len(replies)
            if window := next((w for w in windows if sum(map(len, w)) + len(stored) <= size), None):
                window.append(stored)
            else:
                windows.append([stored])
            if len(windows) > OPEN_WINDOWS:
                flush(windows.pop(0))
        for window in windows:
            flush(window)
    write_checksums(folder / "starts.bin", np.dtype(np.uint8))
    digest = hashlib.sha256()
    for path in (folder / "train.bin", folder / "val.bin"):
        write_checksums(path, DTYPE)
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    if not counts["val_bytes"] or (trains and not counts["train_tokens"]):
        raise InputError(_nothing_to_score(counts, seq_len))
    kept = ("train_tokens", "val_tokens", "val_stored", "val_bytes", "val_documents")
    facts: dict[str, Any] = {key: counts[key] for key in kept} | {
        "dtype": DTYPE.str,
        "val_duplicates": 0,
        "cut_conversations": counts["cut"] + counts["lost"],
        "fingerprint": digest.hexdigest(),
        "notes": [
            f"Conversations: the assistant's {counts['scored']:,} training tokens are scored."
        ],
        "warnings": [*_warnings(counts, seq_len, fields, tokenizer), *round_trip.lost()],
    }
    if version > 2:
        facts["conversation_starts"] = counts["train_tokens"]
        facts["val_duplicates"] = int(np.isin(hashes[True], hashes[False]).sum())
    return facts


def _usable(
    conversations: Iterable[tuple[Stored, bool]], share: float
) -> Iterator[tuple[Stored, bool]]:
    """Drops the empty ones. If a held-out one is dropped, another takes its place."""
    waiting: Stored = []  # the latest for training, in case none comes after the dropped one
    owed = held_out = total = 0
    for stored, for_val in conversations:
        total += len(stored)
        if not stored:
            owed += for_val
            continue
        if not for_val and owed and held_out + len(stored) / 2 < share * total:
            for_val, owed = True, owed - 1
        if for_val:
            held_out += len(stored)
            yield stored, True
        else:
            if waiting:
                yield waiting, False
            waiting = stored
    if waiting:
        yield waiting, share > 0 and not held_out


def _nothing_to_score(counts: Counter[str], seq_len: int) -> str:
    if counts["lost"]:
        return (
            f"There is nothing to score: in {counts['lost']:,} conversations, no reply begins "
            f"within seq_len={seq_len} tokens. Raise seq_len, or give shorter conversations."
        )
    return (
        "There is nothing to score: the model's chat template writes no text for these replies. "
        "Give the replies some content, or use a model with another template."
    )


def _warnings(
    counts: Counter[str], seq_len: int, fields: set[str], tokenizer: Tokenizer
) -> Iterator[str]:
    if counts["cut"] or counts["lost"]:
        yield (
            f"Conversations longer than seq_len={seq_len}: {counts['cut']:,} were cut, and "
            f"{counts['lost']:,} were left out because no reply begins within it."
        )
    if counts["unscored"]:
        yield f"Left out {counts['unscored']:,} conversations: the chat template omits the reply."
    words = re.findall(r"\w+", tokenizer.settings.chat_template or "")
    if unused := sorted(fields - {*words, "role", "content", "weight"}):
        yield (
            f"The chat template does not use these fields, so the model never sees them: "
            f"{', '.join(unused[:8])}."
        )
    if not end_marker(tokenizer):
        yield "The chat template ends a reply with no special token, so replies will not stop."

"""Conversations as token files, with a loss mask that marks the assistant's replies.

train.bin holds whole windows, each packed with whole conversations. One that is longer than a
window takes several, which overlap. In val.bin the conversations follow each other whole and
without padding, because each is scored alone.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ivme_train.data.dataset import PADDING_ID, Facts, MaskedTokens, Source, Split
from ivme_train.data.read.conversations import Conversation
from ivme_train.data.read.corpus import Piece
from ivme_train.data.split.survey import END_OF_DOCUMENT
from ivme_train.data.tokenize.replies import RefusedConversation
from ivme_train.data.tokenize.round_trip import RoundTrip
from ivme_train.data.tokenize.template import UnusedFields, encode_chat, end_marker
from ivme_train.data.tokenize.token_files import token_dtype, write_checksums
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError

OPEN_WINDOWS = 16  # A conversation goes into the first of these that has room.


def encode_piece(tokenizer: Tokenizer, piece: Piece) -> tuple[list[int], list[bool]]:
    """Return a conversation's ids, and for each whether it is scored."""
    try:
        return encode_chat(tokenizer, Conversation.from_json(piece.text))
    except RefusedConversation as error:
        raise InputError(f"{piece.place}: {error}. Fix or remove that record.") from error


class ChatFiles:
    """The three files of one split, open for writing: the ids, the loss mask and the starts."""

    def __init__(self, folder: Path, split: Split, dtype: str) -> None:
        self._dtypes = {
            folder / f"{split}.bin": dtype,
            folder / f"{split}_mask.bin": "u1",
            folder / f"{split}_starts.bin": "u1",
        }
        self._stack = contextlib.ExitStack()
        self._files = [self._stack.enter_context(path.open("wb")) for path in self._dtypes]
        self.tokens = 0
        self.digest = hashlib.sha256()

    def write(self, conversations: Sequence[MaskedTokens], length: int) -> None:
        """Append the conversations, and pad them to `length` tokens."""
        ids, loss_mask, starts = (np.zeros(length, dtype) for dtype in self._dtypes.values())
        ids[:] = PADDING_ID
        start = 0
        for conversation in conversations:
            stop = start + len(conversation.ids)
            ids[start:stop], loss_mask[start:stop] = conversation
            starts[start] = 1
            start = stop
        for file, values in zip(self._files, (ids, loss_mask, starts), strict=True):
            file.write(values.data)
            self.digest.update(values.data)
        self.tokens += length

    def close(self) -> None:
        """Close the files, and write their checksums."""
        self._stack.close()
        for path, dtype in self._dtypes.items():
            write_checksums(path, dtype)


@dataclass
class _Encoder:
    """Turns conversations into tokens, and notes what the user should know of them."""

    tokenizer: Tokenizer
    seq_len: int
    documents: int = 0
    bytes: int = 0
    long: int = 0  # conversations with replies beyond the first window
    unscored: int = 0  # those whose replies the template leaves out

    def __post_init__(self) -> None:
        self._round_trip = RoundTrip(self.tokenizer)
        self._unused = UnusedFields(self.tokenizer)

    def encode(self, piece: Piece) -> MaskedTokens:
        ids, scored = encode_piece(self.tokenizer, piece)
        messages = Conversation.from_json(piece.text)
        self._unused.see(messages)
        self._round_trip.see(["".join(message["content"] for message in messages)], [ids])
        loss_mask = np.array(scored, bool)
        loss_mask[:1] = False  # Nothing comes before the first token to predict it from.
        self.documents += 1
        self.bytes += len(piece.text.encode())
        self.long += bool(loss_mask[self.seq_len + 1 :].any())
        self.unscored += not loss_mask.any()
        return MaskedTokens(np.array(ids, np.int64), loss_mask)

    def warnings(self) -> Iterator[str]:
        if self.unscored:
            yield f"Left out {self.unscored:,} conversations: the chat template omits the reply."
        unused = self._unused.names()
        if unused:
            names = ", ".join(unused[:8])
            yield f"The chat template leaves out {names}. The model never sees that."
        if not end_marker(self.tokenizer):
            yield "The chat template ends a reply with no special token, so replies will not stop."
        yield from self._round_trip.lost()


def write_chats(
    pieces: Iterable[tuple[Piece, bool]],
    tokenizer: Tokenizer,
    folder: Path,
    seq_len: int,
    first_window_only: bool = False,
) -> Source:
    """Write the token files of conversations that each say whether they are for validation."""
    dtype, size = token_dtype(tokenizer.size), seq_len + 1
    encoder = _Encoder(tokenizer, seq_len)
    val_digest = hashlib.sha256()
    train_scored = val_tokens = val_bytes = val_documents = 0
    with (
        contextlib.closing(ChatFiles(folder, "train", dtype)) as train,
        contextlib.closing(ChatFiles(folder, "val", dtype)) as val,
    ):
        windows: list[list[MaskedTokens]] = []
        for piece, for_val in pieces:
            ids, loss_mask = _through_last_reply(encoder.encode(piece), size, first_window_only)
            if for_val and len(ids):
                val.write([MaskedTokens(ids, loss_mask)], len(ids))
                val_digest.update(piece.text.encode() + END_OF_DOCUMENT)
                val_documents += 1
                val_tokens += int(loss_mask.sum())
                val_bytes += len(tokenizer.backend.decode(ids[loss_mask].tolist()).encode())
            elif len(ids):
                train_scored += int(loss_mask.sum())
                for part in in_windows(MaskedTokens(ids, loss_mask), size, tokenizer.begin_ids):
                    _pack(part, windows, size)
                    if len(windows) > OPEN_WINDOWS:
                        train.write(windows.pop(0), size)
        for window in windows:
            train.write(window, size)
    if encoder.documents and encoder.unscored == encoder.documents:
        raise InputError(
            "There is nothing to score: the model's chat template writes no text for these "
            "replies. Give the replies some content, or use a model with another template."
        )
    facts = Facts(
        documents=encoder.documents,
        bytes=encoder.bytes,
        train_tokens=train.tokens,
        val_tokens=val_tokens,
        val_bytes=val_bytes,
        val_documents=val_documents,
        fingerprint=hashlib.sha256(train.digest.digest() + val.digest.digest()).hexdigest(),
        val_digest=val_digest.hexdigest(),
        val_stored=val.tokens,
        conversation_starts=train.tokens,
        cut_conversations=encoder.long,
    )
    notes = [f"Conversations: the assistant's {train_scored:,} training tokens are scored."]
    if encoder.long:
        fate = "are cut there" if first_window_only else "are read in several windows"
        notes.append(f"{encoder.long:,} are longer than seq_len={seq_len}, and {fate}.")
    return Source(folder, dtype, facts, notes, list(encoder.warnings()))


def _through_last_reply(tokens: MaskedTokens, size: int, first_window_only: bool) -> MaskedTokens:
    """Return a conversation up to the token after its last scored one. Empty if it has none."""
    ids, loss_mask = tokens
    if first_window_only:
        ids, loss_mask = ids[:size], loss_mask[:size]
    targets = np.flatnonzero(loss_mask)
    stop = targets[-1] + 2 if len(targets) else 0
    return MaskedTokens(ids[:stop], loss_mask[:stop])


def in_windows(tokens: MaskedTokens, size: int, begin_ids: list[int]) -> Iterator[MaskedTokens]:
    """Cut a conversation into parts of at most `size` tokens that score each reply token once.

    Every part but the first repeats at least half a window as context, after the begin tokens.
    """
    ids, loss_mask = tokens
    if len(ids) <= size:
        yield tokens
        return
    has_begin = ids[: len(begin_ids)].tolist() == begin_ids and len(begin_ids) < size // 2
    targets = np.flatnonzero(loss_mask)
    while len(targets):
        limit = size if targets[0] < size else targets[0] + size - size // 2
        own, targets = np.split(targets, [np.searchsorted(targets, limit)])
        start = max(0, own[-1] + 1 - size)
        part = MaskedTokens(ids[start : own[-1] + 1].copy(), np.zeros(own[-1] + 1 - start, bool))
        part.loss_mask[own - start] = True
        if has_begin:
            part.ids[: len(begin_ids)] = begin_ids
        yield part


def _pack(conversation: MaskedTokens, windows: list[list[MaskedTokens]], size: int) -> None:
    """Add a conversation to the first window that has room for it, or else to a new one."""
    for window in windows:
        if sum(len(other.ids) for other in window) + len(conversation.ids) <= size:
            window.append(conversation)
            return
    windows.append([conversation])

"""Conversations as token files, with a loss mask that marks the assistant's replies.

train.bin holds whole windows, each packed with whole conversations. In val.bin the conversations
follow each other without padding, because each is scored alone.
"""

from __future__ import annotations

import array
import contextlib
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ivme_train.data.dataset import PADDING_ID, Facts, MaskedTokens, Source, Split
from ivme_train.data.read.conversations import Conversation
from ivme_train.data.read.corpus import Piece
from ivme_train.data.split.record import Passage
from ivme_train.data.split.survey import END_OF_DOCUMENT
from ivme_train.data.tokenize.round_trip import RoundTrip
from ivme_train.data.tokenize.template import RefusedConversation, encode_chat, end_marker
from ivme_train.data.tokenize.token_files import token_dtype, write_checksums
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError

OPEN_WINDOWS = 16  # A conversation goes into the first of these that has room.


def encode_piece(
    tokenizer: Tokenizer, piece: Piece, max_tokens: int | None = None
) -> tuple[list[int], list[bool]]:
    """Return a conversation's ids, and for each whether it is scored."""
    try:
        return encode_chat(tokenizer, Conversation.from_json(piece.text), max_tokens=max_tokens)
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
class _Example:
    """One conversation, cut to fit in a window."""

    tokens: MaskedTokens  # empty if it has nothing to score
    content: bytes  # its text
    start: int  # where that text begins in the source, in bytes
    for_val: bool


@dataclass
class _Encoder:
    """Turns conversations into examples, and counts what does not fit."""

    tokenizer: Tokenizer
    seq_len: int
    documents: int = 0
    bytes: int = 0
    cut: int = 0  # conversations with replies beyond the window
    lost: int = 0  # those whose first reply begins beyond it
    unscored: int = 0  # those whose replies the template leaves out
    fields: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._round_trip = RoundTrip(self.tokenizer)

    def encode(self, piece: Piece, for_val: bool) -> _Example:
        size = self.seq_len + 1
        ids, scored = encode_piece(self.tokenizer, piece, size)
        messages = Conversation.from_json(piece.text)
        self.fields.update(messages.variables, *messages)
        self._round_trip.see(["".join(message["content"] for message in messages)], [ids])

        loss_mask = np.array(scored, bool)
        loss_mask[:1] = False  # Nothing comes before the first token to predict it from.
        targets = np.flatnonzero(loss_mask[:size])
        length = min(size, targets[-1] + 2) if len(targets) else 0
        if len(targets):
            self.cut += bool(loss_mask[size:].any())
        elif loss_mask.any():
            self.lost += 1
        else:
            self.unscored += 1
        tokens = MaskedTokens(np.array(ids[:length], np.int64), loss_mask[:length])
        example = _Example(tokens, piece.text.encode(), self.bytes, for_val)
        self.documents += 1
        self.bytes += len(example.content)
        return example

    def nothing_to_score(self) -> InputError:
        if self.lost:
            return InputError(
                f"There is nothing to score: in {self.lost:,} conversations, no reply begins "
                f"within seq_len={self.seq_len} tokens. Raise seq_len, or give shorter "
                "conversations."
            )
        return InputError(
            "There is nothing to score: the model's chat template writes no text for these "
            "replies. Give the replies some content, or use a model with another template."
        )

    def warnings(self) -> Iterator[str]:
        if self.cut or self.lost:
            yield (
                f"Conversations longer than seq_len={self.seq_len}: {self.cut:,} were cut, and "
                f"{self.lost:,} were left out because no reply begins within it."
            )
        if self.unscored:
            yield f"Left out {self.unscored:,} conversations: the chat template omits the reply."
        words = re.findall(r"\w+", self.tokenizer.settings.chat_template or "")
        if unused := sorted(self.fields - {*words, "role", "content", "weight"}):
            yield (
                f"The chat template does not use these fields, so the model never sees them: "
                f"{', '.join(unused[:8])}."
            )
        if not end_marker(self.tokenizer):
            yield "The chat template ends a reply with no special token, so replies will not stop."
        yield from self._round_trip.lost()


def write_chats(
    pieces: Iterable[tuple[Piece, bool]],
    tokenizer: Tokenizer,
    folder: Path,
    seq_len: int,
    trains: bool = True,
    share: float = 0.0,
) -> Source:
    """Write the token files of conversations that each say whether they are for validation.

    `trains` says that some must be for training. With a `share`, a held-out conversation that has
    nothing to score is replaced by another, and the source's passages say which were held out.
    """
    dtype = token_dtype(tokenizer.size)
    encoder = _Encoder(tokenizer, seq_len)
    train_hashes, val_hashes = array.array("q"), array.array("q")  # to find duplicates
    val_digest = hashlib.sha256()
    passages = []
    train_scored = val_tokens = val_bytes = 0
    with (
        contextlib.closing(ChatFiles(folder, "train", dtype)) as train,
        contextlib.closing(ChatFiles(folder, "val", dtype)) as val,
    ):
        windows: list[list[MaskedTokens]] = []
        examples = (encoder.encode(piece, for_val) for piece, for_val in pieces)
        for example in _with_replacements(examples, share):
            ids, loss_mask = example.tokens
            if example.for_val and share:
                passages.append(Passage.of(example.start, example.content))
            if not len(ids):
                continue
            tokens_hash = hash(ids.tobytes() + loss_mask.tobytes())
            if example.for_val:
                val.write([example.tokens], len(ids))
                val_hashes.append(tokens_hash)
                val_digest.update(example.content + END_OF_DOCUMENT)
                val_tokens += int(loss_mask.sum())
                val_bytes += len(tokenizer.backend.decode(ids[loss_mask].tolist()).encode())
            else:
                train_hashes.append(tokens_hash)
                train_scored += int(loss_mask.sum())
                _pack(example.tokens, windows, seq_len + 1)
                if len(windows) > OPEN_WINDOWS:
                    train.write(windows.pop(0), seq_len + 1)
        for window in windows:
            train.write(window, seq_len + 1)
    if not val_bytes or (trains and not train.tokens):
        raise encoder.nothing_to_score()
    facts = Facts(
        documents=encoder.documents,
        bytes=encoder.bytes,
        train_tokens=train.tokens,
        val_tokens=val_tokens,
        val_bytes=val_bytes,
        val_documents=len(val_hashes),
        val_duplicates=int(np.isin(val_hashes, train_hashes).sum()),
        fingerprint=hashlib.sha256(train.digest.digest() + val.digest.digest()).hexdigest(),
        val_digest=val_digest.hexdigest(),
        val_stored=val.tokens,
        conversation_starts=train.tokens,
        cut_conversations=encoder.cut + encoder.lost,
    )
    notes = [f"Conversations: the assistant's {train_scored:,} training tokens are scored."]
    warnings = list(encoder.warnings())
    return Source(folder, dtype, facts, notes, warnings, passages=tuple(sorted(passages)))


def _pack(conversation: MaskedTokens, windows: list[list[MaskedTokens]], size: int) -> None:
    """Add a conversation to the first window that has room for it, or else to a new one."""
    for window in windows:
        if sum(len(other.ids) for other in window) + len(conversation.ids) <= size:
            window.append(conversation)
            return
    windows.append([conversation])


def _with_replacements(examples: Iterable[_Example], share: float) -> Iterator[_Example]:
    """Hold out another conversation in place of each held-out one that has nothing to score."""
    latest = None  # for training. It is kept back in case no other can take such a place.
    owed = held_out = total = 0
    for example in examples:
        length = len(example.tokens.ids)
        total += length
        if not length:
            owed += example.for_val
        elif not example.for_val and owed and held_out + length / 2 < share * total:
            example.for_val = True
            owed -= 1
        if example.for_val:
            held_out += length
            yield example
        elif length:
            if latest:
                yield latest
            latest = example
    if latest:
        latest.for_val = share > 0 and not held_out
        yield latest

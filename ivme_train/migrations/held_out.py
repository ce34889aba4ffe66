"""The held-out text of a run that is older than held_out.json.

Such a run stored only `data.version`, which named the rule that split its text:

    1, 2  evenly spaced pieces, or the last of the ready-made tokens
    3     spans in the order of the golden ratio, or evenly spaced spans of ready-made tokens

The rule is applied again here, and its result is accepted only if it reproduces a hash that the
run stored. So a run is refused rather than trained on its own validation text.
"""

from __future__ import annotations

import dataclasses
import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ivme_train.cache import cache_path
from ivme_train.config.data import DataConfig
from ivme_train.data.dataset import joined_hash
from ivme_train.data.read.corpus import Corpus, Piece
from ivme_train.data.ready_tokens import ReadyTokens
from ivme_train.data.split.record import HeldOutRecord, Passage, SourceRecord
from ivme_train.data.split.stretches import TOKEN_BYTES, token_stretch
from ivme_train.data.split.validation import SourceText, divide, spans_of
from ivme_train.data.texts import Texts
from ivme_train.data.tokenize.chats import encode_piece
from ivme_train.data.tokenize.encode import write_tokens
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import checksum, read_json, write_json
from ivme_train.migrations.complemented_chats import BOUNDARY
from ivme_train.migrations.golden_ratio_split import (
    choose_passages,
    choose_token_spans,
    needs_cutting,
)
from ivme_train.migrations.old_reading import OldReader

PIECE_CHARS = 2**14
SHORTEST_PIECE_CHARS = 64
OPEN_WINDOWS = 16


def recover_held_out(
    config: DataConfig,
    tokenizer: Tokenizer,
    state: dict[str, Any],
    summary: dict[str, Any],
    listener: Listener,
) -> HeldOutRecord:
    """Return the record that an old run would have written.

    `state` is the state.json of one of its checkpoints, and `summary` its summary.json, if any,
    both as they are stored.
    """
    version = state["config"]["data"].get("version", 1)
    seq_len = state["config"]["seq_len"]
    texts, reader = Texts(config, listener), OldReader(version)
    stored = state.get("source_fingerprints") or {"": state["fingerprint"]}
    if "" in stored and config.sources:  # Its data.path has become a source since.
        stored = {next(iter(config.weights(decaying=False))): stored[""]}
    sources: dict[str, SourceText | ReadyTokens] = {}
    for name, part in sorted(texts.parts.items()):
        if name in stored and name not in texts.prepared:
            if part.format == "tokens":
                sources[name] = ReadyTokens(texts.shard_files(name, reader), part, tokenizer)
            else:
                sources[name] = SourceText(part, listener, texts.named_paths, reader)

    contents = [source.sha256 for source in sources.values()]
    cached = cache_path("recovered", "passages", version, stored, contents, tokenizer.sha256)
    if known := read_json(cached):
        return HeldOutRecord.from_json(known)

    records = {}
    with listener.task("Finding the text that this run held out"):
        for name, source in sources.items():
            if isinstance(source, ReadyTokens):
                records[name] = _record_of_tokens(source, version)
            else:
                records[name] = _record_of_text(source, version, tokenizer, seq_len)

    is_same_text = _val_digest(records, texts) == summary.get("data", {}).get("val_digest")
    for name, source in sources.items():
        # Today's code may render a chat template otherwise. Conversations are then known by text.
        is_chat = isinstance(source, SourceText) and source.is_chat
        if records[name].fingerprint != stored[name] and not (is_chat and is_same_text):
            raise InputError(
                f"The data has changed since this run began: its fingerprint was "
                f"{stored[name][:12]} and is now {records[name].fingerprint[:12]}.\n"
                "Restore the text, point data.path at the original, or choose another out=."
            )
        records[name] = dataclasses.replace(
            records[name], fingerprint=stored[name], scored_whole=True
        )
    record = HeldOutRecord(
        tokenizer.sha256, tuple(records.values()), reading_rules=version, cuts_conversations=True
    )
    write_json(cached, record.to_json())
    return record


def _val_digest(records: dict[str, SourceRecord], texts: Texts) -> str:
    """Return the val_digest of all the sources together."""
    digests = {name: record.val_digest for name, record in records.items()}
    for name, (folder, own_name) in texts.prepared.items():
        digests[name] = folder.entry(own_name)["facts"]["val_digest"]
    return joined_hash([digests[name] for name in sorted(digests)])


def _record_of_tokens(ready: ReadyTokens, version: int) -> SourceRecord:
    total, config = len(ready.train), ready.config
    count = max(1, int(min(total * config.val_fraction, config.val_max_bytes / TOKEN_BYTES)))
    count = 0 if ready.has_val_files else count
    spans = choose_token_spans(total, count)
    if count and version < 3:
        spans = [(total - count, total)]
    return ready.split([token_stretch(ready.train, *span).passage() for span in spans]).record


class _Split(NamedTuple):
    """A text as an earlier release divided it."""

    pieces: Iterator[tuple[Piece, bool]]  # as it gave them to the tokenizer
    passages: list[Passage]
    val_digest: str
    share: float = 0.0  # up to which a conversation with nothing to score was replaced


def _record_of_text(
    text: SourceText, version: int, tokenizer: Tokenizer, seq_len: int
) -> SourceRecord:
    """Return a text's record, with the hashes that the earlier release would have computed."""
    main, *separate = (reading.corpus for reading in text.readings)
    if separate:
        pieces = ((piece, own is not main) for own in (main, *separate) for piece in _read(own))
        split = _Split(pieces, [], checksum([0, _measure(_read(separate[0]))[0]]))
    else:
        split = _split_evenly(main) if version < 3 else _split_by_golden_ratio(text)
    passages = split.passages
    if text.is_chat:
        fingerprint, replacements = _chat_fingerprint(split.pieces, tokenizer, seq_len, split.share)
        passages = sorted(passages + replacements)
    else:
        with tempfile.TemporaryDirectory(dir=cache_path("recovered").parent) as folder:
            fingerprint = write_tokens(split.pieces, tokenizer, Path(folder)).facts.fingerprint
    return SourceRecord(text.sha256, tuple(passages), fingerprint, split.val_digest)


def _split_evenly(corpus: Corpus) -> _Split:
    """Split a text as versions 1 and 2 did."""
    share, piece_chars = corpus.config.val_fraction, PIECE_CHARS
    digest, total, size = _measure(_read(corpus))
    if size * share < PIECE_CHARS:  # Whole pieces would be too coarse for so small a share.
        piece_chars = max(SHORTEST_PIECE_CHARS, int(size * share))
        digest, total, size = _measure(_read(corpus, piece_chars))
    count = max(1, int(min(share, corpus.config.val_max_bytes / size) * total))

    def pieces() -> Iterator[tuple[Piece, bool]]:
        for index, piece in enumerate(_read(corpus, piece_chars)):
            yield piece, (index + 1) * count // total > index * count // total

    passages = [Passage.of(at, content) for at, content, for_val in _located(pieces()) if for_val]
    return _Split(pieces(), passages, checksum([count, digest]))


def _split_by_golden_ratio(text: SourceText) -> _Split:
    """Split a text as version 3 did."""
    corpus, survey = text.readings[0].corpus, text.readings[0].survey
    target = min(survey.bytes * corpus.config.val_fraction, corpus.config.val_max_bytes)
    chosen = choose_passages(_read(corpus), survey, target, corpus.config.val_max_bytes)
    choice = checksum([list(chosen), target if needs_cutting(survey, target) else None])
    val_digest = checksum([choice, _measure(_read(corpus))[0]])
    passages = list(chosen.values())
    return _Split(
        divide(_read(corpus), spans_of(passages)), passages, val_digest, target / survey.bytes
    )


def _read(corpus: Corpus, piece_chars: int = PIECE_CHARS) -> Iterator[Piece]:
    return corpus.pieces(piece_chars, lambda _: None)


def _located(pieces: Iterable[tuple[Piece, bool]]) -> Iterator[tuple[int, bytes, bool]]:
    """Yield where each piece begins, its bytes, and whether it is for validation."""
    position = 0
    for piece, for_val in pieces:
        content = piece.text.encode()
        yield position, content, for_val
        position += len(content)


def _measure(pieces: Iterable[Piece]) -> tuple[str, int, int]:
    """Return the old hash of a text, the number of its pieces, and its bytes."""
    digest, count, size = hashlib.sha256(), 0, 0
    for piece in pieces:
        content = piece.text.encode()
        ending = b"\xfd" if piece.place else b"\xff" if piece.ends_document else b"\xfe"
        digest.update(content + ending)
        count += 1
        size += len(content)
    return digest.hexdigest(), count, size


def _chat_fingerprint(
    pieces: Iterable[tuple[Piece, bool]], tokenizer: Tokenizer, seq_len: int, share: float
) -> tuple[str, list[Passage]]:
    """Return the hash of the old token files of conversations, and the replacements.

    With a `share`, a held-out conversation with no reply in the window was replaced by another.
    """
    files = _OldChatFiles(seq_len + 1)
    replacements = []
    latest = None  # for training. It was kept back in case no other could be a replacement.
    owed = val_tokens = all_tokens = 0
    for position, content, for_val in _located(pieces):
        stored = _complemented(Piece(content.decode(), True), tokenizer, seq_len + 1)
        all_tokens += len(stored)
        if not stored:
            owed += for_val
            continue
        if not for_val and owed and val_tokens + len(stored) / 2 < share * all_tokens:
            replacements.append(Passage.of(position, content))
            for_val, owed = True, owed - 1
        if for_val:
            files.validate_on(stored)
            val_tokens += len(stored)
        else:
            if latest:
                files.train_on(latest[0])
            latest = stored, Passage.of(position, content)
    if latest and share and not val_tokens:
        files.validate_on(latest[0])
        replacements.append(latest[1])
    elif latest:
        files.train_on(latest[0])
    return files.fingerprint(), replacements


def _complemented(piece: Piece, tokenizer: Tokenizer, size: int) -> list[int]:
    """Return a conversation's first `size` tokens, with the complement of each unscored one."""
    ids, scored = encode_piece(tokenizer, piece)
    targets = [index for index in range(1, min(size, len(ids))) if scored[index]]
    if not targets:
        return []
    kept = range(min(size, len(ids), targets[-1] + 2))
    return [ids[index] if index and scored[index] else ~ids[index] for index in kept]


class _OldChatFiles:
    """Hashes what train.bin and val.bin held."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._train = hashlib.sha256()
        self._val = hashlib.sha256()
        self._windows: list[list[int]] = []

    def validate_on(self, stored: list[int]) -> None:
        self._val.update(np.array([*stored, BOUNDARY], "<i4").data)

    def train_on(self, stored: list[int]) -> None:
        for window in self._windows:
            if len(window) + len(stored) <= self._size:
                window += stored
                return
        self._windows.append(stored)
        if len(self._windows) > OPEN_WINDOWS:
            self._flush()

    def fingerprint(self) -> str:
        while self._windows:
            self._flush()
        return hashlib.sha256(self._train.digest() + self._val.digest()).hexdigest()

    def _flush(self) -> None:
        window = self._windows.pop(0)
        self._train.update(np.array(window + [~0] * (self._size - len(window)), "<i4").data)

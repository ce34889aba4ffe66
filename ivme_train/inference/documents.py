"""Bits per byte for each document of a corpus, as a stream."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ivme_train.data.read.corpus import Corpus, Piece
from ivme_train.data.read.listing import Listing
from ivme_train.data.read.shards import SUFFIXES, ShardTokens, open_shard
from ivme_train.data.tokenize.chats import encode_piece
from ivme_train.data.tokenize.tokenizer import ANCHOR, Tokenizer
from ivme_train.errors import InputError
from ivme_train.inference.models import require_finite
from ivme_train.runs.trained import LanguageModel
from ivme_train.training.scoring import Row, score_rows, windows
from ivme_train.training.validation import bits_per_byte

FIELDS = ("id", "bytes", "tokens", "bpb")  # of each document's record
READ_TOKENS = 2**16  # from a shard at a time


@dataclass(eq=False)
class Document:
    """A document that is being scored. Its count of bytes grows as its parts are read."""

    id: str | int
    bytes: int = 0


Documents = Iterator[tuple[Document, Iterator[Row]]]  # each with its tokens, in parts


def score_documents(
    opened: LanguageModel, corpus: Corpus, stride: int | None = None
) -> Iterator[dict[str, Any]]:
    """Yield each document's id, bytes, tokens and bits per byte, in the order of the input.

    A document is scored alone, after the token that begins one in training.
    """
    tokenizer = opened.tokenizer.with_settings(is_checked=True)
    if corpus.config.format == "tokens":
        documents = _documents_of_shards(corpus.listing, corpus.config.token_bits, tokenizer)
    else:
        documents = _documents_of_text(corpus, tokenizer, opened.name)

    def rows() -> Iterator[tuple[Document, Row]]:
        for document, parts in documents:
            yield document, Row.of([], False)  # So that an empty document gets its line too.
            for row in windows(parts, opened.window, stride or opened.window):
                yield document, row

    scored = score_rows(opened.model, rows())
    for document, own in itertools.groupby(scored, key=lambda pair: pair[0]):
        nats, tokens = 0.0, 0
        for _, score in own:
            nats += require_finite(float(score.losses.sum()))
            tokens += len(score.losses)
        bpb = bits_per_byte(nats, document.bytes) if tokens and document.bytes else None
        yield dict(zip(FIELDS, (document.id, document.bytes, tokens, bpb), strict=True))


def holds_scores(path: Path) -> bool:
    """Return whether every line of a file is a record of `score_documents`, with nothing added."""
    with path.open("rb") as file:
        # The limit keeps a large file without line ends out of memory.
        lines = iter(lambda: file.readline(2**20), b"")
        try:
            records = map(json.loads, lines)
            return all(isinstance(record, dict) and tuple(record) == FIELDS for record in records)
        except (ValueError, RecursionError):
            return False


def _beginning(tokenizer: Tokenizer) -> Row:
    """Return the context that a document follows in training."""
    return Row.of(tokenizer.begin_ids or [tokenizer.end_id], False)


def _documents_of_text(corpus: Corpus, tokenizer: Tokenizer, model_name: str) -> Documents:
    """Tokenize the corpus piece by piece. Of a conversation, only the replies are scored."""
    backend = tokenizer.backend

    def conversation(document: Document, piece: Piece) -> Row:
        if not tokenizer.settings.chat_template:
            raise InputError(
                f"{piece.place} is a conversation, and {model_name} has no chat template. "
                "Score it with a chat model."
            )
        row = Row.of(*encode_piece(tokenizer, piece))
        replies = row.ids[1:][row.loss_mask[1:]]
        document.bytes = len(backend.decode(replies.tolist()).encode())
        return row

    def parts(document: Document, pieces: Iterable[Piece]) -> Iterator[Row]:
        for number, piece in enumerate(pieces):
            if piece.place:
                yield conversation(document, piece)
                continue
            if number == 0:
                yield _beginning(tokenizer)
            document.bytes += len(piece.text.encode())
            anchor = tokenizer.anchor_ids if number else []
            text = ANCHOR + piece.text if anchor else piece.text
            ids = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
            yield Row.of(ids[len(anchor) :], True)

    for name, pieces in corpus.documents():
        document = Document(name)
        yield document, parts(document, pieces)


def _documents_of_shards(listing: Listing, bits: int | None, tokenizer: Tokenizer) -> Documents:
    """Cut token shards at the end token. A document is named by the place of its first token."""

    def parts(document: Document, own: Iterable[tuple[int, NDArray[np.int64]]]) -> Iterator[Row]:
        yield _beginning(tokenizer)
        begin = tokenizer.begin_ids
        for number, (_, ids) in enumerate(own):
            if number == 0 and ids[: len(begin)].tolist() == begin:
                ids = ids[len(begin) :]
            document.bytes += len(tokenizer.backend.decode(ids.tolist()).encode())
            yield Row.of(ids, True)

    for file in listing.files:
        if file.named_by_user or file.name.lower().endswith(SUFFIXES):
            tokens = ShardTokens([open_shard(file.fetch(), bits, tokenizer.size)], tokenizer.size)
            stretches = _stretches(tokens, tokenizer.end_id)
            for first, own in itertools.groupby(stretches, key=lambda pair: pair[0]):
                document = Document(f"{file.name}, token {first}")
                yield document, parts(document, own)


def _stretches(tokens: ShardTokens, end_id: int) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Yield the tokens between end tokens in parts, each with the place of its document."""
    first = 0
    for at in range(0, len(tokens), READ_TOKENS):
        block = tokens[at : at + READ_TOKENS].astype(np.int64)
        ends = np.flatnonzero(block == end_id).tolist()
        for before, stop in itertools.pairwise([-1, *ends, len(block)]):
            if before >= 0:
                first = at + before + 1
            if stop > before + 1:
                yield first, block[before + 1 : stop]

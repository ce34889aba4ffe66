"""Bits per byte for each document of a corpus, as a stream."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ivme_train.data.read.corpus import Corpus, Piece
from ivme_train.data.read.listing import Listing
from ivme_train.data.read.shards import SUFFIXES, ShardTokens, open_shard
from ivme_train.data.tokenize.chats import encode_piece
from ivme_train.data.tokenize.tokenizer import ANCHOR, Tokenizer
from ivme_train.errors import InputError
from ivme_train.inference.likelihood import Row, as_context, likelihoods, windows
from ivme_train.runs.trained import LanguageModel

READ_TOKENS = 2**16


@dataclass(eq=False)
class Document:
    """Its counts grow as its tokens are read."""

    id: str | int
    bytes: int = 0
    tokens: int = 0


def score_documents(
    opened: LanguageModel, corpus: Corpus, stride: int | None = None
) -> Iterator[dict[str, Any]]:
    """In input order. A document is scored alone, after the token that begins one in training."""
    tokenizer = opened.tokenizer.with_settings(is_checked=True)
    documents = (
        _ready_made(corpus.listing, corpus.config.token_bits, tokenizer)
        if corpus.config.format == "tokens"
        else _tokenized(corpus, tokenizer, opened.name)
    )

    def rows() -> Iterator[tuple[Document, Row]]:
        for document, parts in documents:
            yield document, as_context([])  # So that an empty document gets its line too.
            for row in windows([], parts, opened.window, stride or opened.window):
                document.tokens += int((row >= 0).sum())
                yield document, row

    for document, own in itertools.groupby(likelihoods(opened.model, rows()), lambda r: r[0]):
        bits = math.fsum(likelihood.losses.sum() for _, likelihood in own) / math.log(2)
        bpb = bits / document.bytes if document.tokens and document.bytes else None
        yield {"id": document.id, "bytes": document.bytes, "tokens": document.tokens, "bpb": bpb}


def _start(tokenizer: Tokenizer) -> Row:
    return as_context(tokenizer.begin_ids or [tokenizer.end_id])


def _tokenized(
    corpus: Corpus, tokenizer: Tokenizer, model_name: str
) -> Iterator[tuple[Document, Iterator[ArrayLike]]]:
    backend, start = tokenizer.backend, _start(tokenizer)

    def conversation(document: Document, piece: Piece) -> Row:
        if not tokenizer.settings.chat_template:
            raise InputError(
                f"{piece.place} is a conversation, and {model_name} has no chat template. "
                "Score it with a chat model."
            )
        ids, scored = encode_piece(tokenizer, piece)
        row = np.where([False, *scored[1:]], ids, as_context(ids))
        document.bytes = len(backend.decode(row[row >= 0].tolist()).encode())
        return row

    def parts(document: Document, pieces: Iterable[Piece]) -> Iterator[ArrayLike]:
        for number, piece in enumerate(pieces):
            if piece.place:
                yield conversation(document, piece)
                continue
            document.bytes += len(piece.text.encode())
            anchor = tokenizer.anchor_ids if number else []
            text = ANCHOR + piece.text if anchor else piece.text
            ids = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
            yield ids[len(anchor) :] if number else np.concatenate([start, ids])

    for name, pieces in corpus.documents():
        document = Document(name)
        yield document, parts(document, pieces)


def _ready_made(
    listing: Listing, bits: int | None, tokenizer: Tokenizer
) -> Iterator[tuple[Document, Iterator[ArrayLike]]]:
    """The end token separates documents. Each is named by the position of its first token."""

    def runs(tokens: ShardTokens) -> Iterator[tuple[int, Row]]:
        first = 0
        for at in range(0, len(tokens), READ_TOKENS):
            block = tokens[at : at + READ_TOKENS].astype(np.int64)
            ends = np.flatnonzero(block == tokenizer.end_id).tolist()
            for start, stop in itertools.pairwise([-1, *ends, len(block)]):
                first = at + start + 1 if start >= 0 else first
                if stop > start + 1:
                    yield first, block[start + 1 : stop]

    def parts(document: Document, own: Iterable[tuple[int, Row]]) -> Iterator[ArrayLike]:
        yield _start(tokenizer)
        for number, (_, ids) in enumerate(own):
            begin = tokenizer.begin_ids
            text_ids = (
                ids[len(begin) :] if not number and ids[: len(begin)].tolist() == begin else ids
            )
            document.bytes += len(tokenizer.backend.decode(text_ids.tolist()).encode())
            yield text_ids

    for file in listing.files:
        if file.named_by_user or file.name.lower().endswith(SUFFIXES):
            tokens = ShardTokens([open_shard(file.fetch(), bits, tokenizer.size)], tokenizer.size)
            for first, own in itertools.groupby(runs(tokens), lambda run: run[0]):
                document = Document(f"{file.name}, token {first}")
                yield document, parts(document, own)

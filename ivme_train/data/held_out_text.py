"""Keeps text that was trained on out of the validation score.

Each source is tokenized with all of its held-out text, which its folder also keeps as text. That
text is then compared with the training text of every source and of the run's ancestors. Where
they overlap, the rest is tokenized again on its own.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ivme_train.cache import cached
from ivme_train.data.dataset import READ_TOKENS, Source
from ivme_train.data.read.corpus import Piece
from ivme_train.data.split.overlap import HeldOutText, TrainingText, find_overlap
from ivme_train.data.split.record import Span
from ivme_train.data.split.validation import without
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener

VAL_TEXT = "val_text.jsonl"


def keeping_val_text(
    pieces: Iterable[tuple[Piece, bool]], folder: Path
) -> Iterator[tuple[Piece, bool]]:
    """Yield the pieces, and write those that are for validation into the folder."""
    with (folder / VAL_TEXT).open("w", encoding="ascii", newline="\n") as file:
        for piece, for_val in pieces:
            if for_val:
                print(json.dumps([piece.text, piece.ends_document]), file=file)
            yield piece, for_val


def has_val_text(source: Source) -> bool:
    """Return whether the text that a source scores can be read, and not only its tokens."""
    return not source.is_chat or ((source.scored or source).folder / VAL_TEXT).exists()


def val_text(source: Source, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Yield the text that a source scores."""
    source = source.scored or source
    if not has_val_text(source):
        raise InputError("Prepared conversations suit only their own tokenizer. Add --data FILE.")
    if source.shards or not (source.folder / VAL_TEXT).exists():
        yield from _decoded(source, tokenizer)
        return
    with (source.folder / VAL_TEXT).open(encoding="ascii") as file:
        for number, line in enumerate(file, 1):
            place = f"Held-out conversation {number}" if source.is_chat else ""
            text, ends_document = json.loads(line)
            yield Piece(text, ends_document, place)


def _decoded(source: Source, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Yield the validation text of a source that came as tokens, a passage at a time."""
    tokens, begin = source.tokens("val"), tokenizer.begin_ids
    passage_ends = itertools.accumulate(own.stop - own.start for own in source.passages)
    edges = {*range(0, len(tokens), READ_TOKENS), len(tokens), *passage_ends}
    for start, stop in itertools.pairwise(sorted(edge for edge in edges if edge <= len(tokens))):
        block = tokens[start:stop]
        for document in np.split(block, np.flatnonzero(block == tokenizer.end_id) + 1):
            ids, is_whole = document.tolist(), tokenizer.end_id in document
            ids = ids[len(begin) :] if ids[: len(begin)] == begin else ids
            text = tokenizer.backend.decode(ids[: len(ids) - is_whole], skip_special_tokens=False)
            if text:
                yield Piece(text, is_whole)


def overlap_of(
    held_out: Mapping[str, HeldOutText],
    training: Iterable[TrainingText],
    listener: Listener,
    without_repeats: Collection[str] = (),
) -> dict[str, list[Span]]:
    """Return the spans of each held-out text that the training texts have too, as cached."""
    texts = {text.identity: text for text in training}
    if not held_out or not texts:
        return {name: [] for name in held_out}

    def search() -> dict[str, list[Span]]:
        total = sum(text.size for text in texts.values())
        with listener.task("Comparing the held-out text with the training text", total) as advance:
            return find_overlap(held_out, list(texts.values()), without_repeats, advance)

    identities = {name: text.identity for name, text in held_out.items()}
    found = cached("overlap", [identities, sorted(texts), sorted(without_repeats)], search)
    return {name: [(start, stop) for start, stop in spans] for name, spans in found.items()}


def as_held_out_text(source: Source, tokenizer: Tokenizer) -> HeldOutText:
    """Return the text that a source scores, in the form in which it is compared."""
    read = functools.partial(val_text, source, tokenizer)
    return HeldOutText(source.facts.val_digest, source.facts.val_bytes, read)


def leave_out(
    source: Source,
    overlap: Sequence[Span],
    tokenizer: Tokenizer,
    tokenize: Callable[[object, Iterable[Piece]], Source],
) -> Source:
    """Return a source that scores its held-out text without the overlap, or has that beside it.

    `tokenize` makes a source of nothing but validation text, under a name for the cache.
    """
    facts = dataclasses.replace(source.facts, held_out_bytes=source.facts.val_bytes)
    whole = dataclasses.replace(source, overlap=tuple(overlap))
    if not overlap:
        return dataclasses.replace(whole, facts=facts)
    pieces = without(val_text(source, tokenizer), overlap)
    clean = tokenize([facts.val_digest, overlap], pieces)
    facts = dataclasses.replace(
        facts,
        overlap_bytes=max(1, facts.val_bytes - clean.facts.val_bytes),
        val_duplicates=max(0, facts.val_documents - clean.facts.val_documents),
    )
    if source.scored_whole:
        return dataclasses.replace(whole, facts=facts, clean=clean, unfiltered=whole)
    scored = ("val_tokens", "val_bytes", "val_documents", "val_digest", "val_stored")
    facts = dataclasses.replace(facts, **{key: getattr(clean.facts, key) for key in scored})
    return dataclasses.replace(whole, facts=facts, scored=clean, unfiltered=whole)

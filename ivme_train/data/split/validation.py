"""A first reading of the text, and the fixed split into training and validation."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from ivme_train.config.data import DataConfig
from ivme_train.data.cache import cache_path
from ivme_train.data.read import listing as sources
from ivme_train.data.read.conversations import Conversation
from ivme_train.data.read.corpus import JSON_AS_TEXT, PIECE_CHARS, UNANSWERED, Corpus, Piece
from ivme_train.data.split.selection import Candidates, longest_uncut, spans_of
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import checksum, read_json, sealed, unsealed, write_json

MIN_PIECE_CHARS = 64


@dataclass(frozen=True)
class Survey:
    digest: str  # of the cleaned text, so the same in any format and under any name
    documents: int
    pieces: int
    piece_chars: int
    bytes: int
    findings: dict[str, int]
    examples: dict[str, str]
    capped: bool
    unread_bytes: int
    conversations: int
    longest: int = 0  # the bytes of one document; 0 in a survey that an older release cached
    # From data.version 3: the numbers of the held-out spans, and the bytes that they aim at if
    # the pieces had to be cut into shorter spans.
    held_out: list[int] = field(default_factory=list)
    cut_for: float | None = None


class Reading:
    """A corpus with its survey, which is remembered for as long as no file changes."""

    def __init__(
        self, corpus: Corpus, key: str, listener: Listener, held_out_share: float | None = None
    ) -> None:
        self.corpus, self._listener = corpus, listener
        self._versions, self._share = corpus.versions(), held_out_share
        config = corpus.config
        settings = (config.text_field, config.encoding, config.separator, corpus.max_bytes)
        rules: list[object] = [config.format, config.version]
        if config.version > 2:
            rules += [config.val_max_bytes, config.prefers_conversations]
        remembered = cache_path("surveys", self._versions, settings, rules, held_out_share)
        if known := unsealed(read_json(remembered)):
            self.survey = Survey(**known)
        else:
            self.survey = self._survey(PIECE_CHARS)
            # A small corpus is read again, because whole pieces are too coarse for its share.
            if held_out_share and config.version < 3:
                if (fitting := self.survey.bytes * held_out_share) < PIECE_CHARS:
                    self.survey = self._survey(max(MIN_PIECE_CHARS, int(fitting)))
            elif held_out_share and not self.survey.conversations:
                target = self.target(self.survey.bytes)
                if longest_uncut(target) < min(self.survey.longest, PIECE_CHARS):
                    self.survey = self._survey(PIECE_CHARS, target)
            write_json(remembered, sealed(dataclasses.asdict(self.survey)))
        if not self.survey.documents:
            skipped = "".join(f" {line}" for line in self.notes())
            if any(UNANSWERED in finding for finding in self.survey.findings):
                raise InputError(f"{key} has nothing to score.{skipped} Add the assistant's turns.")
            raise InputError(f"{key} holds no text.{skipped} Point it at files with text in them.")
        if 0 < self.survey.conversations < self.survey.documents:
            raise InputError(
                f"{key} has both conversations and plain text. Give each its own source, as in "
                "'data.sources={chats:{path:chats.jsonl},text:{path:books}}'."
            )

    def target(self, text_bytes: int) -> float:
        """How many bytes to hold out."""
        return min(text_bytes * (self._share or 0), self.corpus.config.val_max_bytes)

    def pieces(self, on_bytes: Callable[[int], None], limit: int | None = None) -> Iterator[Piece]:
        yield from self.corpus.pieces(limit or self.survey.piece_chars, on_bytes)
        for (name, before), (_, now) in zip(self._versions, self.corpus.versions(), strict=True):
            if now != before:
                raise InputError(
                    f"{name} changed while it was read. Try again once it is complete."
                )

    def notes(self) -> list[str]:
        listed = {f"Skipped {kind}": names for kind, names in self.corpus.listing.skipped.items()}
        counts = {kind: len(names) for kind, names in listed.items()} | self.survey.findings
        examples = {kind: names[0] for kind, names in listed.items()} | self.survey.examples
        counts.pop(JSON_AS_TEXT, None)
        return [f"{kind}: {n:,} (first: {examples[kind]})." for kind, n in counts.items()]

    def warnings(self) -> list[str]:
        survey, warnings = self.survey, []
        if example := survey.examples.get(JSON_AS_TEXT):
            warnings.append(f"{JSON_AS_TEXT} (first: {example}).")
        if survey.unread_bytes > survey.bytes and not survey.capped:
            warnings.append(
                f"Most of the bytes were skipped: {survey.unread_bytes:,} are not text, and "
                f"{survey.bytes:,} are. Convert any documents among them to text. UTF-16 files "
                "need data.encoding=utf-16."
            )
        return warnings

    def _survey(self, limit: int, cut_for: float | None = None) -> Survey:
        digest, documents, pieces, size, conversations = hashlib.sha256(), 0, 0, 0, 0
        corpus, longest, document_start = self.corpus, 0, 0
        candidates = Candidates(2 * corpus.config.val_max_bytes)
        with self._listener.task("Reading the text") as advance:
            for (text, ends_document, place), spans in _cut(self.pieces(advance, limit), cut_for):
                encoded = text.encode()
                digest.update(
                    encoded + (b"\xfd" if place else b"\xff" if ends_document else b"\xfe")
                )
                documents, pieces, size = documents + ends_document, pieces + 1, size + len(encoded)
                conversations += bool(place)
                if ends_document:
                    longest, document_start = max(longest, size - document_start), size
                if self._share and corpus.config.version > 2:
                    for span in spans:
                        candidates.add(len(span.text.encode()))
        counts = documents, pieces, limit, size
        found = dict(corpus.findings), corpus.examples, corpus.capped, corpus.unread_bytes
        held_out = candidates.choose(self.target(size))
        return Survey(
            digest.hexdigest(), *counts, *found, conversations, longest, held_out, cut_for
        )


def _cut(pieces: Iterator[Piece], target: float | None) -> Iterator[tuple[Piece, list[Piece]]]:
    starts_document = True
    for piece in pieces:
        yield piece, spans_of(piece, starts_document, target) if target else [piece]
        starts_document = piece.ends_document


def evenly_chosen(index: int, chosen: int, total: int) -> bool:
    """True for exactly `chosen` of the indices below `total`, evenly spaced."""
    return (index + 1) * chosen // total > index * chosen // total


class SplitText:
    """Validation is data.val_path, the dataset's own split, or else spans of the text."""

    def __init__(self, config: DataConfig, listener: Listener, taken: Collection[str] = ()) -> None:
        """`taken` are the files that other sources have named."""
        listing, val_listing = listings(config, listener, taken)
        self.readings = []
        if val_listing:
            self.readings.append(Reading(Corpus(val_listing, config), "data.val_path", listener))
        share = None if val_listing else config.val_fraction
        main = Reading(Corpus(listing, config, config.max_bytes), "data.path", listener, share)
        self.readings.insert(0, main)
        self.is_chat = bool(main.survey.conversations)
        if bool(self.readings[-1].survey.conversations) != self.is_chat:
            raise InputError(
                "data.path and data.val_path must both be conversations, or both text."
            )

        survey, self.version = main.survey, config.version
        self.share = main.target(survey.bytes) / survey.bytes
        if not share:
            self._held_out = 0
        elif self.version > 2:
            self._held_out = len(survey.held_out)
        else:
            share = min(share, config.val_max_bytes / survey.bytes)
            self._held_out = max(1, int(share * survey.pieces)) if survey.pieces > 1 else 0
        if share and not self._held_out:
            what = "one conversation" if self.is_chat else f"{survey.bytes} bytes of text"
            raise InputError(
                f"data.path holds only {what}, too little to train on and hold some out for "
                "validation. Give it more, or a data.val_path."
            )
        self.bytes = sum(reading.survey.bytes for reading in self.readings)
        split = checksum([survey.held_out, survey.cut_for]) if survey.held_out else self._held_out
        self.identity = [split, *(reading.survey.digest for reading in self.readings)]
        self.val_digest = checksum([split, self.readings[-1].survey.digest])

    def pieces(self, on_bytes: Callable[[int], None]) -> Iterator[tuple[Piece, bool]]:
        """All the text, and whether each piece of it is for validation."""
        main, *separate = self.readings
        if self.version > 2:
            yield from _divided(main.pieces(on_bytes), main.survey)
        else:
            for index, piece in enumerate(main.pieces(on_bytes)):
                yield piece, evenly_chosen(index, self._held_out, main.survey.pieces)
        for reading in separate:
            yield from ((piece, True) for piece in reading.pieces(on_bytes))

    def training_sample(self, max_bytes: int, on_bytes: Callable[[int], None]) -> Iterator[str]:
        """About `max_bytes` of the training text, drawn evenly from all of it."""
        survey = self.readings[0].survey
        total = survey.pieces if self.version > 2 else survey.pieces - self._held_out
        chosen = min(total, max(1, total * max_bytes // survey.bytes))
        training = (piece for piece, for_val in self.pieces(on_bytes) if not for_val)
        for index, (text, _, place) in enumerate(training):
            # Holding out whole pieces leaves fewer than `total`, so version 3 starts at once.
            if evenly_chosen(index - 1 if self.version > 2 else index, chosen, total):
                yield _words_of(Conversation.from_json(text)) if place else text


def _words_of(conversation: Conversation) -> str:
    """With its tools and calls as JSON, which is how templates write them."""
    parts = [
        *(v for message in conversation for v in message.values()),
        *conversation.variables.values(),
    ]
    return "\n".join(p if isinstance(p, str) else json.dumps(p, ensure_ascii=False) for p in parts)


def _divided(pieces: Iterator[Piece], survey: Survey) -> Iterator[tuple[Piece, bool]]:
    """Neighbouring spans on the same side are joined again, so their cuts change no token."""
    held_out, numbers = set(survey.held_out), itertools.count()
    for piece, spans in _cut(pieces, survey.cut_for):
        if len(spans) == 1:
            yield piece, next(numbers) in held_out
            continue
        for for_val, group in itertools.groupby(spans, lambda _: next(numbers) in held_out):
            run = list(group)
            text = "".join(span.text for span in run)
            yield Piece(text, run[-1].ends_document, piece.place), for_val


def listings(
    config: DataConfig, listener: Listener, taken: Collection[str]
) -> tuple[sources.Listing, sources.Listing | None]:
    """The training files, without the validation files that lie among them, and those."""
    if config.path:
        training = sources.list_files(config.path, "data.path", config, listener)
    else:
        training = sources.standard_library()
    training.leave_out(set(taken) - set(config.path or ()), "files of other sources")
    if not config.val_path:
        return training, sources.Listing(training.validation) if training.validation else None
    validation = sources.list_files(config.val_path, "data.val_path", config, listener)
    training.leave_out({file.name for file in validation.files}, "validation files in data.path")
    return training, validation

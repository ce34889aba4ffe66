"""A first reading of the text, and the fixed split into training and validation."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from ivme_train.config.data import DataConfig
from ivme_train.data.cache import cache_path
from ivme_train.data.read import listing as sources
from ivme_train.data.read.corpus import JSON_AS_TEXT, PIECE_CHARS, UNANSWERED, Corpus, Piece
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


class Reading:
    """A corpus with its survey, which is remembered for as long as no file changes."""

    def __init__(
        self, corpus: Corpus, key: str, listener: Listener, held_out_share: float | None = None
    ) -> None:
        self.corpus, self._listener = corpus, listener
        self._versions = corpus.versions()
        config = corpus.config
        settings = (config.text_field, config.encoding, config.separator, corpus.max_bytes)
        rules = config.format, config.version
        remembered = cache_path("surveys", self._versions, settings, rules, held_out_share)
        if known := unsealed(read_json(remembered)):
            self.survey = Survey(**known)
        else:
            self.survey = self._survey(PIECE_CHARS)
            # A small corpus needs smaller pieces, or one piece would exceed the held-out share.
            if held_out_share and (fitting := self.survey.bytes * held_out_share) < PIECE_CHARS:
                self.survey = self._survey(max(MIN_PIECE_CHARS, int(fitting)))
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

    def _survey(self, limit: int) -> Survey:
        digest, documents, pieces, size, conversations = hashlib.sha256(), 0, 0, 0, 0
        with self._listener.task("Reading the text") as advance:
            for text, ends_document, place in self.pieces(advance, limit):
                encoded = text.encode()
                digest.update(
                    encoded + (b"\xfd" if place else b"\xff" if ends_document else b"\xfe")
                )
                documents, pieces, size = documents + ends_document, pieces + 1, size + len(encoded)
                conversations += bool(place)
        corpus = self.corpus
        found = dict(corpus.findings), corpus.examples, corpus.capped, corpus.unread_bytes
        return Survey(digest.hexdigest(), documents, pieces, limit, size, *found, conversations)


def evenly_chosen(index: int, chosen: int, total: int) -> bool:
    """True for exactly `chosen` of the indices below `total`, evenly spaced."""
    return (index + 1) * chosen // total > index * chosen // total


class SplitText:
    """Validation is data.val_path, the dataset's own split, or else evenly spaced pieces."""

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

        self.held_out = 0
        if share:
            if main.survey.pieces < 2:
                raise InputError(
                    f"data.path holds only {main.survey.bytes} bytes of text, too little to fill "
                    "a window and hold some out for validation. Give it more, or a data.val_path."
                )
            share = min(share, config.val_max_bytes / main.survey.bytes)
            self.held_out = max(1, int(share * main.survey.pieces))
        self.bytes = sum(reading.survey.bytes for reading in self.readings)
        self.identity = [self.held_out, *(reading.survey.digest for reading in self.readings)]
        self.val_digest = checksum([self.held_out, self.readings[-1].survey.digest])

    def pieces(self, on_bytes: Callable[[int], None]) -> Iterator[tuple[Piece, bool]]:
        """Every piece, and whether it is for validation."""
        main, *separate = self.readings
        for index, piece in enumerate(main.pieces(on_bytes)):
            yield piece, evenly_chosen(index, self.held_out, main.survey.pieces)
        for reading in separate:
            yield from ((piece, True) for piece in reading.pieces(on_bytes))

    def training_sample(self, max_bytes: int, on_bytes: Callable[[int], None]) -> Iterator[str]:
        """About `max_bytes` of the training text, drawn evenly from all of it."""
        survey = self.readings[0].survey
        total = survey.pieces - self.held_out
        chosen = min(total, max(1, total * max_bytes // survey.bytes))
        training = (piece for piece, for_val in self.pieces(on_bytes) if not for_val)
        for index, (text, _, place) in enumerate(training):
            if evenly_chosen(index, chosen, total):
                yield (
                    "\n".join(f"{m['role']}\n{m['content']}" for m in json.loads(text))
                    if place
                    else text
                )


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

"""A first reading of the text, and the fixed split into training and validation."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ivme_train.config.sections import DataConfig
from ivme_train.data import sources
from ivme_train.data.corpus import PIECE_CHARS, Corpus, Piece
from ivme_train.data.location import cache_path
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
    skipped: dict[str, int]
    examples: dict[str, str]
    capped: bool


class Reading:
    """A corpus with its survey, which is remembered for as long as no file changes."""

    def __init__(
        self, corpus: Corpus, key: str, listener: Listener, held_out_share: float | None = None
    ) -> None:
        self.corpus, self._listener = corpus, listener
        self._versions = corpus.versions()
        config = corpus.config
        settings = (config.text_field, config.encoding, config.separator, corpus.max_bytes)
        remembered = cache_path("surveys", self._versions, settings, held_out_share)
        if known := unsealed(read_json(remembered)):
            self.survey = Survey(**known)
        else:
            self.survey = self._survey(PIECE_CHARS)
            # A small corpus needs smaller pieces, or one piece would exceed the held-out share.
            if held_out_share and (fitting := self.survey.bytes * held_out_share) < PIECE_CHARS:
                self.survey = self._survey(max(MIN_PIECE_CHARS, int(fitting)))
            write_json(remembered, sealed(dataclasses.asdict(self.survey)))
        if not self.survey.documents:
            skipped = "".join(f" {line}" for line in self.skip_notes())
            raise InputError(f"{key} holds no text.{skipped} Point it at files with text in them.")

    def pieces(self, on_bytes: Callable[[int], None], limit: int | None = None) -> Iterator[Piece]:
        yield from self.corpus.pieces(limit or self.survey.piece_chars, on_bytes)
        for (name, before), (_, now) in zip(self._versions, self.corpus.versions(), strict=True):
            if now != before:
                raise InputError(
                    f"{name} changed while it was read. Try again once it is complete."
                )

    def skip_notes(self) -> list[str]:
        listed = self.corpus.listing.skipped
        counts = {kind: len(names) for kind, names in listed.items()} | self.survey.skipped
        examples = {kind: names[0] for kind, names in listed.items()} | self.survey.examples
        return [f"Skipped {kind}: {n:,} (first: {examples[kind]})." for kind, n in counts.items()]

    def _survey(self, limit: int) -> Survey:
        digest, documents, pieces, size = hashlib.sha256(), 0, 0, 0
        with self._listener.task("Reading the text") as advance:
            for text, ends_document in self.pieces(advance, limit):
                encoded = text.encode()
                digest.update(encoded + (b"\xff" if ends_document else b"\xfe"))
                documents, pieces, size = documents + ends_document, pieces + 1, size + len(encoded)
        corpus = self.corpus
        skips = dict(corpus.skipped), corpus.examples
        return Survey(digest.hexdigest(), documents, pieces, limit, size, *skips, corpus.capped)


def evenly_chosen(index: int, chosen: int, total: int) -> bool:
    """True for exactly `chosen` of the indices below `total`, evenly spaced."""
    return (index + 1) * chosen // total > index * chosen // total


class SplitText:
    """Validation is data.val_path, or else evenly spaced pieces taken out of the training text."""

    def __init__(self, config: DataConfig, listener: Listener) -> None:
        listing = (
            sources.list_files(config.path, "data.path")
            if config.path
            else sources.standard_library()
        )
        self.readings = []
        if config.val_path:
            val_listing = sources.list_files(config.val_path, "data.val_path")
            _leave_out(listing, val_listing)
            self.readings.append(Reading(Corpus(val_listing, config), "data.val_path", listener))
        share = None if config.val_path else config.val_fraction
        main = Reading(Corpus(listing, config, config.max_bytes), "data.path", listener, share)
        self.readings.insert(0, main)

        self.held_out = 0
        if share:
            if main.survey.pieces < 2:
                raise InputError(
                    f"data.path holds only {main.survey.bytes} bytes of text, too little to fill "
                    "a window and hold some out for validation. Give it more text."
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
        training = (piece.text for piece, for_val in self.pieces(on_bytes) if not for_val)
        return (text for i, text in enumerate(training) if evenly_chosen(i, chosen, total))


def _leave_out(training: sources.Listing, validation: sources.Listing) -> None:
    """Keeps validation files that lie inside the training folder out of training."""
    names = {file.name for file in validation.files}
    kept = [file for file in training.files if file.name not in names]
    if 0 < len(kept) < len(training.files):
        left_out = [file.name for file in training.files if file.name in names]
        training.files, training.skipped["validation files in data.path"] = kept, left_out

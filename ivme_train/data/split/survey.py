"""The first reading of a corpus, which counts and hashes its text."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ivme_train.cache import cache_path
from ivme_train.config.data import DataConfig
from ivme_train.data.read.corpus import PIECE_CHARS, UNANSWERED, WARNINGS, Piece
from ivme_train.data.read.listing import Listing
from ivme_train.data.read.reader import Reader
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import read_json, write_json

END_OF_DOCUMENT = b"\xff"  # which UTF-8 never uses


@dataclass(frozen=True)
class Survey:
    """What one reading of a corpus found."""

    digest: str  # of the cleaned text, so the same in any format and under any name
    documents: int
    conversations: int  # how many of the documents are conversations
    pieces: int
    bytes: int
    longest: int  # the bytes of the longest document
    findings: dict[str, int]  # what was skipped or repaired, and how often
    examples: dict[str, str]  # the first place of each finding
    capped: bool  # whether the reading stopped at data.max_bytes
    unread_bytes: int  # of the files that are not text


class Reading:
    """A corpus with its survey, which is cached for as long as no file changes."""

    def __init__(
        self,
        listing: Listing,
        config: DataConfig,
        key: str,
        listener: Listener,
        max_bytes: int | None = None,
        reader: Reader | None = None,
    ) -> None:
        """`key` is the setting or flag that named the files, which error messages quote."""
        reader = reader or Reader()
        self.corpus = reader.corpus(listing, config, max_bytes)
        self._versions = self.corpus.versions()
        settings = (config.format, config.text_field, config.encoding, config.separator, max_bytes)
        rules = (repr(reader), config.prefers_conversations)
        cached = cache_path("surveys", self._versions, settings, rules)
        if known := read_json(cached):
            self.survey = Survey(**known)
        else:
            self.survey = self._take_survey(listener)
            write_json(cached, dataclasses.asdict(self.survey))
        self._refuse_unusable(key)

    def pieces(self, on_bytes: Callable[[int], None]) -> Iterator[Piece]:
        """Yield the cleaned text, and then check that no file has changed since the survey."""
        yield from self.corpus.pieces(PIECE_CHARS, on_bytes)
        for (name, before), (_, now) in zip(self._versions, self.corpus.versions(), strict=True):
            if now != before:
                raise InputError(
                    f"{name} changed while it was read. Try again once it is complete."
                )

    def notes(self) -> list[str]:
        """Return a line for each kind of thing that was skipped or repaired."""
        found = [
            f"{finding}: {count:,} (first: {self.survey.examples[finding]})."
            for finding, count in self.survey.findings.items()
            if finding not in WARNINGS
        ]
        return self.corpus.listing.notes() + found

    def warnings(self) -> list[str]:
        """Return a line for each sign that the files were not read as the user meant."""
        survey = self.survey
        found = [warning for warning in WARNINGS if warning in survey.examples]
        warnings = [f"{warning} (first: {survey.examples[warning]})." for warning in found]
        if survey.unread_bytes > survey.bytes and not survey.capped:
            warnings.append(
                f"Most of the bytes were skipped: {survey.unread_bytes:,} are not text, and "
                f"{survey.bytes:,} are. Convert any documents among them to text. UTF-16 files "
                "need data.encoding=utf-16."
            )
        return warnings

    def _take_survey(self, listener: Listener) -> Survey:
        digest = hashlib.sha256()
        documents = conversations = pieces = size = longest = document_start = 0
        with listener.task("Reading the text") as advance:
            for piece in self.pieces(advance):
                content = piece.text.encode()
                digest.update(content)
                pieces += 1
                size += len(content)
                if piece.ends_document:
                    digest.update(END_OF_DOCUMENT)
                    documents += 1
                    conversations += bool(piece.place)
                    longest = max(longest, size - document_start)
                    document_start = size
        digest.update(b"%d" % conversations)  # A text that spells out a conversation is not one.
        return Survey(
            digest=digest.hexdigest(),
            documents=documents,
            conversations=conversations,
            pieces=pieces,
            bytes=size,
            longest=longest,
            findings=dict(self.corpus.findings),
            examples=self.corpus.examples,
            capped=self.corpus.capped,
            unread_bytes=self.corpus.unread_bytes,
        )

    def _refuse_unusable(self, key: str) -> None:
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

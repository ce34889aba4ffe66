"""A corpus as a stream of cleaned pieces of bounded size."""

from __future__ import annotations

import functools
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from ivme_train.config.data import DataConfig
from ivme_train.data.read import layout
from ivme_train.data.read.containers import Packed
from ivme_train.data.read.conversations import Conversation, is_scored
from ivme_train.data.read.formats import Document, TextFile
from ivme_train.data.read.listing import Listing
from ivme_train.errors import InputError

PIECE_CHARS = 2**14
DEEPEST_ARCHIVE = 2
UNANSWERED = "conversations without a reply to score"
JSON_AS_TEXT = "Files that look like JSON lines were read as plain text. Add data.format=jsonl"
# Cutting between a word and the white space after it does not change a byte-level BPE's tokens.
_WORD_ENDS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S(?=[ \t\n])", re.DOTALL))
_LEADING_BLANK_LINES = re.compile(r"\ufeff*(?:[ \t]*\n)*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SETTLED_MARGIN = 64  # later text can still change how the last characters compose


class Piece(NamedTuple):
    text: str
    ends_document: bool
    place: str = ""  # only of a conversation, whose text is its `to_json`


def clean(text: str) -> str:
    """Unix line ends and composed accents, so that the same words give the same tokens."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def cut(document: Iterable[str], limit: int) -> Iterator[Piece]:
    """The cleaned document without blank ends, in pieces of up to `limit` characters.

    The cuts depend on the text alone, not on the chunks in which it arrives.
    """
    rest, blank, started = "", list[str](), False
    for chunk in document:
        if not chunk or chunk.isspace():  # kept only if more text follows
            blank.append(chunk)
            continue
        rest = clean(rest + "".join(blank) + chunk)
        blank.clear()
        if not started:
            rest, started = _LEADING_BLANK_LINES.sub("", rest, count=1), True
        if len(rest) > limit + _SETTLED_MARGIN:
            start, end = 0, len(rest.rstrip())
            while end - start > limit + _SETTLED_MARGIN:
                stop = _cut_point(rest, start, start + limit)
                yield Piece(rest[start:stop], False)
                start = stop
            rest = rest[start:]
    if rest := rest.rstrip():
        yield Piece(rest, True)


def _cut_point(text: str, start: int, latest: int) -> int:
    for pattern in _WORD_ENDS:
        if found := pattern.match(text, (start + latest) // 2, latest):
            return found.end()
    return latest


class Corpus:
    """Can be read any number of times. Counts what the latest reading skipped or repaired."""

    def __init__(self, listing: Listing, config: DataConfig, max_bytes: int | None = None) -> None:
        self.listing, self.config, self.max_bytes = listing, config, max_bytes
        self.findings: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self.capped, self.unread_bytes = False, 0

    def versions(self) -> list[tuple[str, str]]:
        return [(file.name, file.version()) for file in self.listing.files]

    def documents(self, limit: int = PIECE_CHARS) -> Iterator[tuple[str | int, Iterator[Piece]]]:
        """Each document's own id, or else its place, and its pieces, of which it may have none."""
        self.findings.clear()
        self.unread_bytes = 0
        for document in self._documents():
            yield document.place if document.id is None else document.id, self._cut(document, limit)

    def pieces(self, limit: int, on_bytes: Callable[[int], None]) -> Iterator[Piece]:
        room = self.max_bytes
        for _, pieces in self.documents(limit):
            for piece in pieces:
                on_bytes(size := len(piece.text.encode()))
                if room is not None and (room := room - size) <= 0:
                    self.capped = True
                    yield piece._replace(ends_document=True)
                    return
                yield piece

    def _cut(self, document: Document, limit: int) -> Iterator[Piece]:
        place, content, _ = document
        if isinstance(content, Conversation):
            pieces, empty = self._as_piece(content, place), UNANSWERED
        else:
            pieces, empty = cut(content, limit), "empty documents"
        piece = None
        for piece in pieces:
            try:
                piece.text.encode()
            except UnicodeEncodeError:
                text, count = _SURROGATE.subn("\N{REPLACEMENT CHARACTER}", piece.text)
                self._note("Replaced halves of surrogate pairs", place, count)
                piece = piece._replace(text=text)
            yield piece
        if piece is None:
            self._note(f"Skipped {empty}", place)

    def _as_piece(self, conversation: Conversation, place: str) -> Iterator[Piece]:
        for name in conversation.unread[:20]:
            self._note(f"Conversations whose field '{name}' is not read", place)
        for message in conversation:
            message["content"] = clean(message["content"])
        if any(is_scored(m) and (m["content"].strip() or "tool_calls" in m) for m in conversation):
            yield Piece(conversation.to_json(), True, place)

    def _documents(self) -> Iterator[Document]:
        for source in self.listing.files:
            try:
                size = (path := source.fetch()).stat().st_size
            except OSError as error:
                raise InputError(f"Cannot read {source.name}: {error.strerror}.") from error
            packed = Packed(source.name, functools.partial(io.FileIO, path))
            yield from self._inside(packed, size, source.named_by_user, DEEPEST_ARCHIVE)

    def _inside(self, packed: Packed, size: int, is_named: bool, depth: int) -> Iterator[Document]:
        file = TextFile(packed, self.config, is_named and len(self.listing.files) == 1)
        if file.format == "archive" and depth:
            with file.explained(), packed.members(strict=self.config.version > 2) as members:
                notes = set() if self.config.format == "text" else layout.notes_among(members)
                for name in sorted(members, key=functools.partial(unicodedata.normalize, "NFC")):
                    inner, (opener, size) = f"{packed.name}/{name}", members[name]
                    if name in notes or any(map(layout.is_hidden, PurePosixPath(name).parts)):
                        self._note("Skipped notes and hidden files in archives", inner)
                    else:
                        yield from self._inside(Packed(inner, opener), size, False, depth - 1)
        elif file.format not in (None, "archive"):
            yield from file.documents()
            if file.looks_like_json_lines():
                self._note(JSON_AS_TEXT, file.name)
            if file.dropped_nuls:
                self._note("Dropped NUL characters", file.name, file.dropped_nuls)
        elif is_named:
            raise InputError(
                f"{file.name} is not text in a format that can be read. Convert it to text, JSONL, "
                "CSV or Parquet. For UTF-16 text, add data.encoding=utf-16. For ready-made "
                "tokens, add data.format=tokens and tokenizer.name."
            )
        else:
            self._note("Skipped non-text files", file.name)
            self.unread_bytes += size

    def _note(self, finding: str, place: str, count: int = 1) -> None:
        self.findings[finding] += count
        self.examples.setdefault(finding, place)

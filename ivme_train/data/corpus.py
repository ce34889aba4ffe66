"""A corpus as a stream of cleaned pieces of bounded size."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ivme_train.config.sections import DataConfig
from ivme_train.data.formats import Document, TextFile
from ivme_train.data.sources import Listing
from ivme_train.errors import InputError

PIECE_CHARS = 2**14
# Cutting between a word and the white space after it does not change a byte-level BPE's tokens.
_WORD_ENDS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S(?=[ \t\n])", re.DOTALL))
_LEADING_BLANK_LINES = re.compile(r"\ufeff*(?:[ \t]*\n)*")
_SETTLED_MARGIN = 64  # later text can still change how the last characters compose


class Piece(NamedTuple):
    text: str
    ends_document: bool


def clean(text: str) -> str:
    """Unix line ends and composed accents, so that the same words give the same tokens."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def cut(document: Document, limit: int) -> Iterator[Piece]:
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
    """Can be read any number of times. Counts what the latest reading skipped."""

    def __init__(self, listing: Listing, config: DataConfig, max_bytes: int | None = None) -> None:
        self.listing, self.config, self.max_bytes = listing, config, max_bytes
        self.skipped: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self.capped = False

    def versions(self) -> list[tuple[str, str]]:
        return [(file.name, file.version()) for file in self.listing.files]

    def pieces(self, limit: int, on_bytes: Callable[[int], None]) -> Iterator[Piece]:
        self.skipped.clear()
        room = self.max_bytes
        for name, document in self._documents():
            piece = None
            for piece in cut(document, limit):
                size = _size(piece.text, name)
                on_bytes(size)
                if room is not None and (room := room - size) <= 0:
                    self.capped = True
                    yield Piece(piece.text, True)
                    return
                yield piece
            if piece is None:
                self._skip("empty documents", name)

    def _documents(self) -> Iterable[tuple[str, Document]]:
        for source in self.listing.files:
            try:
                file = TextFile(source.name, source.fetch(), self.config)
                if file.holds_text():
                    yield from ((file.name, document) for document in file.documents())
                elif source.named_by_user:
                    raise InputError(
                        f"{file.name} is not text in a format that can be read. Convert it to "
                        "text, JSONL, CSV or Parquet. For UTF-16 text, add data.encoding=utf-16."
                    )
                else:
                    self._skip("non-text files", file.name)
            except OSError as error:
                raise InputError(f"Cannot read {source.name}: {error.strerror}.") from error

    def _skip(self, kind: str, name: str) -> None:
        self.skipped[kind] += 1
        self.examples.setdefault(kind, name)


def _size(text: str, name: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        around = text[max(0, error.start - 30) : error.end]
        raise InputError(
            f"{name} has half of a surrogate pair, which is no character, at {around!a}. "
            "Fix or remove that record."
        ) from error

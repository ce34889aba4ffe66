"""Stretches of a source's text or tokens, in the form in which passages are chosen and found."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ivme_train.data.read.corpus import Piece
from ivme_train.data.split.hashing import (
    WINDOW,
    WORD,
    Hashes,
    visible,
    visible_offsets,
    window_hashes,
    word_end,
)
from ivme_train.data.split.record import Passage
from ivme_train.data.tokenize.token_files import Tokens

LONGEST_STRETCH = 2**20  # bytes
TOKEN_BYTES = 4
# A passage keeps this many visible bytes, so that every copy of it can be noticed.
FEWEST_VISIBLE_BYTES = WINDOW + WORD - 1


@dataclass(frozen=True)
class Stretch:
    """Consecutive bytes of one document, which begin at `start` in their source."""

    WIDTH: ClassVar[int] = 1  # the bytes of one position

    start: int
    content: bytes
    is_document: bool = False  # and not just a part of one
    is_conversation: bool = False  # which is never cut

    def __len__(self) -> int:
        return len(self.content)

    @property
    def stop(self) -> int:
        """Return the position in the source at which the stretch ends."""
        return self.start + len(self) // self.WIDTH

    def hashes(self) -> Hashes:
        """Return the hash of each of its windows."""
        return window_hashes(visible(self.content))

    def from_window(self, window: int, length: int) -> Stretch:
        """Return the whole words of about `length` bytes that begin with this window."""
        start = word_end(self.content, self.offset_of(window), -1)
        last_needed = min(window + FEWEST_VISIBLE_BYTES, len(self._offsets)) - 1
        stop = word_end(self.content, max(start + length, self.offset_of(last_needed) + 1), 1)
        return self.part(start, stop)

    def offset_of(self, window: int) -> int:
        """Return the byte at which a window begins."""
        return int(self._offsets[window])

    def part(self, start: int, stop: int) -> Stretch:
        """Return the stretch between two of its bytes."""
        return Stretch(self.start + start, self.content[start:stop])

    def passage(self) -> Passage:
        """Return the stretch as a run's record names it."""
        return Passage.of(self.start, self.content)

    @functools.cached_property
    def _offsets(self) -> NDArray[np.intp]:
        return visible_offsets(self.content)


class TokenStretch(Stretch):
    """Consecutive ready-made tokens, of TOKEN_BYTES each. `start` counts tokens."""

    WIDTH = TOKEN_BYTES

    def hashes(self) -> Hashes:
        return window_hashes(self.content, TOKEN_BYTES)

    def from_window(self, window: int, length: int) -> Stretch:
        start = self.offset_of(window)
        return self.part(start, start + max(WINDOW, length - length % TOKEN_BYTES))

    def offset_of(self, window: int) -> int:
        return window * TOKEN_BYTES

    def part(self, start: int, stop: int) -> Stretch:
        return TokenStretch(self.start + start // TOKEN_BYTES, self.content[start:stop])

    def passage(self) -> Passage:
        opening = window_hashes(self.content[:WINDOW])
        return Passage.of(self.start, self.content)._replace(
            stop=self.stop,
            opening=int(opening[0]) if len(opening) else 0,
            indent=0,
        )


def text_stretches(pieces: Iterable[Piece]) -> Iterator[Stretch]:
    """Yield each document as one stretch, or a very long one as several."""
    parts: list[bytes] = []
    start = size = 0
    starts_document = True
    for piece in pieces:
        parts.append(piece.text.encode())
        size += len(parts[-1])
        if piece.ends_document or size >= LONGEST_STRETCH:
            is_document = starts_document and piece.ends_document
            yield Stretch(start, b"".join(parts), is_document, bool(piece.place))
            start += size
            parts, size, starts_document = [], 0, piece.ends_document


def token_stretches(tokens: Tokens) -> Iterator[Stretch]:
    """Yield ready-made tokens as stretches."""
    count = LONGEST_STRETCH // TOKEN_BYTES
    for start in range(0, len(tokens), count):
        yield token_stretch(tokens, start, start + count)


def token_stretch(tokens: Tokens, start: int, stop: int) -> Stretch:
    """Return the tokens from `start` to `stop` as a stretch."""
    return TokenStretch(start, tokens[start:stop].astype("<u4").tobytes())

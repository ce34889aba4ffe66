"""Chooses the held-out text: a given number of bytes, from all over the corpus."""

from __future__ import annotations

import heapq
import re
from collections.abc import Iterable

from ivme_train.data.read.corpus import Piece

SPANS = 12  # about the fewest places that validation text comes from
SPAN_TOKENS = 4096
WHOLE_DOCUMENT_BYTES = 256
FEWEST_CANDIDATES = 1000  # so that some fit, even among huge conversations
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # as a fraction of 2**64


def longest_uncut(target: float) -> float:
    """The bytes of a document that stays whole. A short one does, if it fits in the target."""
    return max(target / SPANS, min(WHOLE_DOCUMENT_BYTES, max(24, 1.25 * target)))


def spans_of(piece: Piece, starts_document: bool, target: float) -> list[Piece]:
    """Cuts a piece into spans so short that `target` bytes take about SPANS of them."""
    size = len(piece.text.encode())
    if piece.place or (size <= longest_uncut(target) and starts_document and piece.ends_document):
        return [piece]
    length = max(1, int(target / SPANS * len(piece.text) / size))
    reach = int(min(24, target / 4))  # how far a span may go on to end with its word
    *first, last = re.findall(rf"(?s).{{1,{length}}}(?:.{{0,{reach}}}?(?<=\S)(?!\S))?", piece.text)
    return [*(Piece(text, False) for text in first), Piece(last, piece.ends_document)]


class Candidates:
    """The first spans in a fixed order that jumps evenly over the corpus, whatever its length.

    Multiples of the golden ratio spread evenly, and never fall in step with a pattern in the rows.
    """

    def __init__(self, max_bytes: int) -> None:
        self._room, self._count, self._dropped_rank = max_bytes, 0, 2**64
        self._heap: list[tuple[int, int, int]] = []  # the last in the order is on top

    def add(self, size: int) -> None:
        rank = (self._count + 1) * _GOLDEN_RATIO % 2**64
        if rank < self._dropped_rank:
            heapq.heappush(self._heap, (-rank, self._count, size))
            self._room -= size
            while self._room + self._heap[0][2] < 0 and len(self._heap) > FEWEST_CANDIDATES:
                negated, _, freed = heapq.heappop(self._heap)
                self._dropped_rank, self._room = -negated, self._room + freed
        self._count += 1

    def choose(self, target: float) -> list[int]:
        """The numbers of spans that add up to about `target` bytes. The shortest, if none fits."""
        if self._count < 2:
            return []
        ordered = [(index, size) for _, index, size in sorted(self._heap, reverse=True)]
        return sorted(_fitting(ordered, target)) or [min(ordered, key=lambda span: span[1])[0]]


def _fitting(spans: Iterable[tuple[int, int]], target: float) -> Iterable[int]:
    """Takes each span that brings the total nearer to the target, as a ratio."""
    total = 0
    for index, size in spans:
        if total * (total + size) < target**2 and total + size <= 1.42 * target:
            total += size
            yield index


def token_span_edges(total: int, count: int) -> list[int]:
    """The starts and ends of evenly spaced spans that hold `count` of `total` ready-made tokens."""
    spans, edges = min(count, max(SPANS, count // SPAN_TOKENS)), []
    for index in range(spans):
        length = (index + 1) * count // spans - index * count // spans
        start = (2 * index + 1) * (total - count) // (2 * spans) + index * count // spans
        edges += [start, start + length]
    return edges

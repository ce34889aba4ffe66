"""The rule by which data.version 3 chose the held-out text: a given number of bytes, from all over.

The text is cut into numbered spans. They are taken in the order of their numbers times the golden
ratio, which spreads them evenly and never falls in step with a pattern in the records.
"""

from __future__ import annotations

import heapq
import re
from collections.abc import Iterable, Iterator

from ivme_train.data.read.corpus import Piece
from ivme_train.data.split.record import Passage
from ivme_train.data.split.survey import Survey

PIECE_CHARS = 2**14
FEWEST_SPANS = 12  # The validation text comes from about this many places, or more.
SPAN_TOKENS = 4096  # the length of a span of ready-made tokens
WHOLE_DOCUMENT_BYTES = 256
FEWEST_CANDIDATES = 1000  # so that some fit, even among huge conversations
GOLDEN_RATIO = 0x9E3779B97F4A7C15  # as a fraction of 2**64


def choose_passages(
    pieces: Iterable[Piece], survey: Survey, target: float, max_bytes: int
) -> dict[int, Passage]:
    """Return passages of about `target` bytes in all, by the numbers of their spans.

    If no span fits in the target, the shortest is chosen. A text of one span gives none.
    """
    spans = _spans(pieces, target) if needs_cutting(survey, target) else (p.text for p in pieces)
    candidates = _first_in_order(spans, 2 * max_bytes)
    if len(candidates) < 2:
        return {}
    chosen, total = [], 0
    for number, passage in candidates:
        larger = total + passage.stop - passage.start
        brings_nearer = total * larger < target**2  # as a ratio
        if brings_nearer and larger <= 1.42 * target:
            chosen.append((number, passage))
            total = larger
    shortest = min(candidates, key=lambda candidate: candidate[1].stop - candidate[1].start)
    return dict(sorted(chosen) or [shortest])


def needs_cutting(survey: Survey, target: float) -> bool:
    """Return whether the pieces of this text are too long to be held out whole."""
    return not survey.conversations and _longest_uncut(target) < min(survey.longest, PIECE_CHARS)


def _longest_uncut(target: float) -> float:
    """Return the bytes of the longest document that stays whole."""
    return max(target / FEWEST_SPANS, min(WHOLE_DOCUMENT_BYTES, max(24, 1.25 * target)))


def _spans(pieces: Iterable[Piece], target: float) -> Iterator[str]:
    """Cut the pieces between words, so that `target` bytes take about FEWEST_SPANS spans."""
    reach = int(min(24, target / 4))  # how far a span may go on to end with its word
    starts_document = True
    for piece in pieces:
        size = len(piece.text.encode())
        if starts_document and piece.ends_document and size <= _longest_uncut(target):
            yield piece.text
        else:
            length = max(1, int(target / FEWEST_SPANS * len(piece.text) / size))
            pattern = rf"(?s).{{1,{length}}}(?:.{{0,{reach}}}?(?<=\S)(?!\S))?"
            yield from re.findall(pattern, piece.text)
        starts_document = piece.ends_document


def _first_in_order(spans: Iterable[str], room: int) -> list[tuple[int, Passage]]:
    """Return the first `room` bytes of spans in the golden ratio's order, with their numbers."""
    heap: list[tuple[int, int, Passage]] = []  # The last in the order is on top.
    position, dropped_rank = 0, 2**64
    for number, span in enumerate(spans):
        content = span.encode()
        rank = (number + 1) * GOLDEN_RATIO % 2**64
        if rank < dropped_rank:
            heapq.heappush(heap, (-rank, number, Passage.of(position, content)))
            room -= len(content)
            while len(heap) > FEWEST_CANDIDATES:
                negated_rank, _, last = heap[0]
                if room + last.stop - last.start >= 0:
                    break
                heapq.heappop(heap)
                dropped_rank = -negated_rank
                room += last.stop - last.start
        position += len(content)
    return [(number, passage) for _, number, passage in sorted(heap, reverse=True)]


def choose_token_spans(total: int, count: int) -> list[tuple[int, int]]:
    """Return the starts and stops of evenly spaced spans that hold `count` of `total` tokens."""
    spans = min(count, max(FEWEST_SPANS, count // SPAN_TOKENS))
    chosen = []
    for index in range(spans):
        length = (index + 1) * count // spans - index * count // spans
        start = (2 * index + 1) * (total - count) // (2 * spans) + index * count // spans
        chosen.append((start, start + length))
    return chosen

"""The rule that chooses the held-out text. A passage's side follows from its own content.

Every window of the text has a hash. A passage begins at a window whose hash is lower than those
around it, and a short document or a conversation is one passage. Those with the lowest hashes are
held out. So the copies of a passage fall on the same side, whichever file they are in and whatever
comes before them, and more text changes only the last few choices.
"""

from __future__ import annotations

import bisect
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ivme_train.data.split.hashing import Hashes, whole_hash
from ivme_train.data.split.stretches import Stretch

USUAL_PASSAGE_BYTES = 128  # and more in a large text
SHORTEST_PASSAGE_BYTES = 40
LARGEST_EXCESS = 1.4  # With their copies, the passages may be this many times the target.
FEWEST_CANDIDATES = 32
MOST_BYTES_OF_COPIES = 2**20  # that are kept in memory although they exceed the room


@dataclass(frozen=True)
class Budget:
    """How much may be held out of a text of `size` bytes."""

    size: int
    target: float  # the bytes of different passages to aim at
    room: float  # the most bytes, with the copies
    conversations: int = 0  # in the text
    most_conversations: float = math.inf

    @property
    def passage_bytes(self) -> int:
        """Return the length of a passage. A larger text has both longer and more passages."""
        return max(USUAL_PASSAGE_BYTES, int(4 * math.sqrt(self.target)))


@dataclass
class Copies:
    """The passages that have one hash. They are held out together or not at all."""

    rank: float
    passages: list[Stretch] = field(default_factory=list)
    bytes: int = 0

    def add(self, passage: Stretch, most_bytes: float = math.inf) -> None:
        """Count a copy, and keep it unless there are too many ever to be held out."""
        self.bytes += len(passage)
        if self.bytes <= most_bytes or not self.passages:
            self.passages.append(passage)

    def shortened(self, length: int) -> Copies:
        """Return the first `length` bytes of each copy, where it can be cut."""
        shorter = Copies(self.rank)
        for passage in self.passages:
            can_be_cut = not passage.is_conversation and len(passage.hashes())
            shorter.add(passage.from_window(0, length) if can_be_cut else passage)
        return shorter

    @property
    def is_complete(self) -> bool:
        """Return whether every copy was kept."""
        return self.bytes == sum(map(len, self.passages))


def choose_passages(
    read: Callable[[], Iterable[Stretch]], budget: Budget, at_least_one: bool = True
) -> list[Stretch]:
    """Return the passages with the lowest hashes that fit the budget. `read` yields the text.

    If none fits, `at_least_one` takes the smallest, unless its copies are much of the text.
    """
    # Only the passages below this rank are looked at, which keeps the memory flat.
    typical = budget.size / budget.conversations if budget.conversations else budget.passage_bytes
    highest_rank = (4 * budget.target + FEWEST_CANDIDATES * typical) / budget.size
    while True:
        candidates = _candidates(read(), budget, highest_rank)
        chosen = take_in_order(candidates, budget)
        is_enough = sum(map(len, chosen)) >= budget.target / LARGEST_EXCESS
        if is_enough or len(candidates) >= FEWEST_CANDIDATES / 2 or highest_rank == math.inf:
            break
        highest_rank = 8 * highest_rank if highest_rank < 1 else math.inf  # It is mostly copies.
    if chosen or not candidates or not at_least_one:
        return chosen
    shortest = (copies.shortened(SHORTEST_PASSAGE_BYTES) for copies in candidates)
    smallest = min(shortest, key=lambda copies: copies.bytes)
    largest_share = 1 / 2 if len(smallest.passages) <= 2 else 1 / 10
    return smallest.passages if smallest.bytes <= largest_share * budget.size else []


def take_in_order(candidates: Sequence[Copies], budget: Budget) -> list[Stretch]:
    """Return the first candidates that fit the budget. The last is shortened to fit."""
    if not candidates:
        return []
    # One long conversation, or a licence that heads every file, must not take the whole budget.
    largest = max(budget.room / 4, 4 * statistics.median(own.bytes for own in candidates))
    chosen: list[Stretch] = []
    distinct_bytes = all_bytes = 0
    for copies in candidates:
        if copies.bytes > largest or len(chosen) + len(copies.passages) > budget.most_conversations:
            continue
        room_for_each = (budget.room - all_bytes) / len(copies.passages)
        wanted = min(budget.target - distinct_bytes, 0.9 * room_for_each)
        if len(copies.passages[0]) > wanted >= SHORTEST_PASSAGE_BYTES:
            copies = copies.shortened(int(wanted))
        length = len(copies.passages[0])
        comes_nearer = distinct_bytes * (distinct_bytes + length) < budget.target**2  # as a ratio
        if comes_nearer and all_bytes + copies.bytes <= budget.room:
            chosen += copies.passages
            distinct_bytes += length
            all_bytes += copies.bytes
        if distinct_bytes > 0.95 * budget.target or all_bytes > 0.9 * budget.room:
            break
    return chosen


def _candidates(stretches: Iterable[Stretch], budget: Budget, highest_rank: float) -> list[Copies]:
    """Return the passages below a rank with their copies, the lowest first."""
    found: dict[int, Copies] = {}
    most_bytes = max(budget.room, MOST_BYTES_OF_COPIES)
    length = budget.passage_bytes
    for stretch in stretches:
        for own_hash, rank, passage in _ranked_passages(stretch, length, highest_rank):
            copies = found.setdefault(own_hash, Copies(rank))
            copies.rank = min(copies.rank, rank)
            copies.add(passage, most_bytes)
    return sorted((own for own in found.values() if own.is_complete), key=lambda own: own.rank)


def _ranked_passages(
    stretch: Stretch, length: int, highest_rank: float
) -> Iterator[tuple[int, float, Stretch]]:
    """Yield the hash, the rank and the text of each passage below a rank.

    The lowest of n hashes is about 1/n of their range, so a rank is the hash times the number of
    windows. Every byte then has the same chance of being held out: about the highest rank chosen.
    """
    hashes = np.empty(0, np.uint64) if stretch.is_conversation else stretch.hashes()
    if len(hashes) and not (stretch.is_document and len(stretch) <= 2 * length):
        yield from _passages_inside(stretch, hashes, length, highest_rank)
    elif stretch.is_document:
        if len(hashes):
            lowest = int(hashes.min())
        else:
            lowest = whole_hash(stretch.content, stretch.is_conversation)
        rank = lowest / 2**64 * max(1, len(hashes))
        if rank < highest_rank:
            yield lowest, rank, stretch


def _passages_inside(
    stretch: Stretch, hashes: Hashes, length: int, highest_rank: float
) -> Iterator[tuple[int, float, Stretch]]:
    """Yield the passages of a long stretch. Where two would overlap, the lower hash wins."""
    windows = length // stretch.WIDTH
    limit = highest_rank / windows * 2**64
    low = np.flatnonzero(hashes < np.uint64(limit)) if limit < 2**64 else np.arange(len(hashes))
    if not len(low):
        return
    low = low[np.argsort(hashes[low], kind="stable")]
    # A repetitive text has many low windows, of which a few in each passage's length are enough.
    low = low[np.sort(np.unique(low // (windows // 4), return_index=True)[1])]
    edges: list[int] = []  # the starts and stops of the passages so far
    for window in low.tolist():
        passage = stretch.from_window(window, length)
        start, stop = passage.start, passage.stop
        index = bisect.bisect(edges, start)
        if index % 2 == 0 and (index == len(edges) or stop <= edges[index]):
            edges[index:index] = start, stop
            yield int(hashes[window]), int(hashes[window]) / 2**64 * windows, passage

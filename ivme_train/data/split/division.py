"""Decides which passages of one source are held out: those of a record, or newly chosen ones."""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from ivme_train.cache import cached
from ivme_train.config.data import DataConfig
from ivme_train.data.split.locating import locate
from ivme_train.data.split.overlap import merged
from ivme_train.data.split.record import HeldOutRecord, Passage, SourceRecord, Span
from ivme_train.data.split.selection import (
    LARGEST_EXCESS,
    Budget,
    Copies,
    choose_passages,
    take_in_order,
)
from ivme_train.data.split.stretches import Stretch
from ivme_train.events import Listener


class Divisible(Protocol):
    """A source of text or of ready-made tokens, opened and hashed."""

    config: DataConfig
    sha256: str
    size: int  # the bytes of the stretches
    conversations: int
    has_val_files: bool

    def stretches(self, advance: Callable[[int], None]) -> Iterator[Stretch]:
        """Yield all that is not in validation files."""


class Inheritance(NamedTuple):
    """What a parent run, or one of its own ancestors, held out."""

    passages: tuple[Passage, ...]
    is_at_hand: bool  # whether all the text that it trained on can still be read


class Division(NamedTuple):
    """The passages of a source that are held out, and the run's record of it if there is one."""

    passages: tuple[Passage, ...]
    recorded: SourceRecord | None = None


def decide(
    source: Divisible,
    held_out: HeldOutRecord | None,
    inheritance: Callable[[], Sequence[Inheritance]],
    listener: Listener,
) -> Division:
    """Return the division that `held_out` has for this text, or else a new one."""
    division = recorded_division(source, held_out, listener) if held_out else Division(())
    if division.recorded or source.has_val_files:
        return division
    return Division(_choose(source, inheritance(), listener))


def recorded_division(source: Divisible, held_out: HeldOutRecord, listener: Listener) -> Division:
    """Return the division that a record has for this text, or for a text that it grew from."""
    if recorded := held_out.find(source.sha256):
        return Division(recorded.passages, recorded)
    for earlier in () if source.has_val_files else held_out.sources:
        found = find_passages(source, earlier.passages, listener)
        if found and {p.hash for p in found} == {p.hash for p in earlier.passages}:
            return Division(found, earlier)
    return Division(())


def find_passages(
    source: Divisible, passages: Sequence[Passage], listener: Listener
) -> tuple[Passage, ...]:
    """Return every copy that a source has of these passages."""

    def search() -> list[Passage]:
        with listener.task("Looking for held-out passages", source.size) as advance:
            return [found.passage() for found in locate(passages, source.stretches(advance))]

    found = cached("located", [source.sha256, passages], search) if passages else ()
    return tuple(Passage(*passage) for passage in found)


def _choose(
    source: Divisible, inheritance: Sequence[Inheritance], listener: Listener
) -> tuple[Passage, ...]:
    """Choose passages. Those that an ancestor held out come first, as it trained on the rest."""
    config = source.config
    target = min(source.size * config.val_fraction, config.val_max_bytes)
    most_conversations = math.inf
    if source.conversations:  # By bytes alone, one long conversation would pay for many short ones.
        most_conversations = max(1, int(1.5 * config.val_fraction * source.conversations))
    budget = Budget(
        source.size, target, LARGEST_EXCESS * target, source.conversations, most_conversations
    )

    def read() -> Iterator[Stretch]:
        with listener.task("Choosing the validation text", source.size) as advance:
            yield from source.stretches(advance)

    def choose() -> list[Passage]:
        wanted = [passage for ancestor in inheritance for passage in ancestor.passages]
        inherited = _take_inherited(locate(wanted, read()), budget) if wanted else []
        passages = sorted(stretch.passage() for stretch in inherited)
        unchecked = {p.hash for own in inheritance if not own.is_at_hand for p in own.passages}
        if any(passage.hash in unchecked for passage in passages):
            return passages  # That ancestor knew this text, and may have trained on all the rest.
        room = budget.room - sum(map(len, inherited))
        left = dataclasses.replace(
            budget,
            target=min(target, room),
            room=room,
            most_conversations=most_conversations - len(inherited),
        )
        own = choose_passages(read, left, at_least_one=not inherited)
        return sorted(passages + list(outside((s.passage() for s in own), passages)))

    identity = [source.sha256, dataclasses.astuple(budget), inheritance]
    return tuple(Passage(*passage) for passage in cached("chosen", identity, choose))


def _take_inherited(found: Iterable[Stretch], budget: Budget) -> list[Stretch]:
    """Return as many of an ancestor's passages as there is room for, so as not to train on them."""
    by_hash = defaultdict[str, Copies](lambda: Copies(0))
    for stretch in found:
        by_hash[stretch.passage().hash].add(stretch)
    candidates = [copies for _, copies in sorted(by_hash.items())]
    everything = [stretch for copies in candidates for stretch in copies.passages]
    if sum(map(len, everything)) <= budget.room:
        return everything
    return take_in_order(candidates, dataclasses.replace(budget, target=budget.room))


def outside(passages: Iterable[Passage], others: Sequence[Passage]) -> Iterator[Passage]:
    """Yield the passages that overlap none of the others, which are in order."""
    for passage in passages:
        index = bisect.bisect(others, passage.start, key=lambda other: other.stop)
        if index == len(others) or passage.stop <= others[index].start:
            yield passage


def carried_overlap(recorded: SourceRecord, passages: Sequence[Passage]) -> tuple[Span, ...]:
    """Return the spans to leave out of these passages, so that the recorded text is scored.

    Each recorded passage keeps its own spans, and every further passage is left out whole.
    """
    spans = () if recorded.scored_whole else recorded.overlap or ()
    relative = defaultdict[str, list[list[Span]]](list)
    for passage, (start, stop) in zip(recorded.passages, _laid_out(recorded.passages), strict=True):
        first = bisect.bisect(spans, start, key=lambda span: span[1])
        last = bisect.bisect_left(spans, stop, key=lambda span: span[0])
        own = [(max(a, start) - start, min(b, stop) - start) for a, b in spans[first:last]]
        relative[passage.hash].append(own)
    overlap: list[Span] = []
    for passage, (start, stop) in zip(passages, _laid_out(passages), strict=True):
        own = relative[passage.hash].pop(0) if relative[passage.hash] else [(0, stop - start)]
        overlap += [(start + a, start + b) for a, b in own]
    return tuple(merged(overlap))


def _laid_out(passages: Iterable[Passage]) -> Iterator[Span]:
    """Yield where each passage lies in the held-out text, which is all of them end to end."""
    position = 0
    for passage in passages:
        yield position, position + passage.stop - passage.start
        position += passage.stop - passage.start

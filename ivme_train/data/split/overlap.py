"""Finds the parts of a held-out text that a training text has too.

Every window of the held-out text is hashed, and looked for at every eighth byte of the training
text. That reads the training text once, in constant memory, and misses no match of 47 bytes or
more. White space does not count. Of a very large held-out text only every n-th window is kept, so
the shortest match that is sure to be found grows with its size.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ivme_train.data.read.conversations import Conversation, is_scored
from ivme_train.data.read.corpus import Piece
from ivme_train.data.split.hashing import (
    WINDOW,
    WORD,
    Hashes,
    HashSet,
    visible,
    visible_offsets,
    whole_hash,
    window_hashes,
    word_end,
)
from ivme_train.data.split.record import Span
from ivme_train.data.split.stretches import FEWEST_VISIBLE_BYTES

SHORTEST_MATCH = 40  # visible bytes. Shorter matches are common in unrelated texts.
LONGEST_EDIT = 128  # In a piece that mostly matches, a shorter gap is taken for an edit of a copy.
MOST_OVERLAP_OF_REPLIES = 1 / 4  # above which a conversation is left out
MOST_WINDOWS = 2**22  # of the held-out text, in memory
HELD_OUT_BYTES_AT_ONCE = 2**22
TRAINING_BYTES_AT_ONCE = 2**21


@dataclass(frozen=True)
class TrainingText:
    """The text that a run trains on in one source."""

    identity: str  # the same for the same text
    size: int  # roughly its bytes, for a progress bar
    read: Callable[[], Iterable[Piece | bytes]]  # Tokens come as their visible bytes.


@dataclass(frozen=True)
class HeldOutText:
    """The text that one source is scored on."""

    identity: str
    size: int  # in bytes
    read: Callable[[], Iterable[Piece]]


class _Unit(NamedTuple):
    """A piece of held-out text."""

    source: str
    start: int  # in the held-out text of that source
    content: bytes
    is_conversation: bool
    compared: bytes  # its visible bytes, or those of a conversation's replies
    key: int | None  # by which an exact copy is known, if windows do not suffice


def find_overlap(
    held_out: Mapping[str, HeldOutText],
    training: Sequence[TrainingText],
    without_repeats: Collection[str] = (),
    advance: Callable[[int], None] = lambda size: None,
) -> dict[str, list[Span]]:
    """Return the spans of each source's held-out text that are also in the training text.

    In the sources named in `without_repeats`, what repeats earlier held-out text counts too,
    because a model could copy it from its context.
    """
    wanted, keys, stride = _index(held_out)
    seen, seen_keys = _search(wanted, keys, training, advance)
    return _spans(held_out, seen, seen_keys, (stride - 1) * WORD // 2, without_repeats)


def find_copies(held_out: Sequence[HeldOutText], pieces: Iterable[Piece]) -> list[Span]:
    """Return the spans of a new text that the held-out texts have too."""
    wanted, keys, stride = _index({text.identity: text for text in held_out})
    return _spans({"": HeldOutText("", 0, lambda: pieces)}, wanted, keys, stride - 1)[""]


def _index(held_out: Mapping[str, HeldOutText]) -> tuple[HashSet, set[int], int]:
    """Return the hashes and the keys of the texts, and the stride between the windows."""
    # With an odd stride, every eighth window that is kept lines up with one of the training text.
    stride = -(-sum(text.size for text in held_out.values()) // MOST_WINDOWS) | 1
    hashes, keys = [np.empty(0, np.uint64)], set[int]()
    for units in _batches(held_out):
        hashes.append(_hashes_of(units)[::stride].copy())
        keys.update(unit.key for unit in units if unit.key)
    return HashSet(np.concatenate(hashes)), keys, stride


def _spans(
    held_out: Mapping[str, HeldOutText],
    seen: HashSet,
    seen_keys: set[int],
    reach: int,
    without_repeats: Collection[str] = (),
) -> dict[str, list[Span]]:
    """Return the spans of each text that have these hashes or keys, or are within their reach."""
    spans: dict[str, list[Span]] = {name: [] for name in held_out}
    earlier_keys = defaultdict[str, set[int | None]](set)
    for units in _batches(held_out):
        starts = np.cumsum([0, *(len(unit.compared) for unit in units)])
        hashes = _hashes_of(units)
        is_covered = _covered(seen.find(hashes)[0], starts[-1], reach)
        is_covered |= _covered(_repeats(hashes, units, starts, without_repeats), starts[-1])
        for unit, start, stop in zip(units, starts, starts[1:], strict=False):
            if unit.key in seen_keys or unit.key in earlier_keys[unit.source]:
                own = [(0, len(unit.content))]
            else:
                own = _overlapping_parts(unit, is_covered[start:stop])
            spans[unit.source] += [(unit.start + a, unit.start + b) for a, b in own]
            if unit.key and unit.source in without_repeats:
                earlier_keys[unit.source].add(unit.key)
    return {name: merged(own) for name, own in spans.items()}


def merged(spans: Iterable[Span]) -> list[Span]:
    """Return the spans in order, with those that touch or overlap joined."""
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def _batches(held_out: Mapping[str, HeldOutText]) -> Iterator[list[_Unit]]:
    batch: list[_Unit] = []
    size = 0
    for source, text in held_out.items():
        start = 0
        for piece in text.read():
            content = piece.text.encode()
            compared, key = _compared(piece, replies_only=True)
            batch.append(_Unit(source, start, content, bool(piece.place), compared, key))
            start += len(content)
            size += len(content)
            if size >= HELD_OUT_BYTES_AT_ONCE:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _hashes_of(units: list[_Unit]) -> Hashes:
    return window_hashes(b"".join(unit.compared for unit in units))


def _compared(piece: Piece, replies_only: bool = False) -> tuple[bytes, int | None]:
    """Return the visible bytes of a piece, and its key if it is a conversation or very short."""
    if not piece.place:
        content = visible(piece.text.encode())
        is_short = 0 < len(content) < FEWEST_VISIBLE_BYTES
        return content, whole_hash(content, False) if is_short else None
    messages = Conversation.from_json(piece.text)
    texts = (message["content"] for message in messages if is_scored(message) or not replies_only)
    return visible("".join(texts).encode()), whole_hash(piece.text.encode(), True)


def _search(
    wanted: HashSet,
    keys: set[int],
    training: Sequence[TrainingText],
    advance: Callable[[int], None],
) -> tuple[HashSet, set[int]]:
    """Return those of the hashes and of the keys that the training text has."""
    is_found = np.zeros(len(wanted.sorted), bool)
    seen_keys = set()

    def look_in(block: bytes) -> bytes:
        """Return the end of the block, whose windows go on in the next one."""
        hashes = window_hashes(block, WORD)
        is_found[wanted.find(hashes)[1]] = True
        return block[len(hashes) * WORD :]

    for text in training:
        block = bytearray()
        for item in text.read():
            content, key = _compared(item) if isinstance(item, Piece) else (item, None)
            if key and key in keys:
                seen_keys.add(key)
            advance(len(item.text) if isinstance(item, Piece) else len(item))
            block += content
            if len(block) >= TRAINING_BYTES_AT_ONCE:
                block = bytearray(look_in(bytes(block)))
        look_in(bytes(block))
    return HashSet(wanted.sorted[is_found]), seen_keys


def _repeats(
    hashes: Hashes, units: list[_Unit], starts: NDArray[np.int64], sources: Collection[str]
) -> NDArray[np.intp]:
    """Return the windows of plain text that an earlier unit of the same source has too."""
    found = [np.empty(0, np.intp)]
    for source, group in itertools.groupby(range(len(units)), lambda index: units[index].source):
        first, *rest = group
        if source in sources and rest and not units[first].is_conversation:
            offset = starts[first]
            own = hashes[offset : starts[rest[-1] + 1]]
            in_order = np.sort(own)
            repeated = np.sort(HashSet(in_order[1:][in_order[1:] == in_order[:-1]]).find(own)[0])
            _, firsts, kinds = np.unique(own[repeated], return_index=True, return_inverse=True)
            own_units = np.searchsorted(starts, offset + repeated, "right")
            found.append(offset + repeated[own_units != own_units[firsts][kinds]])
    return np.concatenate(found)


def _covered(windows: NDArray[np.intp], size: int, reach: int = 0) -> NDArray[np.bool_]:
    """Return for each of `size` bytes whether it is in one of the windows, or within reach."""
    changes = np.zeros(size + 1, np.int32)
    np.add.at(changes, (windows - reach).clip(min=0), 1)
    np.add.at(changes, (windows + WINDOW + reach).clip(max=size), -1)
    return changes.cumsum(dtype=np.int32)[:size] > 0


def _overlapping_parts(unit: _Unit, is_covered: NDArray[np.bool_]) -> list[Span]:
    """Return the spans of a unit to leave out, from which of its compared bytes were seen."""
    if not is_covered.any():
        return []
    runs = np.flatnonzero(np.diff(is_covered, prepend=False, append=False)).reshape(-1, 2)
    runs = runs[runs[:, 1] - runs[:, 0] >= min(SHORTEST_MATCH, len(is_covered) / 2)]
    share = (runs[:, 1] - runs[:, 0]).sum() / len(is_covered)
    if unit.is_conversation:
        return [(0, len(unit.content))] if share > MOST_OVERLAP_OF_REPLIES else []
    shortest_gap = LONGEST_EDIT if share > 1 / 2 else SHORTEST_MATCH
    offsets, spans = visible_offsets(unit.content), []
    done = 0  # A shorter gap between two matches, or at an end of the unit, goes with them.
    for first, last in runs.tolist():
        first = done if first - done < shortest_gap else first
        done = len(offsets) if len(offsets) - last < shortest_gap else last
        start = word_end(unit.content, int(offsets[first]), -1) if first else 0
        stop = int(offsets[done - 1]) + 1 if done < len(offsets) else len(unit.content)
        spans.append((start, word_end(unit.content, stop, 1)))
        if done == len(offsets):
            break
    return spans

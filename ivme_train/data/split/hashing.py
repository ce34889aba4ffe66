"""Hashes of every short window of a text, by which a copy is known wherever it lies.

White space is dropped first, so a copy is still known after it was indented or wrapped anew.
"""

from __future__ import annotations

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

WINDOW = 32  # bytes
WORD = 8  # The bytes of a window are read this many at a time.
WHITE_SPACE = b" \t\n\r\v\f"
WORD_REACH = 24  # how many bytes a cut may move to fall between two words

_IS_VISIBLE = np.ones(256, bool)
_IS_VISIBLE[list(WHITE_SPACE)] = False
_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)  # as in SplitMix64

Hashes = NDArray[np.uint64]


def visible(content: bytes) -> bytes:
    """Return a text without its white space."""
    return content.translate(None, WHITE_SPACE)


def visible_offsets(content: bytes) -> NDArray[np.intp]:
    """Return where in a text each byte of `visible(content)` is."""
    return np.flatnonzero(_IS_VISIBLE[np.frombuffer(content, np.uint8)])


def window_hashes(data: bytes, step: int = 1) -> Hashes:
    """Return the hash of the window at every `step`-th byte. `step` must divide WORD.

    held_out.json stores such hashes, so this function must never change.
    """
    count = (len(data) - WINDOW) // step + 1
    if count < 1:
        return np.empty(0, np.uint64)
    stride = WORD // step
    words: Hashes = np.ndarray(count + 3 * stride, "<u8", data, strides=step) * _MULTIPLIERS[0]
    words ^= words >> np.uint64(32)
    hashes = words[:count] * _MULTIPLIERS[1]
    for offset in (stride, 2 * stride, 3 * stride):
        hashes += words[offset : offset + count]
        hashes *= _MULTIPLIERS[1]
    return hashes


def whole_hash(content: bytes, is_conversation: bool) -> int:
    """Return one hash for a short text, or for a conversation whatever the order of its keys."""
    if is_conversation:
        content = json.dumps(json.loads(content), sort_keys=True).encode()
    return int.from_bytes(hashlib.blake2b(visible(content), digest_size=8).digest(), "little")


class HashSet:
    """A set of hashes that many others can be looked up in at once."""

    def __init__(self, hashes: Hashes) -> None:
        hashes = np.sort(hashes)
        self.sorted = hashes[np.append(True, hashes[1:] != hashes[:-1])[: len(hashes)]]
        # Nearly every lookup fails, and a table of the members' first bits says so quickly.
        bits = min(25, len(self.sorted).bit_length() + 6)
        self._shift = np.uint64(64 - bits)
        self._may_hold = np.zeros(2**bits, bool)
        self._may_hold[self.sorted >> self._shift] = True

    def find(self, hashes: Hashes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the indices of the hashes that are members, and their places in `sorted`."""
        likely = np.flatnonzero(self._may_hold[(hashes >> self._shift).view(np.int64)])
        likely = likely[np.argsort(hashes[likely])]  # Searching in order stays in the CPU's cache.
        places = np.searchsorted(self.sorted, hashes[likely]).clip(max=len(self.sorted) - 1)
        is_member = self.sorted[places] == hashes[likely]
        return likely[is_member], places[is_member]


def word_end(content: bytes, position: int, direction: int) -> int:
    """Return the nearest end of a word from `position` on (1) or back (-1), or of a character.

    A cut between a word and the space after it changes no token of a byte-level BPE.
    """
    position = min(position, len(content))
    for cut in range(position, position + direction * WORD_REACH, direction):
        if cut in (0, len(content)):
            return cut
        if content[cut] in WHITE_SPACE and content[cut - 1] not in WHITE_SPACE:
            return cut
    while 0 < position < len(content) and content[position] & 0xC0 == 0x80:
        position += direction
    return position

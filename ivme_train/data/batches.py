"""Which tokens a step sees: a pure function of the seed and the step number."""

from __future__ import annotations

import hashlib

import numpy as np
from numpy.typing import NDArray

from ivme_train.data.tokens import Tokens


def shuffled(index: int, size: int, key: bytes) -> int:
    """Where `index` goes in a random permutation of range(size), which is never stored.

    A Feistel network permutes the next power of four. Applying it until the result is below
    `size` permutes the range itself. It rests on a hash, so no library upgrade can change it.
    """
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(6):
            mixed = hashlib.blake2b(b"%d %d" % (turn, right), digest_size=8, key=key).digest()
            left, right = right, left ^ (int.from_bytes(mixed, "little") & mask)
        index = left << half | right
        if index < size:
            return index


class Batches:
    """Each epoch visits every window once, in an order of its own."""

    def __init__(self, tokens: Tokens, seq_len: int, batch_size: int, seed: int) -> None:
        self.tokens, self.seq_len, self.batch_size, self.seed = tokens, seq_len, batch_size, seed
        self.windows = (len(tokens) - 1) // seq_len

    def window_numbers(self, step: int, rows: range) -> list[int]:
        """For some rows of a step's batch. Steps count from 1."""
        positions = ((step - 1) * self.batch_size + row for row in rows)
        return [
            shuffled(index, self.windows, b"%d %d" % (self.seed, epoch))
            for epoch, index in (divmod(position, self.windows) for position in positions)
        ]

    def rows(self, step: int, rows: range) -> NDArray[np.int64]:
        """[rows, seq_len + 1]: a window's last token is only a target."""
        starts = (number * self.seq_len for number in self.window_numbers(step, rows))
        return np.array([self.tokens[at : at + self.seq_len + 1] for at in starts], np.int64)

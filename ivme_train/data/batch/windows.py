"""Which tokens a step sees: a pure function of the seed and the step number."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ivme_train.data.tokenize.token_files import Tokens

GOLDEN_RATIO = 0.6180339887  # whose multiples spread most evenly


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
    """Each epoch visits every window once, in an order of its own.

    With `shift`, each epoch also cuts the windows elsewhere, so that no token is seen twice after
    the same context. Its last window then wraps round to the start of the text.
    """

    def __init__(
        self,
        tokens: Tokens,
        seq_len: int,
        batch_size: int,
        seed: int,
        shift: bool = False,
        packed: bool = False,
    ) -> None:
        """`packed` tokens are whole windows already, which neither overlap nor shift."""
        self.tokens, self.seq_len, self.batch_size, self.seed = tokens, seq_len, batch_size, seed
        self.stride, self.shift = seq_len + 1 if packed else seq_len, shift and not packed
        self.windows = (len(tokens) if packed else len(tokens) - 1) // self.stride

    def rows(self, step: int, rows: range) -> NDArray[np.int64]:
        """[rows, seq_len + 1]: a window's last token is only a target. Steps count from 1."""
        return np.array([self.window((step - 1) * self.batch_size + row) for row in rows], np.int64)

    def start(self, position: int) -> int:
        """Where in the tokens the window that is read in this position begins."""
        epoch, index = divmod(position, self.windows)
        start = shuffled(index, self.windows, b"%d %d" % (self.seed, epoch)) * self.stride
        return start + int(epoch * GOLDEN_RATIO % 1 * self.seq_len) if self.shift else start

    def window(self, position: int) -> NDArray[np.integer[Any]]:
        start = self.start(position)
        window = self.tokens[start : start + self.seq_len + 1]
        return np.concatenate([window, self.tokens[: self.seq_len + 1 - len(window)]])

"""The order in which training reads the windows of one source: a pure function of the seed."""

from __future__ import annotations

import hashlib

import numpy as np

from ivme_train.data.dataset import MaskedTokens
from ivme_train.data.tokenize.token_files import Tokens

GOLDEN_RATIO = 0.6180339887  # whose multiples spread most evenly
FEISTEL_ROUNDS = 6


def shuffled(index: int, size: int, key: bytes) -> int:
    """Return where `index` goes in a random permutation of range(size), which is never stored.

    A Feistel network permutes the next power of four. Applying it until the result is below
    `size` permutes the range itself. It rests on a hash, so no library upgrade can change it.
    """
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(FEISTEL_ROUNDS):
            mixed = hashlib.blake2b(b"%d %d" % (turn, right), digest_size=8, key=key).digest()
            left, right = right, left ^ (int.from_bytes(mixed, "little") & mask)
        index = left << half | right
        if index < size:
            return index


class Batches:
    """The windows of one source. Each epoch visits every window once, in an order of its own.

    A window has seq_len + 1 tokens, because its last token is only a target.
    """

    def __init__(
        self,
        tokens: Tokens,
        seq_len: int,
        seed: int,
        shift: bool = False,
        loss_mask: Tokens | None = None,
    ) -> None:
        """With `shift`, each epoch cuts the windows elsewhere, so no token has one context twice.

        Tokens with a `loss_mask` are conversations. They are packed into whole windows already,
        which neither overlap nor shift.
        """
        self.tokens = tokens
        self.loss_mask = loss_mask
        self.seq_len = seq_len
        self._seed = seed
        if loss_mask is None:
            self._stride, self._shift = seq_len, shift
            self.windows = (len(tokens) - 1) // seq_len
        else:
            self._stride, self._shift = seq_len + 1, False
            self.windows = len(tokens) // (seq_len + 1)

    def start(self, position: int) -> int:
        """Return the first token of the window that is read in this position, counted from 0."""
        epoch, index = divmod(position, self.windows)
        start = shuffled(index, self.windows, b"%d %d" % (self._seed, epoch)) * self._stride
        if self._shift:
            start += int(epoch * GOLDEN_RATIO % 1 * self.seq_len)
        return start

    def window(self, position: int) -> MaskedTokens:
        """Return the window in this position. A shifted one may wrap round to the text's start."""
        start = self.start(position)
        window = self.read(start, start + self.seq_len + 1)
        if missing := self.seq_len + 1 - len(window.ids):
            return concatenate([window, self.read(0, missing)])
        return window

    def read(self, start: int, stop: int) -> MaskedTokens:
        """Return the tokens from `start` up to `stop`, or up to the end of the text."""
        ids = self.tokens[start:stop]
        if self.loss_mask is None:
            return MaskedTokens(ids, np.ones(len(ids), bool))
        return MaskedTokens(ids, self.loss_mask[start:stop].astype(bool))


def concatenate(parts: list[MaskedTokens]) -> MaskedTokens:
    """Return the parts as one sequence."""
    return MaskedTokens(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.loss_mask for part in parts]),
    )

"""Held-out text as batches, and as the blocks whose spread gives a score's standard error.

Neighbouring tokens are about as hard as each other, so blocks are long stretches and not tokens.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ivme_train.data.batch.mixture import inputs_and_targets
from ivme_train.data.dataset import Source
from ivme_train.data.tokenize.chats import BOUNDARY, FILLER
from ivme_train.data.tokenize.token_files import Tokens
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.runtime.world import World
from ivme_train.training.losses.protocol import PADDING

MOST_BLOCKS, FEWEST_BLOCK_TOKENS = 50, 8
WIDTH_MULTIPLE = 16  # MPS keeps a compiled graph for each shape that it has seen


def _bytes_of(tokenizer: Tokenizer, ids: NDArray[np.integer[Any]]) -> int:
    return len(tokenizer.backend.decode(ids[ids >= 0].tolist()).encode())


class ScoredWindows:
    """The tokens of `span`. The text follows an end token, and the last batch is padded."""

    def __init__(
        self,
        tokens: Tokens,
        span: range,
        end_id: int,
        seq_len: int,
        rows: int,
        device: torch.device,
    ) -> None:
        self._tokens, self._span, self._end_id, self._device = tokens, span, end_id, device
        self._rows, self._size = rows, rows * seq_len
        self.block_count = max(1, min(MOST_BLOCKS, len(tokens) // FEWEST_BLOCK_TOKENS))

    def __len__(self) -> int:
        return -(-len(self._span) // self._size)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = self._span.start + index * self._size
        scored = self._tokens[start : min(start + self._size, self._span.stop)]
        targets = np.full(self._size, PADDING, np.int64)
        targets[: len(scored)] = scored
        inputs = np.roll(targets, 1).clip(min=0)
        inputs[0] = self._tokens[start - 1 : start][0] if start else self._end_id
        both = torch.from_numpy(np.stack([inputs, targets])).to(self._device)
        return both[0].view(self._rows, -1), both[1].view(self._rows, -1)

    def blocks_of(self, index: int) -> NDArray[np.int64]:
        """The block of each target of a batch."""
        places = self._span.start + index * self._size + np.arange(self._size)
        return np.minimum(places * self.block_count // len(self._tokens), self.block_count - 1)

    def block_bytes(self, tokenizer: Tokenizer) -> NDArray[np.float64]:
        count = self.block_count
        starts = [-(-block * len(self._tokens) // count) for block in range(count + 1)]
        blocks = (self._tokens[starts[block] : starts[block + 1]] for block in range(count))
        return np.array([_bytes_of(tokenizer, ids) for ids in blocks], float)


class ScoredConversations:
    """Each conversation in a row of its own, beside others of about its length."""

    def __init__(
        self, conversations: list[Any], seq_len: int, rows: int, world: World, device: torch.device
    ) -> None:
        self._conversations, self._seq_len, self._device = conversations, seq_len, device
        self.block_count = min(MOST_BLOCKS, len(conversations))
        self._batches: list[list[int]] = []
        own = range(world.rank, len(conversations), world.size)
        for number in sorted(own, key=lambda number: len(conversations[number]), reverse=True):
            last = self._batches[-1] if self._batches else None
            if last and (len(last) + 1) * len(conversations[last[0]]) <= rows * seq_len:
                last.append(number)
            else:
                self._batches.append([number])

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        rows = np.full((len(self._batches[index]), self._width(index) + 1), FILLER, np.int64)
        for row, number in zip(rows, self._batches[index], strict=True):
            row[: len(self._conversations[number])] = self._conversations[number]
        inputs, targets = (torch.from_numpy(x).to(self._device) for x in inputs_and_targets(rows))
        return inputs, targets

    def _width(self, index: int) -> int:
        width = len(self._conversations[self._batches[index][0]]) - 1
        if self._device.type == "cpu":
            return width
        return max(width, min(width + -width % WIDTH_MULTIPLE, self._seq_len))

    def blocks_of(self, index: int) -> NDArray[np.int64]:
        blocks = np.array(self._batches[index]) * self.block_count // len(self._conversations)
        return np.repeat(blocks, self._width(index))

    def block_bytes(self, tokenizer: Tokenizer) -> NDArray[np.float64]:
        count = len(self._conversations)
        sizes = [_bytes_of(tokenizer, ids) for ids in self._conversations]
        return np.bincount(np.arange(count) * self.block_count // count, sizes).astype(float)


HeldOut = ScoredWindows | ScoredConversations


def held_out_batches(
    source: Source, end_id: int, seq_len: int, rows: int, world: World, device: torch.device
) -> HeldOut:
    """This rank's part of a source's validation text."""
    tokens = source.tokens("val")
    if source.is_chat:
        stored = tokens[:]
        each = [part[:-1] for part in np.split(stored, np.flatnonzero(stored == BOUNDARY) + 1)[:-1]]
        return ScoredConversations(each, seq_len, rows, world, device)
    share = world.share(-(-len(tokens) // seq_len))
    span = range(share.start * seq_len, min(share.stop * seq_len, len(tokens)))
    return ScoredWindows(tokens, span, end_id, seq_len, rows, device)

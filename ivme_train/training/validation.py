"""Held-out text as batches in which every token is scored exactly once."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ivme_train.data.tokens import Tokens
from ivme_train.model.loss import PADDING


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


def bits_per_byte(nats: float, text_bytes: int) -> float:
    """Unlike the loss per token, this compares across tokenizers."""
    return nats / math.log(2) / text_bytes

"""Hashed n-gram tables, after DeepSeek's Engram and modded-nanogpt's bigram embedding.

The last two or three tokens pick a row each. Looking up what usually follows them costs almost no
arithmetic, and spares the layers from learning it.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ivme_train.config.model import ModelConfig
from ivme_train.model.cache import Cache, shifted

# Saved tables depend on these three. No product with them overflows 64 bits.
PRIME, STRIDE, SCRAMBLE = 2**31 - 1, 1_000_003, 48_271


class NgramTables(nn.EmbeddingBag):
    """One table for each length from 2 up, stacked in one matrix."""

    def __init__(self, config: ModelConfig) -> None:
        self.longest, self.rows = config.ngrams, config.ngram_rows
        table = torch.empty((self.longest - 1) * self.rows, config.width)
        super().__init__(len(table), config.width, mode="sum", _weight=table)

    def forward(self, ids: Tensor, positions: Tensor | None, cache: Cache | None) -> Tensor:  # type: ignore[override]
        """Token ids [B, T] to the sum of their rows, [B, T, C]."""
        code, picked = ids[..., None] + 1, []  # 0 stands for no token, before the sequence
        earlier = shifted(self, code, self.longest - 1, positions, cache)
        for table, tokens in enumerate(reversed(earlier)):
            code = (code * STRIDE + tokens) % PRIME
            picked.append(code * SCRAMBLE % PRIME % self.rows + table * self.rows)
        rows = torch.cat(picked, dim=-1)
        if not self.weight.is_cpu:  # on a GPU, a bag's backward pass would wait for the device
            return F.embedding(rows, self.weight).sum(-2)
        return super().forward(rows.flatten(0, 1)).view(*ids.shape, -1)

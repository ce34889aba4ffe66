"""Hashed n-gram tables, after DeepSeek's Engram and modded-nanogpt's bigram embedding.

The last two or three tokens pick a row each. Looking up what usually follows them costs almost no
arithmetic, and spares the layers from learning it.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ivme_train.config.model import ModelConfig
from ivme_train.model.cache import Cache, with_past

# Saved tables depend on these three. No product with them overflows 64 bits.
PRIME, STRIDE, SCRAMBLE = 2**31 - 1, 1_000_003, 48_271


class NgramTables(nn.Module):
    """One table for each length from 2 up, stacked in one matrix."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.longest, self.rows = config.ngrams, config.ngram_rows
        self.weight = nn.Parameter(torch.empty((self.longest - 1) * self.rows, config.width))
        self.sparse = False  # whether the gradient lists only the rows that were used

    def forward(self, ids: Tensor, cache: Cache | None) -> Tensor:
        """Token ids [B, T] to the sum of their rows, [B, T, C]."""
        time, before = ids.size(1), self.longest - 1
        past = with_past(self, ids[..., None] + 1, before, cache)  # 0 is before the text
        code, picked = past[:, before:], []
        for back in range(1, self.longest):
            code = (code * STRIDE + past[:, before - back :][:, :time]) % PRIME
            picked.append(code * SCRAMBLE % PRIME % self.rows + (back - 1) * self.rows)
        rows = torch.cat(picked, dim=-1).flatten(0, 1)
        return F.embedding_bag(rows, self.weight, mode="sum", sparse=self.sparse).view(
            *ids.shape, -1
        )

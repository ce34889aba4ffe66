"""The İvme transformer with options that the schema has dropped, for stored runs that use them.

An export gets this source, so it may import only torch and the files of ivme_train.model.
Shapes: B sequences, T positions, C width.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ivme_train.config.model import ModelConfig
from ivme_train.model.attention import Mask
from ivme_train.model.cache import Cache, shifted
from ivme_train.model.dropout import drop
from ivme_train.model.transformer import (
    MLP,
    Attention,
    DepthwiseConvolution,
    GatedConvolution,
    RMSNorm,
    Transformer,
    linear,
    project,
)

# The hash of an n-gram. Stored tables depend on these numbers.
PRIME, STRIDE, SCRAMBLE = 2**31 - 1, 1_000_003, 48_271


class RetiredTransformer(Transformer):
    """Adds n-gram tables, mixing after each norm, the squared ReLU, and layers of kind "m"."""

    def __init__(
        self, config: ModelConfig, activation: str, mixing: int, ngrams: int, ngram_rows: int
    ) -> None:
        super().__init__(config)
        self.ngrams = NgramTables(ngrams, ngram_rows, config.width) if ngrams > 1 else None
        self.blocks = nn.ModuleList(
            RetiredBlock(config, kind, activation, mixing) for kind in config.layer_kinds
        )

    def embeddings(self, ids: Tensor, positions: Tensor | None, cache: Cache | None) -> Tensor:
        """Return each token's embedding plus the rows of the n-grams that end with it."""
        x: Tensor = self.embed(ids)
        return x if self.ngrams is None else x + self.ngrams(ids, positions, cache)


class NgramTables(nn.Embedding):
    """One hashed table for each length from 2 to `longest`, stacked in one matrix."""

    init_std = 0.0

    def __init__(self, longest: int, rows: int, width: int) -> None:
        table = torch.empty((longest - 1) * rows, width)
        super().__init__(len(table), width, _weight=table)
        self.longest = longest
        self.rows = rows

    def forward(self, ids: Tensor, positions: Tensor | None, cache: Cache | None) -> Tensor:  # type: ignore[override]
        code = ids[..., None] + 1  # 0 stands for a position before the sequence.
        earlier = shifted(self, code, self.longest - 1, positions, cache)
        rows = []
        for table, tokens in enumerate(reversed(earlier)):
            code = (code * STRIDE + tokens) % PRIME
            rows.append(code * SCRAMBLE % PRIME % self.rows + table * self.rows)
        return F.embedding(torch.cat(rows, dim=-1), self.weight).sum(-2)


class RetiredBlock(nn.Module):
    """Attention (kind "a"), a convolution ("c") or neither ("m"), and then the MLP."""

    def __init__(self, config: ModelConfig, kind: str, activation: str, mixing: int) -> None:
        super().__init__()
        self.kind = kind
        if kind == "a":
            self.attn_norm = MixingNorm(config, mixing)
            self.attn = Attention(config)
        if kind == "c":
            self.conv_norm = MixingNorm(config, mixing)
            self.conv = GatedConvolution(config)
        self.mlp_norm = MixingNorm(config, mixing)
        self.mlp = SquaredReluMLP(config) if activation == "relu2" else MLP(config)

    def forward(
        self,
        x: Tensor,
        rope: Tensor,
        mask: Mask,
        dtype: torch.dtype,
        positions: Tensor | None,
        cache: Cache | None,
        dropout_keys: Tensor | None,
    ) -> Tensor:
        if self.kind == "a":
            normed = self.attn_norm(x, positions, cache).to(dtype)
            x = x + drop(self.attn(normed, rope, mask, cache), dropout_keys, index=0)
        if self.kind == "c":
            normed = self.conv_norm(x, positions, cache).to(dtype)
            x = x + drop(self.conv(normed, positions, cache), dropout_keys, index=0)
        normed = self.mlp_norm(x, positions, cache).to(dtype)
        return x + drop(self.mlp(normed), dropout_keys, index=1)


class MixingNorm(RMSNorm):
    """An RMSNorm that adds a learned sum of the last `mixing` positions to its output."""

    def __init__(self, config: ModelConfig, mixing: int) -> None:
        super().__init__(config.width, config.norm_eps)
        self.taps = DepthwiseConvolution(mixing, config.width, init_std=0) if mixing else None

    def forward(
        self, x: Tensor, positions: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor:
        x = super().forward(x)
        return x if self.taps is None else x + self.taps(x, positions, cache)


class SquaredReluMLP(nn.Module):
    """The feed-forward layer down(relu(up(x)) ** 2)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = linear(config.width, config.ffn)
        self.down = linear(config.ffn, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return project(F.relu(project(x, self.up)).square(), self.down)

"""The İvme transformer: pre-RMSNorm, RoPE, SwiGLU, no biases. Options add to it or swap parts.

Shapes: B sequences, T positions, C width, D head dimension, V vocabulary.
Weights and the residual stream are fp32. Matrix products run in the `dtype` that is passed in.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ivme_train.config.model import ModelConfig
from ivme_train.model.cache import Cache
from ivme_train.model.dropout import drop
from ivme_train.model.layers import MLP, Attention, GatedConvolution, RMSNorm, Taps, rope_stretch
from ivme_train.model.ngrams import NgramTables


class MixingNorm(RMSNorm):
    """A block's pre-norm. With mixing, it adds a learned sum of the last few positions.

    That is a Canon layer (Allen-Zhu, Physics of Language Models, part 4.1).
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.width, config.norm_eps)
        self.taps = Taps(config.mixing, config.width, init_std=0) if config.mixing else None

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        x = super().forward(x)
        return x if self.taps is None else x + self.taps(x, cache)


class Block(nn.Module):
    """Attention (a), a convolution (c) or neither (m), and then the MLP."""

    def __init__(self, config: ModelConfig, kind: str) -> None:
        super().__init__()
        self.attn_norm = MixingNorm(config) if kind == "a" else None
        self.attn = Attention(config) if kind == "a" else None
        self.conv_norm = MixingNorm(config) if kind == "c" else None
        self.conv = GatedConvolution(config) if kind == "c" else None
        self.mlp_norm = MixingNorm(config)
        self.mlp = MLP(config)

    def forward(
        self,
        x: Tensor,
        rope: Tensor,
        dtype: torch.dtype,
        cache: Cache | None = None,
        noise: Tensor | None = None,
    ) -> Tensor:
        if self.attn and self.attn_norm:
            x = x + drop(self.attn(self.attn_norm(x, cache).to(dtype), rope, cache), noise, 0)
        if self.conv and self.conv_norm:
            x = x + drop(self.conv(self.conv_norm(x, cache).to(dtype), cache), noise, 0)
        return x + drop(self.mlp(self.mlp_norm(x, cache).to(dtype)), noise, 1)


class Transformer(nn.Module):
    """Its weights come from `new_model` or `model_from_weights`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Embedding.from_pretrained(
            torch.empty(config.vocab_size, config.width), freeze=False
        )
        self.ngrams = NgramTables(config) if config.has_tables else None
        self.blocks = nn.ModuleList(Block(config, kind) for kind in config.layer_kinds)
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.lm_head = (
            None if config.tie_embeddings else nn.Linear(config.width, config.vocab_size, False)
        )

    @property
    def head(self) -> Tensor:
        """The output matrix, [V, C]."""
        weight: Tensor = (self.lm_head or self.embed).weight
        return weight

    def forward(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """Token ids [B, T] to logits [B, T, V]."""
        x = self.residual(ids, self.head.dtype, cache=cache)
        return F.linear(self.norm(x), self.head)

    def residual(
        self,
        ids: Tensor,
        dtype: torch.dtype,
        run_block: Callable[..., Tensor] = Block.forward,
        cache: Cache | None = None,
        noise: Tensor | None = None,
    ) -> Tensor:
        """The residual stream after the last block, [B, T, C]. `noise` is for dropout."""
        x: Tensor = self.embed(ids)
        if self.ngrams:
            x = x + self.ngrams(ids, cache)
        x = drop(x, noise, -1)
        rope = self._rope(cache.length if cache else 0, x)
        for layer, block in enumerate(self.blocks):
            own = None if noise is None else noise[:, 2 * layer : 2 * layer + 2].contiguous()
            x = run_block(block, x, rope, dtype, cache, own)
        if cache:
            cache.length += ids.size(1)
        return x

    def _rope(self, start: int, x: Tensor) -> Tensor:
        """Cosines and sines for x's positions, [2, T, D/2]."""
        size = self.config.head_dim
        frequencies = 1 / self.config.rope_theta ** (
            torch.arange(0, size, 2, device=x.device) / size
        )
        if scaling := self.config.rope_scaling:
            frequencies = frequencies / rope_stretch(frequencies, *scaling)
        angles = torch.arange(start, start + x.size(1), device=x.device)[:, None] * frequencies
        return torch.stack([angles.cos(), angles.sin()]).to(x.dtype)


def empty_model(config: ModelConfig) -> Transformer:
    """Names and shapes without memory, and without drawing from the global random state."""
    with torch.device("meta"):
        return Transformer(config)


def model_from_weights(config: ModelConfig, weights: dict[str, Tensor]) -> Transformer:
    model = empty_model(config)
    model.load_state_dict(weights, assign=True)
    return model


def new_model(config: ModelConfig, seed: int) -> Transformer:
    generator, model, weights = torch.Generator().manual_seed(seed), empty_model(config), {}
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.removesuffix(".weight"))
        if isinstance(owner, RMSNorm):
            weights[name] = torch.ones(parameter.shape)
        elif isinstance(owner, NgramTables):
            weights[name] = torch.zeros(parameter.shape)
        else:
            deviation = owner.init_std if isinstance(owner, Taps) else config.init_std
            weights[name] = torch.randn(parameter.shape, generator=generator) * deviation
    return model_from_weights(config, weights)


def with_new_tokens(weights: dict[str, Tensor], known: int, size: int) -> dict[str, Tensor]:
    """Tokens from `known` up to `size` start as the mean of the others, which disturbs no logit."""
    for name in {"embed.weight", "lm_head.weight"} & weights.keys() if size > known else ():
        table = weights[name]
        mean = table[:known].mean(0).expand(size - known, -1)
        weights[name] = torch.cat([table[:known], mean, table[size:]])
    return weights

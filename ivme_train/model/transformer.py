"""The İvme transformer: pre-RMSNorm, RoPE, SwiGLU, no biases.

Shapes: B sequences, T positions, C width, H heads, D head dimension, V vocabulary.
Weights and the residual stream are fp32. Matrix products run in the `dtype` that is passed in.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ivme_train.config.sections import ModelConfig
from ivme_train.model.attention import causal_attention


class KVCache:
    """One layer's keys and values so far, for generation."""

    def __init__(self) -> None:
        self.keys: Tensor | None = None
        self.values: Tensor | None = None

    @property
    def length(self) -> int:
        return 0 if self.keys is None else self.keys.size(2)

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.keys is not None and self.values is not None:
            k, v = torch.cat([self.keys, k], dim=2), torch.cat([self.values, v], dim=2)
        self.keys, self.values = k, v
        return k, v


def project(x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
    """Applies several layers as one product. They stay separate matrices for Muon."""
    weight = torch.cat([layer.weight.to(x.dtype) for layer in layers])
    return torch.split(F.linear(x, weight), [layer.out_features for layer in layers], dim=-1)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE, pairing dimension i with i + D/2 as transformers' Llama does."""
    (first, second), (cos, sin) = x.chunk(2, dim=-1), rope
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim, self.xsa = config.head_dim, config.xsa
        self.heads_per_key = config.heads // config.key_value_heads
        kv_width = config.key_value_heads * config.head_dim
        self.q = nn.Linear(config.width, config.width, bias=False)
        self.k = nn.Linear(config.width, kv_width, bias=False)
        self.v = nn.Linear(config.width, kv_width, bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)
        norm = RMSNorm if config.qk_norm else nn.Identity
        self.q_norm = norm(config.head_dim, config.norm_eps)
        self.k_norm = norm(config.head_dim, config.norm_eps)

    def forward(self, x: Tensor, rope: Tensor, cache: KVCache | None) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)  # [B, H, T, D]
            for part in project(x, self.q, self.k, self.v)
        )
        q = rotate(self.q_norm(q), rope).to(x.dtype)
        k = rotate(self.k_norm(k), rope).to(x.dtype)
        if cache is not None:
            k, v = cache.extend(k, v)
        if self.heads_per_key > 1:
            k, v = (part.repeat_interleave(self.heads_per_key, dim=1) for part in (k, v))
        y = causal_attention(q, k, v)
        if self.xsa:  # arXiv:2603.09078: remove what the token's own value already says
            own = F.normalize(v[:, :, -x.size(1) :].to(rope.dtype), dim=-1)
            y = (y - (y * own).sum(-1, keepdim=True) * own).to(x.dtype)
        return project(y.transpose(1, 2).flatten(2), self.out)[0]


class SwiGLU(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = nn.Linear(config.width, config.ffn, bias=False)
        self.up = nn.Linear(config.width, config.ffn, bias=False)
        self.down = nn.Linear(config.ffn, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, self.gate, self.up)
        return project(F.silu(gate) * up, self.down)[0]


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(config.width, config.norm_eps)
        self.attn = Attention(config)
        self.mlp_norm = RMSNorm(config.width, config.norm_eps)
        self.mlp = SwiGLU(config)

    def forward(
        self, x: Tensor, rope: Tensor, dtype: torch.dtype, cache: KVCache | None = None
    ) -> Tensor:
        x = x + self.attn(self.attn_norm(x).to(dtype), rope, cache)
        out: Tensor = x + self.mlp(self.mlp_norm(x).to(dtype))
        return out


class Transformer(nn.Module):
    """Its weights come from `new_model` or `model_from_weights`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Embedding.from_pretrained(
            torch.empty(config.vocab_size, config.width), freeze=False
        )
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.lm_head = (
            None if config.tie_embeddings else nn.Linear(config.width, config.vocab_size, False)
        )

    @property
    def head(self) -> Tensor:
        """The output matrix, [V, C]."""
        weight: Tensor = (self.lm_head or self.embed).weight
        return weight

    def forward(self, ids: Tensor, caches: list[KVCache] | None = None) -> Tensor:
        """Token ids [B, T] to logits [B, T, V]."""
        x = self.residual(ids, self.head.dtype, caches=caches)
        return F.linear(self.norm(x), self.head)

    def residual(
        self,
        ids: Tensor,
        dtype: torch.dtype,
        run_block: Callable[..., Tensor] = Block.forward,
        caches: list[KVCache] | None = None,
    ) -> Tensor:
        """The residual stream after the last block, [B, T, C]."""
        x: Tensor = self.embed(ids)
        rope = self._rope(caches[0].length if caches else 0, x)
        for layer, block in enumerate(self.blocks):
            x = run_block(block, x, rope, dtype, caches[layer] if caches else None)
        return x

    def _rope(self, start: int, x: Tensor) -> Tensor:
        """Cosines and sines for x's positions, [2, T, D/2]."""
        size = self.config.head_dim
        frequencies = 1 / self.config.rope_theta ** (
            torch.arange(0, size, 2, device=x.device) / size
        )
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
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, parameter in empty_model(config).named_parameters():
        if parameter.ndim == 1:
            weights[name] = torch.ones(parameter.shape)
        else:
            weights[name] = torch.randn(parameter.shape, generator=generator) * config.init_std
    return model_from_weights(config, weights)

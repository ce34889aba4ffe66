"""The İvme transformer: pre-RMSNorm, RoPE, SwiGLU, no biases. Options add to it or swap parts.

This is the model's one definition. Its size and FLOPs are counted from it, and an export that needs
modelling code gets this source. So it may import only torch, numpy and other files of this package.

Shapes: B sequences, T positions, C width, H heads, D head dimension, V vocabulary.
Weights and the residual stream are fp32. Matrix products run in the `dtype` that is passed in.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ivme_train.config.model import ModelConfig
from ivme_train.model.attention import causal_attention
from ivme_train.model.cache import Cache, shifted
from ivme_train.model.dropout import drop, dropout_keys, keys_that_drop_nothing
from ivme_train.model.ngrams import NgramTables
from ivme_train.model.protocol import Model

KERNEL_SIZE = 3  # of a convolution layer


class Transformer(Model):
    static_graph = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        table = torch.empty(config.vocab_size, config.width)
        self.embed = nn.Embedding.from_pretrained(table, freeze=False)
        self.ngrams = NgramTables(config) if config.has_tables else None
        self.blocks = nn.ModuleList(Block(config, kind) for kind in config.layer_kinds)
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.lm_head = None if config.tie_embeddings else linear(config.width, config.vocab_size)
        if cap := config.logit_softcap:  # as in Gemma 2 (arXiv:2408.00118)
            self.transform_logits = lambda logits: cap * torch.tanh(logits / cap)

    @property
    def head(self) -> Tensor:
        weight: Tensor = (self.lm_head or self.embed).weight
        return weight

    def forward(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """Token ids [B, T] to logits [B, T, V]."""
        self.warn_beyond_context(ids.size(1) + (cache.length if cache else 0))
        return self.logits(self.hidden_states(ids, cache=cache))

    def hidden_states(
        self, ids: Tensor, positions: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor:
        x = self.residual(ids, self.head.dtype, cache=cache, positions=positions)
        return self.norm.forward(x)

    def residual(
        self,
        ids: Tensor,
        dtype: torch.dtype,
        run_block: Callable[..., Tensor] | None = None,
        cache: Cache | None = None,
        positions: Tensor | None = None,
        keys: Tensor | None = None,
    ) -> Tensor:
        """The residual stream after the last block, [B, T, C]. `keys` are for dropout."""
        x: Tensor = self.embed(ids)
        if self.ngrams:
            x = x + self.ngrams(ids, positions, cache)
        x = drop(x, keys, -1)
        run: Callable[..., Tensor] = run_block or Block.forward
        rope = rope_table(self.config, cache.length if cache else 0, x)
        for layer, block in enumerate(self.blocks):
            own = None if keys is None else keys[:, 2 * layer : 2 * layer + 2].contiguous()
            x = run(block, x, rope, dtype, positions, cache, own)
        if cache:
            cache.length += ids.size(1)
        return x

    def step_inputs(self, seed: int, step: int, rows: range, seq_len: int) -> dict[str, Tensor]:
        if not self.config.dropout:
            return {}
        return {"keys": dropout_keys(self.config, seq_len, seed, step, rows)}

    def for_training(self, dtype: torch.dtype, compile: Any) -> Callable[..., Tensor]:
        """Compiles one block and not the whole model. Like layers share it, so that is quick."""
        run_block, run_norm = compile(Block.forward), compile(final_norm)

        def hidden_states(
            ids: Tensor, positions: Tensor | None = None, keys: Tensor | None = None
        ) -> Tensor:
            if self.config.dropout and keys is None:  # so that validation compiles nothing new
                keys = keys_that_drop_nothing(self.config, ids)
            x = self.residual(ids, dtype, run_block, None, positions, keys)
            hidden: Tensor = run_norm(self.norm, x, dtype)
            return hidden

        return hidden_states


class Block(nn.Module):
    """Attention (a), a convolution (c) or neither (m), and then the MLP."""

    def __init__(self, config: ModelConfig, kind: str) -> None:
        super().__init__()
        self.attn_norm = PreNorm(config) if kind == "a" else None
        self.attn = Attention(config) if kind == "a" else None
        self.conv_norm = PreNorm(config) if kind == "c" else None
        self.conv = GatedConvolution(config) if kind == "c" else None
        self.mlp_norm = PreNorm(config)
        self.mlp = MLP(config)

    def forward(
        self,
        x: Tensor,
        rope: Tensor,
        dtype: torch.dtype,
        positions: Tensor | None,
        cache: Cache | None,
        keys: Tensor | None,
    ) -> Tensor:
        if self.attn and self.attn_norm:
            normed = self.attn_norm(x, positions, cache).to(dtype)
            x = x + drop(self.attn(normed, rope, positions, cache), keys, 0)
        if self.conv and self.conv_norm:
            normed = self.conv_norm(x, positions, cache).to(dtype)
            x = x + drop(self.conv(normed, positions, cache), keys, 0)
        normed = self.mlp_norm(x, positions, cache).to(dtype)
        return x + drop(self.mlp(normed), keys, 1)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim, self.xsa, self.blocked = (
            config.head_dim,
            config.xsa,
            config.blocked_attention,
        )
        self.heads_per_key = config.heads // config.key_value_heads
        self.q = linear(config.width, config.heads * config.head_dim)
        self.k = linear(config.width, config.key_value_heads * config.head_dim)
        self.v = linear(config.width, config.key_value_heads * config.head_dim)
        self.out = linear(config.heads * config.head_dim, config.width)
        norm = RMSNorm if config.qk_norm else nn.Identity
        self.q_norm = norm(config.head_dim, config.norm_eps)
        self.k_norm = norm(config.head_dim, config.norm_eps)

    def forward(
        self, x: Tensor, rope: Tensor, positions: Tensor | None, cache: Cache | None
    ) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)  # [B, H, T, D]
            for part in project(x, self.q, self.k, self.v)
        )
        q = rotate(self.q_norm(q), rope).to(x.dtype)
        k = rotate(self.k_norm(k), rope).to(x.dtype)
        if cache is not None:
            k, v = cache.extend(self.k, k), cache.extend(self.v, v)
        if self.heads_per_key > 1:
            k, v = (part.repeat_interleave(self.heads_per_key, dim=1) for part in (k, v))
        y = causal_attention(q, k, v, positions, self.blocked)
        if self.xsa:  # arXiv:2603.09078: remove what the token's own value already says
            own = F.normalize(v[:, :, -x.size(1) :].to(rope.dtype), dim=-1)
            y = (y - (y * own).sum(-1, keepdim=True) * own).to(x.dtype)
        return project(y.transpose(1, 2).flatten(2), self.out)[0]


class MLP(nn.Module):
    """SwiGLU, or the squared ReLU of Primer (arXiv:2109.08668), which needs no gate."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = linear(config.width, config.ffn) if config.activation == "swiglu" else None
        self.up = linear(config.width, config.ffn)
        self.down = linear(config.ffn, config.width)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return project(F.relu(project(x, self.up)[0]).square(), self.down)[0]
        gate, up = project(x, self.gate, self.up)
        return project(F.silu(gate) * up, self.down)[0]


class GatedConvolution(nn.Module):
    """LFM2's stand-in for attention, which sees only the last few positions."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.in_gate = linear(config.width, config.width)
        self.out_gate = linear(config.width, config.width)
        self.value = linear(config.width, config.width)
        self.taps = DepthwiseConvolution(KERNEL_SIZE, config.width, init_std=0.5)
        self.out = linear(config.width, config.width)

    def forward(self, x: Tensor, positions: Tensor | None, cache: Cache | None) -> Tensor:
        in_gate, out_gate, value = project(x, self.in_gate, self.out_gate, self.value)
        y = out_gate * self.taps(in_gate * value, positions, cache)
        return project(y.to(x.dtype), self.out)[0]


class DepthwiseConvolution(nn.Module):
    """Each channel is a weighted sum of its own last few positions.

    Checkpoints and split rules know its weight as `taps`, [kernel size, 1, C], oldest first.
    """

    def __init__(self, kernel_size: int, width: int, init_std: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(kernel_size, 1, width))
        self.init_std = init_std

    def forward(self, x: Tensor, positions: Tensor | None, cache: Cache | None) -> Tensor:
        # The compiler fuses shifted sums with their neighbours, which it cannot do for conv1d.
        earlier = shifted(self, x, len(self.weight) - 1, positions, cache)
        total = self.weight[-1] * x
        for index, values in enumerate(earlier):
            total = total + self.weight[index] * values
        return total


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps)


class PreNorm(RMSNorm):
    """With `mixing`, a short convolution follows the norm.

    That is a Canon layer (Allen-Zhu, Physics of Language Models, part 4.1).
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.width, config.norm_eps)
        self.taps = DepthwiseConvolution(config.mixing, config.width, 0) if config.mixing else None

    def forward(
        self, x: Tensor, positions: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor:
        x = super().forward(x)
        return x if self.taps is None else x + self.taps(x, positions, cache)


def final_norm(norm: RMSNorm, x: Tensor, dtype: torch.dtype) -> Tensor:
    return norm.forward(x).to(dtype)


linear = functools.partial(nn.Linear, bias=False)


def project(x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
    """Applies several layers as one product. They stay separate matrices for Muon."""
    weight = torch.cat([layer.weight.to(x.dtype) for layer in layers])
    return torch.split(F.linear(x, weight), [layer.out_features for layer in layers], dim=-1)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE, pairing dimension i with i + D/2 as transformers' Llama does."""
    (first, second), (cos, sin) = x.chunk(2, dim=-1), rope
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def rope_table(config: ModelConfig, start: int, x: Tensor) -> Tensor:
    """Cosines and sines for x's positions, [2, T, D/2].

    Attention sees only differences of angles, so they need not restart with each packed sequence.
    """
    size = config.head_dim
    frequencies = 1 / config.rope_theta ** (torch.arange(0, size, 2, device=x.device) / size)
    if config.rope_scaling:
        frequencies = frequencies / rope_stretch(frequencies, *config.rope_scaling)
    angles = torch.arange(start, start + x.size(1), device=x.device)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()]).to(x.dtype)


def rope_stretch(
    frequencies: Tensor, factor: float, low: float, high: float, context: int
) -> Tensor:
    """Llama 3 slows the waves that turn fewer than `low` times in its first context by `factor`."""
    kept = ((frequencies * context / (2 * torch.pi) - low) / (high - low)).clamp(0, 1)
    return 1 / (kept + (1 - kept) / factor)


def first_weights(model: Transformer, generator: torch.Generator) -> dict[str, Tensor]:
    """Norms start at 1 and n-gram tables at 0. All else is normal, with its module's `init_std`."""
    weights = {}
    for name, parameter in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        if isinstance(module, RMSNorm):
            weights[name] = torch.ones(parameter.shape)
        elif isinstance(module, NgramTables):
            weights[name] = torch.zeros(parameter.shape)
        else:
            deviation = getattr(module, "init_std", model.config.init_std)
            weights[name] = torch.randn(parameter.shape, generator=generator) * deviation
    return weights

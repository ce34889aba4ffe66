"""The İvme transformer: a decoder with pre-RMSNorm, RoPE, SwiGLU and no biases.

This is the model's only definition. Its size and FLOPs are counted from it, and an export that
needs modelling code gets this source. So it may import only torch, numpy and other files of this
package.

Shapes: B sequences, T positions, C width, H heads, D head dimension, V vocabulary.
The weights and the residual stream are fp32. Matrix products run in the `dtype` that is passed in.

Three optional arguments pass through the layers:
    positions     [B, T], when a row holds several sequences. It restarts at 0 with each of them.
    cache         what the layers have seen of earlier positions, when generating.
    dropout_keys  the random numbers from which the dropout masks follow, when training.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ivme_train.config.model import ModelConfig
from ivme_train.model.attention import SMALLEST_FLEX_HEAD, Mask, attention_mask, causal_attention
from ivme_train.model.cache import Cache, shifted
from ivme_train.model.dropout import draw_keys, drop
from ivme_train.model.protocol import Model

KERNEL_SIZE = 3  # The number of positions that a convolution layer sees.


class Transformer(Model):
    """An embedding, a stack of blocks, a final norm and an output head.

    The constructor only gives the weights their shapes. `first_weights` gives them values.
    """

    static_graph = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        table = torch.empty(config.vocab_size, config.width)
        self.embed = nn.Embedding.from_pretrained(table, freeze=False)
        self.blocks = nn.ModuleList(Block(config, kind) for kind in config.layer_kinds)
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.lm_head = None if config.tie_embeddings else linear(config.width, config.vocab_size)
        cap = config.logit_softcap
        if cap:  # As in Gemma 2 (arXiv:2408.00118).
            self.transform_logits = lambda logits: cap * torch.tanh(logits / cap)

    @property
    def head(self) -> Tensor:
        """The output matrix [V, C], which is the embedding itself if the two are tied."""
        weight: Tensor = (self.lm_head or self.embed).weight
        return weight

    def forward(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """Return the logits [B, T, V] for token ids [B, T]."""
        self.warn_beyond_context(ids.size(1) + (cache.length if cache else 0))
        return self.logits(self.hidden_states(ids, cache=cache))

    def hidden_states(
        self, ids: Tensor, positions: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor:
        """Return what the head reads, [B, T, C]."""
        x = self.residual_stream(ids, self.head.dtype, run_block, positions, cache, None)
        return self.norm.forward(x)

    def residual_stream(
        self,
        ids: Tensor,
        dtype: torch.dtype,
        run: Callable[..., Tensor],
        positions: Tensor | None,
        cache: Cache | None,
        dropout_keys: Tensor | None,
    ) -> Tensor:
        """Return the last block's output, [B, T, C]. `run` is `run_block`, perhaps compiled."""
        x = drop(self.embeddings(ids, positions, cache), dropout_keys, index=-1)
        cached = cache.length if cache else 0
        rope = rope_table(self.config, cached, x)
        is_compiled = run is not run_block
        flex = is_compiled and x.is_cuda and self.config.head_dim >= SMALLEST_FLEX_HEAD
        mask = attention_mask(ids, cached, positions, dtype, flex)
        for layer, block in enumerate(self.blocks):
            block_keys = None
            if dropout_keys is not None:
                block_keys = dropout_keys[:, 2 * layer : 2 * layer + 2].contiguous()
            x = run(block, x, rope, mask, dtype, positions, cache, block_keys)
        if cache:
            cache.length += ids.size(1)
        return x

    def embeddings(self, ids: Tensor, positions: Tensor | None, cache: Cache | None) -> Tensor:
        """Return the first block's input, [B, T, C]. A subclass may add to it."""
        x: Tensor = self.embed(ids)
        return x

    def first_weights(self, generator: torch.Generator) -> dict[str, Tensor]:
        """Return the weights that training starts from: 1 for the norms, and normal elsewhere."""
        weights = {}
        for name, parameter in self.named_parameters():
            module = self.get_submodule(name.rpartition(".")[0])
            if isinstance(module, RMSNorm):
                weights[name] = torch.ones(parameter.shape)
            else:
                deviation = getattr(module, "init_std", self.config.init_std)
                weights[name] = torch.randn(parameter.shape, generator=generator) * deviation
        return weights

    def step_inputs(self, seed: int, step: int, rows: range, seq_len: int) -> dict[str, Tensor]:
        """Return the dropout keys for these rows of a training step, if there is dropout."""
        if not self.config.dropout:
            return {}
        return {"dropout_keys": draw_keys(self.config, seq_len, seed, step, rows)}

    def for_training(self, dtype: torch.dtype, compile: Any) -> Callable[..., Tensor]:
        """Return a version of `hidden_states` that has dropout and multiplies in `dtype`.

        It compiles one block and not the whole model. All layers of a kind share that code, so
        compiling takes no longer for a deep model.
        """
        compiled_block, compiled_norm = compile(run_block), compile(run_norm)

        def hidden_states(
            ids: Tensor, positions: Tensor | None = None, dropout_keys: Tensor | None = None
        ) -> Tensor:
            x = self.residual_stream(ids, dtype, compiled_block, positions, None, dropout_keys)
            hidden: Tensor = compiled_norm(self.norm, x, dtype)
            return hidden

        return hidden_states


def run_block(block: Block, *inputs: Any) -> Tensor:
    """Apply a block. As a plain function, it can be compiled once for all the blocks."""
    return block.forward(*inputs)


def run_norm(norm: RMSNorm, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Apply the final norm and cast its output, which the compiler fuses into one pass."""
    return norm.forward(x).to(dtype)


class Block(nn.Module):
    """One layer: attention (kind "a") or a convolution (kind "c"), and then the MLP."""

    def __init__(self, config: ModelConfig, kind: str) -> None:
        super().__init__()
        self.kind = kind
        if kind == "a":
            self.attn_norm = RMSNorm(config.width, config.norm_eps)
            self.attn = Attention(config)
        else:
            self.conv_norm = RMSNorm(config.width, config.norm_eps)
            self.conv = GatedConvolution(config)
        self.mlp_norm = RMSNorm(config.width, config.norm_eps)
        self.mlp = MLP(config)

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
            mixed = self.attn(self.attn_norm(x).to(dtype), rope, mask, cache)
        else:
            mixed = self.conv(self.conv_norm(x).to(dtype), positions, cache)
        x = x + drop(mixed, dropout_keys, index=0)
        return x + drop(self.mlp(self.mlp_norm(x).to(dtype)), dropout_keys, index=1)


class Attention(nn.Module):
    """Causal self-attention with RoPE. Several query heads may share one key and value head."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.xsa = config.xsa
        self.q = linear(config.width, config.heads * config.head_dim)
        self.k = linear(config.width, config.key_value_heads * config.head_dim)
        self.v = linear(config.width, config.key_value_heads * config.head_dim)
        self.out = linear(config.heads * config.head_dim, config.width)
        norm = RMSNorm if config.qk_norm else nn.Identity
        self.q_norm = norm(config.head_dim, config.norm_eps)
        self.k_norm = norm(config.head_dim, config.norm_eps)

    def forward(self, x: Tensor, rope: Tensor, mask: Mask, cache: Cache | None) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)  # [B, H, T, D]
            for part in project_together(x, self.q, self.k, self.v)
        )
        q = rotate(self.q_norm(q), rope).to(x.dtype)
        k = rotate(self.k_norm(k), rope).to(x.dtype)
        if cache is not None:
            k = cache.extend(self.k, k)
            v = cache.extend(self.v, v)
        y = causal_attention(q, k, v, mask)
        if self.xsa:
            # Exclusive self-attention (arXiv:2603.09078) removes the part of the output that
            # points along the token's own value.
            own_value = F.normalize(v[:, :, None, -x.size(1) :].to(rope.dtype), dim=-1)
            y = y.unflatten(1, (v.size(1), -1))  # [B, key heads, heads for each, T, D]
            y = (y - (y * own_value).sum(-1, keepdim=True) * own_value).flatten(1, 2).to(x.dtype)
        return project(y.transpose(1, 2).flatten(2), self.out)


class MLP(nn.Module):
    """The SwiGLU feed-forward layer: down(silu(gate(x)) * up(x))."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = linear(config.width, config.ffn)
        self.up = linear(config.width, config.ffn)
        self.down = linear(config.ffn, config.width)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project_together(x, self.gate, self.up)
        return project(F.silu(gate) * up, self.down)


class GatedConvolution(nn.Module):
    """LFM2's cheap replacement for attention, which sees only the last few positions."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.in_gate = linear(config.width, config.width)
        self.out_gate = linear(config.width, config.width)
        self.value = linear(config.width, config.width)
        self.taps = DepthwiseConvolution(KERNEL_SIZE, config.width, init_std=0.5)
        self.out = linear(config.width, config.width)

    def forward(self, x: Tensor, positions: Tensor | None, cache: Cache | None) -> Tensor:
        in_gate, out_gate, value = project_together(x, self.in_gate, self.out_gate, self.value)
        y = out_gate * self.taps(in_gate * value, positions, cache)
        return project(y.to(x.dtype), self.out)


class DepthwiseConvolution(nn.Module):
    """Replaces each channel with a weighted sum of its own last few positions.

    The weight is [kernel size, 1, C], with the oldest position first.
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
    """Scales each vector to a root mean square of 1, in fp32, and applies a learned gain."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps)


def linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a linear layer without a bias."""
    return nn.Linear(inputs, outputs, bias=False)


def project(x: Tensor, layer: nn.Linear) -> Tensor:
    """Apply a linear layer in the precision of x."""
    return F.linear(x, layer.weight.to(x.dtype))


def project_together(x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
    """Apply several linear layers as one matrix product, and return each one's output.

    The layers keep separate weights, so that Muon orthogonalises each on its own.
    """
    weight = torch.cat([layer.weight.to(x.dtype) for layer in layers])
    return torch.split(F.linear(x, weight), [layer.out_features for layer in layers], dim=-1)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Apply RoPE to x [B, H, T, D]. Dimension i pairs with i + D/2, as in transformers' Llama."""
    first, second = x.chunk(2, dim=-1)
    cos, sin = rope
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def rope_table(config: ModelConfig, start: int, x: Tensor) -> Tensor:
    """Return the cosines and sines [2, T, D/2] for x, whose first position is `start`.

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
    """Return the factor by which Llama 3's RoPE scaling slows each frequency.

    Waves that turn fewer than `low` times in the original context are slowed by `factor`, those
    that turn more than `high` times are left alone, and the ones between are blended.
    """
    turns = frequencies * context / (2 * torch.pi)
    unchanged_share = ((turns - low) / (high - low)).clamp(0, 1)
    return 1 / (unchanged_share + (1 - unchanged_share) / factor)

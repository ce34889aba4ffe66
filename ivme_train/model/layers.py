"""The parts of a block. Shapes: B sequences, T positions, C width, H heads, D head dimension."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ivme_train.config.model import ModelConfig
from ivme_train.model.attention import causal_attention
from ivme_train.model.cache import Cache, with_past
from ivme_train.model.size import CONVOLUTION_TAPS


def project(x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
    """Applies several layers as one product. They stay separate matrices for Muon."""
    weight = torch.cat([layer.weight.to(x.dtype) for layer in layers])
    return torch.split(F.linear(x, weight), [layer.out_features for layer in layers], dim=-1)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE, pairing dimension i with i + D/2 as transformers' Llama does."""
    (first, second), (cos, sin) = x.chunk(2, dim=-1), rope
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def rope_stretch(
    frequencies: Tensor, factor: float, low: float, high: float, context: int
) -> Tensor:
    """Llama 3 slows the waves that turn fewer than `low` times in its first context by `factor`."""
    kept = ((frequencies * context / (2 * torch.pi) - low) / (high - low)).clamp(0, 1)
    return 1 / (kept + (1 - kept) / factor)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps)


class Taps(nn.Module):
    """A causal depthwise convolution: each channel sums its last few positions, oldest first."""

    def __init__(self, count: int, width: int, init_std: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, 1, width))
        self.init_std = init_std

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        count, time = len(self.weight), x.size(1)
        past = with_past(self, x, count - 1, cache)
        # The compiler fuses shifted sums with their neighbours, which it cannot do for conv1d.
        total = self.weight[-1] * x
        for tap in range(count - 1):
            total = total + self.weight[tap] * past[:, tap : tap + time]
        return total


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim, self.xsa = config.head_dim, config.xsa
        self.heads_per_key = config.heads // config.key_value_heads
        q_width, kv_width = (n * config.head_dim for n in (config.heads, config.key_value_heads))
        self.q = nn.Linear(config.width, q_width, bias=False)
        self.k = nn.Linear(config.width, kv_width, bias=False)
        self.v = nn.Linear(config.width, kv_width, bias=False)
        self.out = nn.Linear(q_width, config.width, bias=False)
        norm = RMSNorm if config.qk_norm else nn.Identity
        self.q_norm = norm(config.head_dim, config.norm_eps)
        self.k_norm = norm(config.head_dim, config.norm_eps)

    def forward(self, x: Tensor, rope: Tensor, cache: Cache | None) -> Tensor:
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
        y = causal_attention(q, k, v)
        if self.xsa:  # arXiv:2603.09078: remove what the token's own value already says
            own = F.normalize(v[:, :, -x.size(1) :].to(rope.dtype), dim=-1)
            y = (y - (y * own).sum(-1, keepdim=True) * own).to(x.dtype)
        return project(y.transpose(1, 2).flatten(2), self.out)[0]


class GatedConvolution(nn.Module):
    """LFM2's stand-in for attention, which sees only the last few positions."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.in_gate = nn.Linear(config.width, config.width, bias=False)
        self.out_gate = nn.Linear(config.width, config.width, bias=False)
        self.value = nn.Linear(config.width, config.width, bias=False)
        self.taps = Taps(CONVOLUTION_TAPS, config.width, init_std=0.5)
        self.out = nn.Linear(config.width, config.width, bias=False)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        in_gate, out_gate, value = project(x, self.in_gate, self.out_gate, self.value)
        y = out_gate * self.taps(in_gate * value, cache)
        return project(y.to(x.dtype), self.out)[0]


class MLP(nn.Module):
    """SwiGLU, or the squared ReLU of Primer (arXiv:2109.08668), which needs no gate."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        gated = config.activation == "swiglu"
        self.gate = nn.Linear(config.width, config.ffn, bias=False) if gated else None
        self.up = nn.Linear(config.width, config.ffn, bias=False)
        self.down = nn.Linear(config.ffn, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return project(F.relu(project(x, self.up)[0]).square(), self.down)[0]
        gate, up = project(x, self.gate, self.up)
        return project(F.silu(gate) * up, self.down)[0]

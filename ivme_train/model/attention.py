"""Causal attention over [batch, heads, time, head_dim] tensors."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# More blocks skip more masked work, but make smaller products and take longer to compile.
QUERY_BLOCKS = 4
SMALLEST_BLOCK = 64
# Blocked attention keeps its weights for the backward pass, and they grow with the square of the
# length. Beyond this length, torch's fused kernel is faster too.
MAX_BLOCKED_TIME = 1024


def causal_attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None) -> Tensor:
    """Return attention's output, computed in the fastest way for the device and the length.

    The queries are the last positions of the keys, which may begin with cached ones.
    """
    queries, keys = q.size(2), k.size(2)
    if queries < keys or positions is not None:
        mask = _visible(queries, keys, q.device, positions)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
    if q.is_cpu and keys <= MAX_BLOCKED_TIME:
        out: Tensor = BlockedAttention.apply(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
        return out.view(q.shape)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def _visible(
    queries: int, keys: int, device: torch.device, positions: Tensor | None = None
) -> Tensor:
    """Return which keys each query sees: those from the start of its sequence up to its own."""
    key_index = torch.arange(keys, device=device)
    query_index = key_index[keys - queries :, None]
    if positions is None:
        return query_index >= key_index
    distance = query_index - key_index
    return (distance >= 0) & (distance <= positions[:, None, :, None])


def _blocks(time: int) -> list[slice]:
    """Divide the positions into consecutive blocks of queries."""
    size = max(SMALLEST_BLOCK, math.ceil(time / QUERY_BLOCKS))
    return [slice(start, min(start + size, time)) for start in range(0, time, size)]


class BlockedAttention(torch.autograd.Function):
    """Causal attention on [batch * heads, time, head_dim], as plain matrix products.

    On a CPU these are faster than torch's fused kernel, above all in bf16. Each block of queries
    meets only the keys up to its own end, which skips most of the work that the mask would discard.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q = q * q.size(-1) ** -0.5
        weights, outputs = [], []
        for rows in _blocks(q.size(1)):
            scores = q[:, rows] @ k[:, : rows.stop].mT
            visible = _visible(scores.size(1), rows.stop, q.device)
            weights.append(torch.where(visible, scores, -torch.inf).softmax(-1))
            outputs.append(weights[-1] @ v[:, : rows.stop])
        out = torch.cat(outputs, dim=1)
        ctx.save_for_backward(q, k, v, out, *weights)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        q, k, v, out, *weights = ctx.saved_tensors
        # Softmax's backward pass needs sum(weight * d_weight) for each query. That is out . d_out.
        mean = (out.float() * d_out.float()).sum(-1, keepdim=True)
        blocks = _blocks(q.size(1))
        d_q, d_k, d_v = [], [], []
        for rows, weight in zip(blocks, weights, strict=True):
            d_weight = d_out[:, rows] @ v[:, : rows.stop].mT
            d_scores = (weight * (d_weight - mean[:, rows])).to(q.dtype)
            d_q.append(d_scores @ k[:, : rows.stop])
            d_k.append(d_scores.mT @ q[:, rows])
            d_v.append(weight.mT @ d_out[:, rows])

        def summed(parts: list[Tensor]) -> Tensor:
            """Sum what each block of keys gets from its own block of queries and the later ones."""
            shares = [[part[:, rows] for part in parts[i:]] for i, rows in enumerate(blocks)]
            return torch.cat([functools.reduce(torch.add, terms) for terms in shares], dim=1)

        return torch.cat(d_q, dim=1) * q.size(-1) ** -0.5, summed(d_k), summed(d_v)

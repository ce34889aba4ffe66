"""Causal attention, computed in the fastest way for the device and the length.

Queries are [B, H, T, D]. Keys and values may have fewer heads, each of which then serves several
consecutive query heads (grouped-query attention).
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Which keys each query sees: None for all up to its own, a tensor that is added to the scores, or
# FlexAttention's BlockMask. That module is slow to import, so it is imported where it is used.
Mask = Any

# More blocks skip more masked work, but make smaller products and take longer to compile.
QUERY_BLOCKS = 4
SMALLEST_BLOCK = 64
# Blocked attention keeps its weights for the backward pass, and they grow with the square of the
# length. Beyond this length, torch's fused kernel is faster too.
MAX_BLOCKED_TIME = 1024
SMALLEST_FLEX_HEAD = 16  # FlexAttention has no kernel for a smaller head dimension.


def attention_mask(
    ids: Tensor, cached: int, positions: Tensor | None, dtype: torch.dtype, flex: bool
) -> Mask:
    """Return the mask that all layers share, for `ids` [B, T] that follow `cached` earlier tokens.

    With `flex`, packed sequences get FlexAttention's block mask, whose kernel skips the pairs of
    different sequences. It is fast only when it is compiled for a CUDA GPU.
    """
    batch, time = ids.shape
    if positions is None and not cached:
        return None
    if positions is not None and flex and not cached:
        from torch.nn.attention.flex_attention import create_block_mask

        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query - key <= positions[row, query])

        return create_block_mask(sees, batch, None, time, time, device=ids.device)
    # torch would convert a mask of booleans in every layer, and keep each copy for backward.
    visible = _visible(time, cached + time, ids.device, positions)
    return torch.where(visible, 0.0, -torch.inf).to(dtype)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    """Return attention's output [B, H, T, D]. The keys may begin with cached ones."""
    is_grouped = k.size(1) < q.size(1)
    if not (mask is None or isinstance(mask, Tensor)):
        from torch.nn.attention.flex_attention import flex_attention

        out: Tensor = flex_attention(q, k, v, block_mask=mask, enable_gqa=is_grouped)  # type: ignore[assignment]
        return out
    if q.is_cpu and q.size(2) == k.size(2) <= MAX_BLOCKED_TIME:
        out = BlockedAttention.apply(q, k, v, mask)
        return out
    if is_grouped and q.is_cuda and (mask is not None or q.dtype == torch.float32):
        # Of CUDA's fused kernels only flash attention shares keys, and it takes no mask and no
        # fp32. A copy of the keys costs less than the unfused kernel that torch would pick.
        k = k.repeat_interleave(q.size(1) // k.size(1), dim=1)
        v = v.repeat_interleave(q.size(1) // v.size(1), dim=1)
        is_grouped = False
    return F.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=mask is None, enable_gqa=is_grouped
    )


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
    """Causal attention as plain matrix products.

    On a CPU these are faster than torch's fused kernel, above all in bf16. Each block of queries
    meets only the keys up to its own end, which skips most of the work that the mask would discard.
    The queries of all heads that share a key head are rows of one product.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        batch, heads, time, head_dim = q.shape
        k, v = k.flatten(0, 1), v.flatten(0, 1)
        q = (q * head_dim**-0.5).reshape(len(k), -1, time, head_dim)  # [B * key heads, group, T, D]
        weights, outputs = [], []
        for rows in _blocks(time):
            scores = _rows(q, rows) @ k[:, : rows.stop].mT
            by_head = scores.view(batch, heads, -1, rows.stop)
            if mask is None:
                visible = _visible(by_head.size(2), rows.stop, q.device)
                by_head = torch.where(visible, by_head, -torch.inf)
            else:
                by_head = by_head + mask[:, :, rows, : rows.stop]
            weights.append(by_head.softmax(-1).view(scores.shape))
            outputs.append((weights[-1] @ v[:, : rows.stop]).view(batch, heads, -1, head_dim))
        out = torch.cat(outputs, dim=2)
        ctx.save_for_backward(q, k, v, out, *weights)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        q, k, v, out, *weights = ctx.saved_tensors
        batch, heads, time, head_dim = out.shape
        d_out = d_out.reshape(q.shape)
        # Softmax's backward pass needs sum(weight * d_weight) for each query. That is out . d_out.
        mean = (out.view(q.shape).float() * d_out.float()).sum(-1, keepdim=True)
        blocks = _blocks(time)
        d_q, d_k, d_v = [], [], []
        for rows, weight in zip(blocks, weights, strict=True):
            d_rows = _rows(d_out, rows)
            d_weight = d_rows @ v[:, : rows.stop].mT
            d_scores = (weight * (d_weight - _rows(mean, rows))).to(q.dtype)
            d_q.append((d_scores @ k[:, : rows.stop]).view(batch, heads, -1, head_dim))
            d_k.append(d_scores.mT @ _rows(q, rows))
            d_v.append(weight.mT @ d_rows)

        def summed(parts: list[Tensor]) -> Tensor:
            """Sum what each block of keys gets from its own block of queries and the later ones."""
            shares = [[part[:, rows] for part in parts[i:]] for i, rows in enumerate(blocks)]
            total = torch.cat([functools.reduce(torch.add, terms) for terms in shares], dim=1)
            return total.view(batch, -1, time, head_dim)

        return torch.cat(d_q, dim=2) * head_dim**-0.5, summed(d_k), summed(d_v), None


def _rows(x: Tensor, rows: slice) -> Tensor:
    """Return these positions of x [N, group, T, D] for all heads of a group, as one matrix."""
    return x[:, :, rows].flatten(1, 2)

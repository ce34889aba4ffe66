"""The kernels of runtime/kernels.cpp, as operations that autograd can follow.

Shapes: B sequences, T positions, C width, H heads, D head dimension.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ivme_train.runtime.kernels import GROUP_ROWS, call

QUERY_BLOCK = 128  # Each block of queries meets only the keys up to its own end.


def _sums_by_group(rows: int, shape: tuple[int, ...]) -> Tensor:
    """Return the zeros into which a kernel sums a weight's gradient, for each group of rows."""
    return torch.zeros(math.ceil(rows / GROUP_ROWS), *shape)


class AddAndNorm(torch.autograd.Function):
    """Returns x + dropout(branch) in fp32, and its RMSNorm in the precision of `branch`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor, keys: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        batch, time, width = x.shape
        total = torch.empty_like(x)
        normed = torch.empty_like(branch)
        inverse_rms = x.new_empty(batch, time)
        sizes = (batch * time, time, width, float(eps))
        outputs = (total, normed, inverse_rms)
        call("add_and_norm", branch.dtype, *sizes, x, branch, keys, weight, *outputs)
        ctx.save_for_backward(total, inverse_rms, keys, weight)
        return total, normed

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        batch, time, width = d_total.shape
        d_x = d_total.new_empty(d_total.shape)
        d_branch = d_normed.new_empty(d_total.shape)
        d_weight = _sums_by_group(batch * time, (width,))
        inputs = (*ctx.saved_tensors, d_total.contiguous(), d_normed.contiguous())
        sizes = (batch * time, time, width)
        call("add_and_norm_backward", d_normed.dtype, *sizes, *inputs, d_x, d_branch, d_weight)
        return d_x, d_branch, None, d_weight.sum(0), None


class SwiGLU(torch.autograd.Function):
    """Returns silu(gate) * up, where `both` holds the two side by side."""

    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        batch, time, width = both.shape
        out = both.new_empty(batch, time, width // 2)
        call("swiglu", both.dtype, batch * time, width // 2, both, out)
        ctx.save_for_backward(both)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:  # type: ignore[override]
        (both,) = ctx.saved_tensors
        batch, time, width = d_out.shape
        d_both = torch.empty_like(both)
        call("swiglu_backward", both.dtype, batch * time, width, both, d_out.contiguous(), d_both)
        return d_both


class GatedConvolution(torch.autograd.Function):
    """Returns out_gate * taps(in_gate * value), where `parts` holds the three side by side."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, taps: Tensor) -> Tensor:
        batch, time, width = parts.shape
        out = parts.new_empty(batch, time, width // 3)
        call("gated_convolution", parts.dtype, batch * time, time, width // 3, parts, taps, out)
        ctx.save_for_backward(parts, taps)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        parts, taps = ctx.saved_tensors
        batch, time, width = d_out.shape
        d_parts = torch.empty_like(parts)
        d_taps = _sums_by_group(batch * time, taps.shape)
        inputs = (batch * time, time, width, parts, taps, d_out.contiguous())
        call("gated_convolution_backward", parts.dtype, *inputs, d_parts, d_taps)
        return d_parts, d_taps.sum(0)


class NormAndRotate(torch.autograd.Function):
    """Takes queries or keys [B, T, H, D] through QK-norm, if it has a weight, and RoPE.

    The result is [B, H, T, D].
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float, rope: Tensor) -> Tensor:
        x = x.contiguous()
        batch, time, heads, size = x.shape
        out = x.new_empty(batch, heads, time, size)
        inverse_rms = torch.empty(batch, time, heads)
        sizes = (batch * time, time, heads, size, float(eps))
        call("norm_and_rotate", x.dtype, *sizes, x, weight, rope, out, inverse_rms)
        ctx.save_for_backward(x, weight, rope, inverse_rms)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, rope, inverse_rms = ctx.saved_tensors
        batch, time, heads, size = x.shape
        d_x = torch.empty_like(x)
        d_weight = _sums_by_group(batch * time, (size,))
        inputs = (batch * time, time, heads, size, x, weight, rope, inverse_rms, d_out.contiguous())
        call("norm_and_rotate_backward", x.dtype, *inputs, d_x, d_weight)
        return d_x, None if weight is None else d_weight.sum(0), None, None


class CausalAttention(torch.autograd.Function):
    """Causal attention on [B * H, T, D], as matrix products round a fused softmax."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        count, time, size = q.shape
        weights, outputs = [], []
        for start in range(0, time, QUERY_BLOCK):
            stop = min(start + QUERY_BLOCK, time)
            scores = q[:, start:stop] @ k[:, :stop].mT
            queries = stop - start
            call("causal_softmax", q.dtype, count * queries, queries, stop, size**-0.5, scores)
            weights.append(scores)
            outputs.append(scores @ v[:, :stop])
        ctx.save_for_backward(q, k, v, *weights)
        return torch.cat(outputs, dim=1)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        q, k, v, *weights = ctx.saved_tensors
        d_q, d_k, d_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for weight in weights:
            count, queries, stop = weight.shape
            rows = slice(stop - queries, stop)
            d_scores = d_out[:, rows] @ v[:, :stop].mT
            scale = q.size(2) ** -0.5
            call("softmax_backward", q.dtype, count * queries, stop, scale, weight, d_scores)
            d_q[:, rows] = d_scores @ k[:, :stop]
            d_k[:, :stop] += d_scores.mT @ q[:, rows]
            d_v[:, :stop] += weight.mT @ d_out[:, rows]
        return d_q, d_k, d_v


def cross_entropy(
    hidden: Tensor,  # [N, C]
    head: Tensor,  # [K, C]
    d_head: Tensor,
    offsets: Tensor,  # added to the logits, [K]
    targets: Tensor,  # rows of `head`, [N, M]
    weights: Tensor,  # of the targets, [N, M]
) -> tuple[Tensor, Tensor]:
    """Return each first target's loss and the gradient of `hidden`. Add the head's to `d_head`."""
    logits = hidden @ head.T
    rows, size = logits.shape
    targets = targets.clamp(0, size - 1)  # The kernel writes at these places.
    inputs = (rows, size, targets.size(1), offsets.contiguous(), targets.contiguous())
    scratch = torch.empty(torch.get_num_threads(), size)
    losses = torch.empty(rows)
    call("cross_entropy", logits.dtype, *inputs, weights.contiguous(), logits, scratch, losses)
    d_logits = logits  # which the kernel has overwritten
    d_head += d_logits.T @ hidden
    return losses, d_logits @ head


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of each row of `logits` [N, V] for its target [N]."""
    rows, size = logits.shape
    chosen = logits.gather(1, targets[:, None])[:, 0]
    log_totals = torch.empty(rows)
    call("log_sum_exp", logits.dtype, rows, size, logits.contiguous(), log_totals)
    return log_totals - chosen

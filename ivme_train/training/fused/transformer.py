"""The forward pass of model/transformer.py, put together from the fused operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ivme_train.model.attention import MAX_BLOCKED_TIME
from ivme_train.model.dropout import drop
from ivme_train.model.protocol import Model
from ivme_train.model.transformer import Attention, Transformer, project, rope_table
from ivme_train.runtime.compiler import eager
from ivme_train.training.fused import operations


def fused_forward(model: Model, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Return what `model.for_training` does, on the kernels wherever they apply.

    They do not apply to another class of model, or to rows that hold several sequences.
    """
    plain = model.for_training(dtype, eager)
    if type(model) is not Transformer:
        return plain

    def forward(ids: Tensor, **inputs: Tensor) -> Tensor:
        if "positions" in inputs:
            return plain(ids, **inputs)
        return _hidden_states(model, dtype, ids, **inputs)

    return forward


def _hidden_states(
    model: Transformer, dtype: torch.dtype, ids: Tensor, dropout_keys: Tensor | None = None
) -> Tensor:
    """Run the blocks. Each branch joins the residual stream in the kernel of the next norm."""

    def add_and_norm(x: Tensor, branch: Tensor, mask: int, norm: Any) -> tuple[Tensor, Tensor]:
        keys = None if dropout_keys is None else dropout_keys[:, mask].contiguous()
        total, normed = operations.AddAndNorm.apply(x, branch, keys, norm.weight, norm.eps)
        return total, normed

    x = drop(model.embed(ids), dropout_keys, -1)
    branch = torch.zeros_like(x, dtype=dtype)  # Nothing joins the stream before the first norm.
    rope = rope_table(model.config, 0, x).contiguous()
    block: Any
    for layer, block in enumerate(model.blocks):
        if block.kind == "a":
            x, normed = add_and_norm(x, branch, 2 * layer - 1, block.attn_norm)
            branch = _attention(block.attn, normed, rope)
        else:
            x, normed = add_and_norm(x, branch, 2 * layer - 1, block.conv_norm)
            conv = block.conv
            parts = _side_by_side(normed, conv.in_gate, conv.out_gate, conv.value)
            branch = project(operations.GatedConvolution.apply(parts, conv.taps.weight), conv.out)
        x, normed = add_and_norm(x, branch, 2 * layer, block.mlp_norm)
        both = _side_by_side(normed, block.mlp.gate, block.mlp.up)
        branch = project(operations.SwiGLU.apply(both), block.mlp.down)
    return add_and_norm(x, branch, 2 * len(model.blocks) - 1, model.norm)[1]


def _attention(attention: Attention, x: Tensor, rope: Tensor) -> Tensor:
    """Do what `Attention.forward` does for whole sequences."""

    def heads(layer: nn.Linear) -> Tensor:
        return project(x, layer).view(*x.shape[:2], -1, attention.head_dim)  # [B, T, H, D]

    def rotated(layer: nn.Linear, norm: nn.Module) -> Tensor:
        weight, eps = getattr(norm, "weight", None), getattr(norm, "eps", 0.0)
        result: Tensor = operations.NormAndRotate.apply(heads(layer), weight, eps, rope)
        return result

    q = rotated(attention.q, attention.q_norm)
    k = rotated(attention.k, attention.k_norm)
    v = heads(attention.v).transpose(1, 2).contiguous()
    if k.size(1) < q.size(1):
        k, v = (part.repeat_interleave(q.size(1) // part.size(1), dim=1) for part in (k, v))
    if x.size(1) <= MAX_BLOCKED_TIME:
        y = operations.CausalAttention.apply(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
        y = y.view(q.shape)
    else:
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    if attention.xsa:
        own_value = F.normalize(v.float(), dim=-1)
        y = (y - (y * own_value).sum(-1, keepdim=True) * own_value).to(x.dtype)
    return project(y.transpose(1, 2).flatten(2), attention.out)


def _side_by_side(x: Tensor, *layers: nn.Linear) -> Tensor:
    """Apply several linear layers as one product, and leave their outputs in one tensor."""
    return F.linear(x, torch.cat([layer.weight.to(x.dtype) for layer in layers]))

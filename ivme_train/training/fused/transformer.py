"""The passes of model/transformer.py, with one kernel for each branch of the residual stream."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ivme_train.config.model import ModelConfig
from ivme_train.model.dropout import drop
from ivme_train.model.protocol import Model
from ivme_train.model.transformer import Transformer, rope_table
from ivme_train.runtime.compiler import eager
from ivme_train.runtime.kernels import call
from ivme_train.training.fused.gradients import dense_gradient, table_gradient


@dataclass(frozen=True)
class Branch:
    """Attention, a convolution or an MLP with its norm, as runtime/cpp/branch.h takes it."""

    kind: str
    weights: list[Tensor | None]  # the norm, the last layer, three first layers and two more
    sizes: list[int]  # the outputs of the first layers, and the inputs of the last

    @classmethod
    def of(cls, kind: str, norm: Any, first: list[Any], last: Any, more: list[Any]) -> Branch:
        """Return the branch with these modules. One that is None or has no weight is absent."""
        weights = [getattr(module, "weight", None) for module in (norm, last, *first, *more)]
        sizes = [layer.out_features if layer else 0 for layer in first]
        return cls(kind, weights, [*sizes, last.in_features])

    def shape(self, config: ModelConfig, x: Tensor) -> array[int]:
        """Return the fields of the kernels' `Branch`, for the input x [B, T, C]."""
        xsa = config.xsa and self.kind == "a"
        return array("q", [ord(self.kind), *x.shape, *self.sizes, config.head_dim, xsa])


def fused_forward(model: Model, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Return what `model.for_training` does, on the kernels unless the model has another class."""
    if type(model) is not Transformer:
        return model.for_training(dtype, eager)
    branches = [branch for block in model.blocks for branch in _branches(block)]

    def forward(
        ids: Tensor, positions: Tensor | None = None, dropout_keys: Tensor | None = None
    ) -> Tensor:
        # The backward pass runs only if some input needs a gradient, whatever is frozen.
        anchor = torch.empty(0, requires_grad=True) if torch.is_grad_enabled() else None
        arguments = (model, branches, dtype, ids, positions, dropout_keys)
        hidden: Tensor = _HiddenStates.apply(model.embed.weight, anchor, *arguments)
        return hidden

    return forward


def _branches(block: Any) -> list[Branch]:
    if block.kind == "a":
        own = block.attn
        layers, more = [own.q, own.k, own.v], [own.q_norm, own.k_norm]
        mixer = Branch.of("a", block.attn_norm, layers, own.out, more)
    else:
        own = block.conv
        layers, more = [own.in_gate, own.out_gate, own.value], [own.taps, None]
        mixer = Branch.of("c", block.conv_norm, layers, own.out, more)
    mlp = block.mlp
    return [mixer, Branch.of("m", block.mlp_norm, [mlp.gate, mlp.up, None], mlp.down, [None, None])]


@functools.lru_cache(maxsize=4)
def _rope(config: ModelConfig, time: int) -> Tensor:
    return rope_table(config, 0, torch.empty(0, time)).contiguous()


class _HiddenStates(torch.autograd.Function):
    """The kernels add the body's gradients themselves. Only the embedding's goes by autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        table: Tensor,
        anchor: Tensor | None,
        model: Transformer,
        branches: list[Branch],
        dtype: torch.dtype,
        ids: Tensor,
        positions: Tensor | None,
        dropout_keys: Tensor | None,
    ) -> Tensor:
        config, eps = model.config, float(model.config.norm_eps)
        x = drop(torch.embedding(table, ids), dropout_keys, -1).contiguous()
        rope = _rope(config, ids.size(1))
        if positions is not None:
            positions = positions.long().contiguous()
        masks: list[Tensor | None] = [None] * len(branches)
        if dropout_keys is not None:
            masks = list(dropout_keys.transpose(0, 1).contiguous())
        ctx.done = []
        for branch, keys in zip(branches, masks, strict=False):
            shape = branch.shape(config, x)
            saved = torch.empty(call("saved_lines", dtype, shape), 64, dtype=torch.uint8)
            inputs = (shape, eps, branch.weights, rope, positions, keys, x, saved)
            x = torch.empty_like(x)
            call("branch", dtype, *inputs, x)
            if anchor is not None:
                ctx.done.append((branch, inputs))
        hidden = torch.empty_like(x, dtype=dtype)
        ctx.final = (ids.numel(), config.width, eps, x, model.norm.weight)
        call("final_norm", dtype, *ctx.final, hidden)
        ctx.table, ctx.ids, ctx.dropout_keys = table, ids, dropout_keys
        return hidden

    @staticmethod
    def backward(ctx: Any, d_hidden: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        dtype, (*_, x, gain) = d_hidden.dtype, ctx.final
        d_x = torch.empty_like(x)
        d_hidden = d_hidden.contiguous()
        call("final_norm_backward", dtype, *ctx.final, d_hidden, dense_gradient(gain), d_x)
        while ctx.done:
            branch, inputs = ctx.done.pop()
            gradients = [dense_gradient(weight) for weight in branch.weights]
            call("branch_backward", dtype, *inputs, gradients, d_x)
        d_table = None
        if ctx.table.requires_grad:
            d_table = table_gradient(
                ctx.table, ctx.ids, drop(d_x, ctx.dropout_keys, -1), 1.0, dtype
            )
        return d_table, *[None] * 7

"""Lets a loss compute its own gradients in the forward pass, so that it need keep no logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FP16_ROOM = 2.0**14  # a quarter of fp16's largest number

# Takes `hidden`, the fp32 `head` and `d_head`. Adds the head's gradient to `d_head`, and returns
# the loss and the gradient of `hidden`.
LossAndGradients = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def with_gradients(compute: LossAndGradients, hidden: Tensor, head: Tensor) -> Tensor:
    """Return the loss of `compute` as a tensor whose backward pass hands its gradients on."""
    loss: Tensor = _KnownGradients.apply(compute, hidden, head)
    return loss


def add_head_gradient(d_head: Tensor, d_logits: Tensor, hidden: Tensor) -> None:
    """Add the product of `d_logits` [..., N, V] and `hidden` [..., N, C] to the fp32 `d_head`.

    The product sums over the N tokens, which in fp16 can overflow whatever the loss scale is. So
    there `hidden` first shrinks until even N equal terms would fit.
    """
    if hidden.dtype != torch.float16:
        d_head += d_logits.mT @ hidden
        return
    largest_sum = hidden.abs().amax().float() * hidden.size(-2)
    shrink = (largest_sum / FP16_ROOM).log2().ceil().exp2().clamp(min=1)  # which rounds nothing
    d_head += (d_logits.mT @ (hidden.float() / shrink).half()).float() * shrink


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: LossAndGradients, hidden: Tensor, head: Tensor) -> Tensor:
        d_head = torch.zeros_like(head)
        loss, d_hidden = compute(hidden.detach(), head.detach(), d_head)
        ctx.save_for_backward(d_hidden.view(hidden.shape), d_head)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        d_hidden, d_head = ctx.saved_tensors
        return None, d_hidden * d_loss, d_head * d_loss

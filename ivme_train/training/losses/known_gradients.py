"""Lets a loss compute its own gradients in the forward pass, so that it need keep no logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Takes `hidden`, `head` and `d_head`. Adds the head's gradient to `d_head`, and returns the loss
# and the gradient of `hidden`.
LossAndGradients = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def with_gradients(compute: LossAndGradients, hidden: Tensor, head: Tensor) -> Tensor:
    """Return the loss of `compute` as a tensor whose backward pass hands its gradients on."""
    loss: Tensor = _KnownGradients.apply(compute, hidden, head)
    return loss


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: LossAndGradients, hidden: Tensor, head: Tensor) -> Tensor:
        d_head = torch.zeros_like(head)
        loss, d_hidden = compute(hidden.detach(), head.detach().to(hidden.dtype), d_head)
        ctx.save_for_backward(d_hidden.view(hidden.shape), d_head)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        d_hidden, d_head = ctx.saved_tensors
        return None, d_hidden * d_loss, d_head * d_loss

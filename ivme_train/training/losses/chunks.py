"""Runs a loss on a few tokens at a time, so that the full [tokens, V] logits never exist.

Each chunk gives its gradients along with its loss, and the backward pass only hands them on.
"""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

CPU_CHUNK_TOKENS = 512  # whose logits stay in the cache
# Scoring adds to no gradient of the head, so it can afford chunks that suit a large vocabulary.
CPU_SCORING_TOKENS = 128
GPU_CHUNK_LOGITS = 2**28


def chunk_tokens(vocab_size: int, on_cpu: bool) -> int:
    """A power of two, so that the chunks of a usual batch all have one shape."""
    if on_cpu:
        return CPU_CHUNK_TOKENS
    return 1 << (max(1, GPU_CHUNK_LOGITS // vocab_size).bit_length() - 1)


def chunks_of(
    head: Tensor, hidden: Tensor, targets: Tensor, scoring: bool = False
) -> list[tuple[Tensor, Tensor]]:
    size = CPU_SCORING_TOKENS if scoring and head.is_cpu else chunk_tokens(len(head), head.is_cpu)
    # A view of the batch would make the compiler specialise on where it lies, hence the copy.
    hidden, targets = hidden.detach().flatten(0, 1), targets.flatten().clone()
    return list(zip(hidden.split(size), targets.split(size), strict=True))


def chunked_loss(run_chunk: Any, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """Sums `run_chunk(hidden, head, d_head, targets)`, which works as `with_gradients` asks."""

    def run(hidden: Tensor, head: Tensor, d_head: Tensor) -> tuple[Tensor, Tensor]:
        chunks = chunks_of(head, hidden, targets)
        results = [run_chunk(part, head, d_head, own) for part, own in chunks]
        losses, d_hidden = zip(*results, strict=True)
        return torch.stack(losses).sum(), torch.cat(d_hidden)

    return with_gradients(run, hidden, head)


def with_gradients(run: Any, hidden: Tensor, head: Tensor) -> Tensor:
    """A loss that autograd need not trace.

    `run(hidden, head, d_head)` gives the loss and the gradient of `hidden`, and adds that of the
    head to `d_head`.
    """
    loss: Tensor = _KnownGradients.apply(run, hidden, head)
    return loss


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Any, hidden: Tensor, head: Tensor) -> Tensor:
        d_head = torch.zeros_like(head)
        loss, d_hidden = run(hidden.detach(), head.detach().to(hidden.dtype), d_head)
        ctx.save_for_backward(d_hidden.view(hidden.shape), d_head)
        return cast(Tensor, loss)

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        d_hidden, d_head = ctx.saved_tensors
        return None, d_hidden * d_loss, d_head * d_loss

"""Next-token cross-entropy, with its gradient written out.

The gradient of the loss by the logits is the softmax less 1 at the target. That is known as soon as
a chunk's logits are, so the forward pass computes the gradients too, and keeps no logits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ivme_train.model.protocol import Model
from ivme_train.runtime.compiler import Compile, eager
from ivme_train.runtime.devices import MPS_LONGEST_SUM
from ivme_train.training.losses.chunks import chunked_loss, chunks_of
from ivme_train.training.losses.protocol import PADDING, Batch


class CrossEntropy:
    needs_whole_batch = False

    def __init__(self, compile: Compile = eager) -> None:
        self._chunk_loss = compile(chunk_loss)

    def prepare(self, batch: Batch, step: int) -> Batch:
        return batch

    def loss(self, model: Model, hidden: Tensor, batch: Batch) -> Tensor:
        run_chunk = functools.partial(self._chunk_loss, transform=model.transform_logits)
        return chunked_loss(run_chunk, hidden, model.head, batch.targets["ids"])

    @torch.no_grad()
    def score(self, model: Model, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Without gradients: the summed loss, and that of each token, [B, T]."""
        head = model.head.detach().to(hidden.dtype)
        totals, losses = zip(
            *(
                self._chunk_loss(part, head, None, own, transform=model.transform_logits)
                for part, own in chunks_of(head, hidden, targets, scoring=True)
            ),
            strict=True,
        )
        return torch.stack(totals).sum(), torch.cat(losses).view(targets.shape)


def chunk_loss(
    hidden: Tensor,
    head: Tensor,
    d_head: Tensor | None,
    targets: Tensor,
    transform: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The summed loss and the gradient of `hidden` [N, C]. That of the head is added to `d_head`.

    Without `d_head`, the second result is each token's loss.
    """
    logits = (hidden @ head.T).float()
    if transform:
        logits, back_through_transform = torch.func.vjp(transform, logits)[:2]
        logits = logits.clone()  # the transform's backward pass may need them unchanged
    highest = logits.amax(-1, keepdim=True)
    chosen = logits.gather(-1, targets.clamp(min=0)[:, None])
    odds = logits.sub_(highest).exp_()  # in place, because allocating them takes longer than this
    total = odds.sum(-1, keepdim=True)
    mask = (targets != PADDING)[:, None]
    losses = torch.where(mask, total.log() + highest - chosen, 0)
    if d_head is None:
        return losses.sum(), losses
    vocabulary = torch.arange(head.size(0), device=head.device, dtype=torch.int32)
    probability = odds.mul_(mask / total)
    d_logits = torch.where(vocabulary == targets[:, None].int(), probability - 1, probability)
    if transform:
        (d_logits,) = back_through_transform(d_logits)
    d_logits = d_logits.to(head.dtype)
    d_head += d_logits.T @ hidden
    if head.is_mps and len(head) > MPS_LONGEST_SUM:
        parts = zip(d_logits.split(MPS_LONGEST_SUM, 1), head.split(MPS_LONGEST_SUM), strict=True)
        return losses.sum(), torch.stack([left @ right for left, right in parts]).sum(0)
    return losses.sum(), d_logits @ head

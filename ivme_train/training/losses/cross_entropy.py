"""Next-token cross-entropy over the whole vocabulary, with its gradient written out.

The gradient of the loss by the logits is the softmax less 1 at the target. That is known as soon as
the logits are. So the loss takes a chunk of tokens at a time and computes their gradients at once,
and the logits of a whole batch never exist.

Shapes: N tokens of a chunk, C width, V vocabulary.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ivme_train.model.protocol import Model
from ivme_train.runtime.compiler import Compile, eager
from ivme_train.runtime.devices import MPS_LONGEST_SUM
from ivme_train.training.batch import IGNORE_INDEX, Batch
from ivme_train.training.losses.known_gradients import add_head_gradient, with_gradients

CPU_CHUNK_TOKENS = 512  # so few that their logits stay in the cache
GPU_CHUNK_LOGITS = 2**28


def chunk_tokens(vocab_size: int, on_cpu: bool) -> int:
    """Return a chunk's size: a power of two, so that a usual batch's chunks have one shape."""
    if on_cpu:
        return CPU_CHUNK_TOKENS
    return 1 << (max(1, GPU_CHUNK_LOGITS // vocab_size).bit_length() - 1)


class CrossEntropy:
    """The exact loss, as an `Objective`."""

    def __init__(self, compile: Compile = eager) -> None:
        self._chunk_loss = compile(chunk_loss)

    def prepare(self, batch: Batch, step: int) -> Batch:
        """Return the batch as it is, since this loss needs only the targets."""
        return batch

    def loss(self, model: Model, hidden: Tensor, batch: Batch) -> Tensor:
        """Return the loss in nats, summed over the tokens. `hidden` is [B, T, C]."""
        size = chunk_tokens(len(model.head), model.head.is_cpu)
        # A view of the batch would make the compiler specialise on where it lies, hence the copy.
        targets = batch.targets["ids"].flatten().clone()

        def compute(hidden: Tensor, head: Tensor, d_head: Tensor) -> tuple[Tensor, Tensor]:
            head = head.to(hidden.dtype)
            chunks = zip(hidden.flatten(0, 1).split(size), targets.split(size), strict=True)
            results = [
                self._chunk_loss(states, head, d_head, ids, model.transform_logits)
                for states, ids in chunks
            ]
            losses, d_hidden = zip(*results, strict=True)
            return torch.stack(losses).sum(), torch.cat(d_hidden)

        return with_gradients(compute, hidden, model.head)


def chunk_loss(
    hidden: Tensor,
    head: Tensor,
    d_head: Tensor,
    targets: Tensor,
    transform: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the summed loss and the gradient of `hidden` [N, C], and add the head's to d_head."""
    logits = (hidden @ head.T).float()  # [N, V]
    if transform:
        logits, back_through_transform = torch.func.vjp(transform, logits)[:2]
        logits = logits.clone()  # the transform's backward pass may need them unchanged
    highest = logits.amax(-1, keepdim=True)
    chosen = logits.gather(-1, targets.clamp(min=0)[:, None])
    odds = logits.sub_(highest).exp_()  # in place, because allocating them takes longer than this
    total = odds.sum(-1, keepdim=True)
    loss_mask = (targets != IGNORE_INDEX)[:, None]
    loss = torch.where(loss_mask, total.log() + highest - chosen, 0).sum()

    vocabulary = torch.arange(head.size(0), device=head.device, dtype=torch.int32)
    probability = odds.mul_(loss_mask / total)
    d_logits = torch.where(vocabulary == targets[:, None].int(), probability - 1, probability)
    if transform:
        (d_logits,) = back_through_transform(d_logits)
    d_logits = d_logits.to(head.dtype)
    add_head_gradient(d_head, d_logits, hidden)
    if head.is_mps and len(head) > MPS_LONGEST_SUM:
        parts = zip(d_logits.split(MPS_LONGEST_SUM, 1), head.split(MPS_LONGEST_SUM), strict=True)
        return loss, torch.stack([left @ right for left, right in parts]).sum(0)
    return loss, d_logits @ head

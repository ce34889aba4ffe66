"""The two objectives of training/losses/, on the kernels. These take no transform of the logits.

Shapes: S spans, T positions, M neighbors, K candidates, C width.
"""

from __future__ import annotations

from array import array
from typing import Any

import torch
from torch import Tensor

from ivme_train.model.protocol import Model
from ivme_train.runtime.devices import DTYPES
from ivme_train.runtime.kernels import call
from ivme_train.training.batch import IGNORE_INDEX, Batch
from ivme_train.training.fused.gradients import table_gradient
from ivme_train.training.losses.cross_entropy import CrossEntropy
from ivme_train.training.losses.known_gradients import with_gradients
from ivme_train.training.losses.sampled_softmax import Candidates, SampledSoftmax
from ivme_train.training.losses.soft_targets import OWN_WORTH


def token_losses(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    d_hidden: Tensor | None = None,
    d_head: Tensor | None = None,
) -> Tensor:
    """Return the loss of each row of `hidden` [N, C] over the fp32 `head`, or 0 if it is ignored.

    Given both gradients, it also writes `d_hidden` and adds to `d_head`, for the sum of the losses.
    """
    loss_mask = targets != IGNORE_INDEX
    targets = targets.clamp(0, len(head) - 1)  # The kernel writes at these places.
    losses = torch.empty(len(hidden))
    inputs = (hidden.contiguous(), head.contiguous(), targets.contiguous(), loss_mask.float())
    call("cross_entropy", hidden.dtype, *hidden.shape, len(head), *inputs, losses, d_hidden, d_head)
    return torch.where(loss_mask, losses, 0)


class FusedCrossEntropy(CrossEntropy):
    """The exact loss."""

    def loss(self, model: Model, hidden: Tensor, batch: Batch) -> Tensor:
        """Return the loss in nats, summed over the tokens."""

        def compute(hidden: Tensor, head: Tensor, d_head: Tensor) -> tuple[Tensor, Tensor]:
            d_hidden = hidden.new_empty(hidden.shape)
            targets = batch.targets["ids"].flatten()
            losses = token_losses(hidden.flatten(0, 1), head, targets, d_hidden, d_head)
            return losses.sum(), d_hidden

        return with_gradients(compute, hidden, model.head.contiguous())


class FusedSampledSoftmax(SampledSoftmax):
    """The sampled loss. The head's gradient is sparse, and lists only the candidates' rows."""

    def targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the target tokens and their weights, [B, T, 1 + M]. The true token is first."""
        soft = self.soft_targets
        if not soft:
            return super().targets(batch)
        ids, contexts = batch.inputs["ids"], soft.contexts
        tokens = ids.new_empty(*ids.shape, 1 + len(soft.offsets))
        weights = torch.empty(tokens.shape)
        rows = (ids, batch.targets["ids"], batch.targets["seeds"])
        call(
            "soft_targets",
            DTYPES[self.config.precision],
            *(*ids.shape, len(soft.offsets), *(tensor.contiguous() for tensor in rows)),
            *(self.uniform, len(self.uniform)),
            *(len(contexts.keys), contexts.keys, contexts.next_tokens),
            *(len(contexts.bits), array("q", contexts.bits), contexts.limits),
            *(soft.offsets, soft.worth, OWN_WORTH, float(batch.shared["neighbor_weight"])),
            *(tokens, weights),
        )
        return tokens, weights

    def sample(self, tokens: Tensor, weights: Tensor, seeds: Tensor, size: int) -> Candidates:
        """Return the candidates that the PyTorch code draws, in another order."""
        tokens, weights = tokens.contiguous(), weights.contiguous()
        chosen = Candidates(
            ids=tokens.new_empty(len(tokens), size),
            offsets=weights.new_empty(len(tokens), size),
            places=torch.empty_like(tokens),
            weights=torch.empty_like(weights),
        )
        sizes = (*tokens.shape, len(self.prior), size)
        inputs = (tokens, weights, self.prior, self.uniform, len(self.uniform), seeds)
        call("choose_candidates", DTYPES[self.config.precision], *sizes, *inputs, *chosen)
        return chosen

    def loss_over(
        self, candidates: Candidates, model: Model, hidden: Tensor, loss_mask: Tensor
    ) -> Tensor:
        """Return the summed loss of the spans `hidden` [S, T, C]."""
        loss: Tensor = _SampledLoss.apply(
            hidden.contiguous(), model.head.contiguous(), candidates, loss_mask
        )
        return loss


class _SampledLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, candidates: Candidates, loss_mask: Tensor
    ) -> Tensor:
        spans, time, width = hidden.shape
        size, count = candidates.ids.size(1), candidates.places.size(2)
        losses = torch.empty(spans, time, 1)
        d_hidden = torch.empty_like(hidden)
        d_candidates = hidden.new_empty(spans, size, width)
        inputs = (hidden, head, *(tensor.contiguous() for tensor in candidates))
        sizes = (spans, time, width, size, count)
        call("sampled_cross_entropy", hidden.dtype, *sizes, *inputs, losses, d_hidden, d_candidates)
        ctx.save_for_backward(d_hidden, candidates.ids, d_candidates)
        ctx.head = head
        return torch.where(loss_mask, losses, 0).sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        d_hidden, ids, d_candidates = ctx.saved_tensors
        d_head = table_gradient(ctx.head, ids, d_candidates, float(d_loss), d_hidden.dtype)
        return d_hidden * d_loss, d_head, None, None

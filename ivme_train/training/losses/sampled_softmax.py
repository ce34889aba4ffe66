"""Sampled softmax: a training step scores only part of the vocabulary.

In a small model the output layer is most of the work. A batch's targets are a fraction of the
vocabulary, so they are scored in full, and an even sample stands in for all the other tokens.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ivme_train.model.protocol import Model
from ivme_train.runtime.compiler import Compile, eager
from ivme_train.training.losses.chunks import chunked_loss
from ivme_train.training.losses.cross_entropy import chunk_loss
from ivme_train.training.losses.protocol import PADDING, Batch

SIZE_MULTIPLE = 64  # few different shapes keep the matrix libraries' caches warm


class Candidates(NamedTuple):
    ids: Tensor  # [K]
    offsets: Tensor  # [K], added to the logits: the log of how many tokens each stands for
    places: Tensor  # [V], where each target is in `ids`


def sample_candidates(
    targets: Tensor, vocab_size: int, samples: int, seed: int, step: int
) -> Candidates:
    """`targets` are those of the whole batch, so that dividing it changes nothing."""
    is_target = torch.bincount(targets.flatten(), minlength=vocab_size) > 0
    present, others = is_target.nonzero()[:, 0], (~is_target).nonzero()[:, 0]
    count = min(len(others), samples + -(len(present) + samples) % SIZE_MULTIPLE)
    offsets = torch.zeros(len(present) + count)
    if count:
        # A BPE numbers its tokens roughly by frequency, so even spacing also balances the sample.
        phase = zlib.crc32(b"%d %d" % (seed, step)) % len(others)
        offsets[len(present) :] = math.log(len(others) / count)
        others = others[(torch.arange(count) * len(others) + phase) // count]
    return Candidates(torch.cat([present, others]), offsets, is_target.cumsum(0) - 1)


class SampledSoftmax:
    """Multiplies by the candidates' rows of the head alone, so its shapes change each step."""

    needs_whole_batch = True

    def __init__(self, vocab_size: int, samples: int, seed: int) -> None:
        self.vocab_size, self._samples, self._seed = vocab_size, samples, seed

    def candidates(self, batch: Batch, step: int) -> Candidates:
        targets = batch.targets["ids"].clamp(min=0)
        return sample_candidates(targets, self.vocab_size, self._samples, self._seed, step)

    def prepare(self, batch: Batch, step: int) -> Batch:
        targets, (ids, offsets, places) = batch.targets["ids"], self.candidates(batch, step)
        among_candidates = torch.where(targets == PADDING, PADDING, places[targets])
        shared = batch.shared | {"candidates": ids, "offsets": offsets}
        return Batch(batch.inputs, {"ids": among_candidates}, shared)

    def loss(self, model: Model, hidden: Tensor, batch: Batch) -> Tensor:
        head = F.embedding(batch.shared["candidates"], model.head)
        run_chunk = functools.partial(_chunk_loss, batch.shared["offsets"])
        return chunked_loss(run_chunk, hidden, head, batch.targets["ids"])


def _chunk_loss(
    offsets: Tensor, hidden: Tensor, head: Tensor, d_head: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """As `chunk_loss`, in the few operations that suit eager mode."""
    d_logits = torch.addmm(offsets.to(head.dtype), hidden, head.T).softmax(-1)
    mask, targets = (targets != PADDING)[:, None], targets.clamp(min=0)[:, None]
    chosen = d_logits.gather(-1, targets)
    d_logits.scatter_(-1, targets, chosen - 1)
    d_head += d_logits.T @ (hidden * mask)
    return -(chosen.float().clamp(min=1e-37).log() * mask).sum(), d_logits @ head * mask


class MaskedSampledSoftmax(SampledSoftmax):
    """The same loss in static shapes: every logit is computed, and the others are masked."""

    def __init__(self, vocab_size: int, samples: int, seed: int, compile: Compile = eager) -> None:
        super().__init__(vocab_size, samples, seed)
        self._chunk_loss = compile(_masked_chunk_loss)

    def prepare(self, batch: Batch, step: int) -> Batch:
        candidates, offsets = self.candidates(batch, step), torch.full([self.vocab_size], -math.inf)
        offsets[candidates.ids] = candidates.offsets
        return dataclasses.replace(batch, shared=batch.shared | {"offsets": offsets})

    def loss(self, model: Model, hidden: Tensor, batch: Batch) -> Tensor:
        offsets = batch.shared["offsets"]
        run_chunk = functools.partial(self._chunk_loss, offsets, model.transform_logits)
        return chunked_loss(run_chunk, hidden, model.head, batch.targets["ids"])


def _masked_chunk_loss(
    offsets: Tensor, transform: Callable[[Tensor], Tensor] | None, *chunk: Tensor
) -> tuple[Tensor, Tensor]:
    def with_offsets(logits: Tensor) -> Tensor:
        return (transform(logits) if transform else logits) + offsets

    hidden, head, d_head, targets = chunk
    return chunk_loss(hidden, head, d_head, targets, with_offsets)

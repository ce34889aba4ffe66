"""Sampled softmax: a training step scores only a part of the vocabulary, its candidates.

In a small model the output layer is most of the work. So each span of a sequence scores its own
true tokens and a sample of the others. A sampled token's logit is raised by the logarithm of how
many tokens it stands for, which makes the softmax's denominator right on average. Every shape is
the same in every step.

With `counts.neighbors`, the targets are soft. Without, each is the true token alone.

Shapes: B rows, T positions, M neighbors, K candidates, C width, V vocabulary.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ivme_train.config.run import Config
from ivme_train.model.protocol import Model
from ivme_train.training.batch import IGNORE_INDEX, Batch
from ivme_train.training.losses.known_gradients import add_head_gradient, with_gradients
from ivme_train.training.losses.soft_targets import SoftTargets

SPAN_TOKENS = 256
PRIOR_MASS = 0.3  # of the unigram distribution in choosing candidates, beside a target's 1
RANDOM_NUMBERS = 2**16  # which are drawn once, so that a step needs no random state


def span_tokens(seq_len: int) -> int:
    """Return how many positions share their candidates. Fewer have fewer distinct targets."""
    return seq_len if seq_len % SPAN_TOKENS else SPAN_TOKENS


class Candidates(NamedTuple):
    """The tokens that each span scores, and its targets among them."""

    ids: Tensor  # [B, K]
    offsets: Tensor  # the logarithm of how many tokens each stands for, which its logit gains
    places: Tensor  # of the targets among the candidates, [B, T, 1 + M]
    weights: Tensor  # of the targets


class SampledSoftmax:
    """The sampled loss, as an `Objective`."""

    def __init__(
        self,
        ids: Tensor,
        loss_mask: Tensor,
        config: Config,
        sparse: bool = False,
        text_tokens: float = math.inf,
    ) -> None:
        """`ids` is a sample of the training tokens, on the device that trains.

        With `sparse`, the head's gradient lists only the candidates' rows. `text_tokens` is the
        size of the whole training text.
        """
        self.config = config
        self._sparse = sparse
        self._text_tokens = text_tokens
        vocab_size = config.model.vocab_size
        self.soft_targets = None
        if config.counts.neighbors:
            self.soft_targets = SoftTargets(ids, loss_mask, config.counts, vocab_size)
        frequency = (torch.bincount(ids[loss_mask], minlength=vocab_size) + 0.5) ** 0.75
        self.prior = PRIOR_MASS * frequency / frequency.sum()
        generator = torch.Generator().manual_seed(config.seed)
        self.uniform = torch.rand(RANDOM_NUMBERS, generator=generator).to(ids.device)

    def prepare(self, batch: Batch, step: int) -> Batch:
        """Return the batch with a seed for each row, and the weight of this step's neighbors."""
        # A row's seed follows from its own tokens, so dividing the batch changes nothing.
        salt = zlib.crc32(b"%d %d" % (self.config.seed, step))
        seeds = [zlib.crc32(row.tobytes(), salt) for row in batch.inputs["ids"].numpy()]
        shared = dict(batch.shared)
        if self.soft_targets:
            new_tokens = min((step - 1) * self.config.step_tokens, self._text_tokens)
            weight = self.soft_targets.neighbor_weight(new_tokens)
            shared["neighbor_weight"] = torch.tensor(weight)
        return Batch(batch.inputs, batch.targets | {"seeds": torch.tensor(seeds)}, shared)

    def loss(self, model: Model, hidden: Tensor, batch: Batch) -> Tensor:
        """Return the estimated loss of the true tokens. Its gradient is that of `targets`."""
        tokens, weights = self.targets(batch)
        loss_mask = batch.targets["ids"] != IGNORE_INDEX

        # From here on, a row is one span of a sequence.
        span = span_tokens(hidden.size(1))
        starts = torch.arange(0, hidden.size(1), span, device=hidden.device)
        seeds = (batch.targets["seeds"][:, None] + starts).flatten()
        hidden, tokens, weights, loss_mask = (
            x.reshape(len(seeds), span, -1) for x in (hidden, tokens, weights, loss_mask)
        )
        size, vocab_size = span + (self.config.softmax_samples or 0), len(self.prior)
        if size < vocab_size:
            candidates = self.sample(tokens, weights, seeds, size)
        else:
            everything = torch.arange(vocab_size, device=tokens.device).expand(len(seeds), -1)
            candidates = Candidates(
                everything, torch.zeros_like(everything).float(), tokens, weights
            )
        return self.loss_over(candidates, model, hidden, loss_mask)

    def targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the target tokens and their weights, [B, T, 1 + M]. The true token is first."""
        ids, true = batch.inputs["ids"], batch.targets["ids"][..., None]
        loss_mask = true != IGNORE_INDEX
        true = true.clamp(min=0)
        if not self.soft_targets:
            return true, loss_mask.float()
        uniform = self._random(batch.targets["seeds"], ids.size(1))
        neighbor_weight = batch.shared["neighbor_weight"]
        tokens, weights = self.soft_targets.spread(ids, true, uniform, neighbor_weight)
        return tokens, torch.where(loss_mask, weights, 0)

    def sample(self, tokens: Tensor, weights: Tensor, seeds: Tensor, size: int) -> Candidates:
        """Return `size` candidates for each row.

        They are the row's true tokens and a priority sample of the rest, which favours common
        tokens and the row's soft targets (Duffield, Lund and Thorup, JACM 2007).
        """
        rows, length, _ = tokens.shape
        vocab_size = len(self.prior)
        mass = (self.prior * length).repeat(rows, 1)
        mass.scatter_add_(1, tokens.flatten(1), weights.flatten(1))
        mass.scatter_(1, tokens[..., 0], torch.inf)
        priorities, ids = (mass / (1 - self._random(seeds, vocab_size))).topk(size + 1)
        ids, threshold = ids[:, :size], priorities[:, size:]
        stands_for = (threshold / mass.gather(1, ids)).clamp(min=1)

        numbers = torch.arange(size, device=ids.device).expand_as(ids)
        place_of = ids.new_full((rows, vocab_size), -1).scatter_(1, ids, numbers)
        places = place_of.gather(1, tokens.flatten(1))
        # A token that was not sampled weighs nothing, and the sampled ones make up for it.
        weights = weights * F.pad(stands_for, (1, 0)).gather(1, places + 1).view(weights.shape)
        return Candidates(ids, stands_for.log(), places.clamp(min=0).view(weights.shape), weights)

    def loss_over(
        self, candidates: Candidates, model: Model, hidden: Tensor, loss_mask: Tensor
    ) -> Tensor:
        """Return the summed loss of the spans `hidden` [B, T, C]. `loss_mask` is [B, T, 1]."""
        compute = functools.partial(
            _loss_and_gradients,
            candidates=candidates,
            loss_mask=loss_mask,
            transform=model.transform_logits,
        )
        head = F.embedding(candidates.ids, model.head, sparse=self._sparse)
        return with_gradients(compute, hidden, head)

    def _random(self, seeds: Tensor, count: int) -> Tensor:
        """Return [B, count] numbers in [0, 1), which follow from each row's seed alone."""
        places = seeds[:, None] + torch.arange(count, device=seeds.device)
        return self.uniform[places & (RANDOM_NUMBERS - 1)]


def _loss_and_gradients(
    hidden: Tensor,  # [B, T, C]
    head: Tensor,  # the candidates' rows, [B, K, C]
    d_head: Tensor,
    *,
    candidates: Candidates,
    loss_mask: Tensor,  # [B, T, 1]
    transform: Callable[[Tensor], Tensor] | None,
) -> tuple[Tensor, Tensor]:
    """Work as `with_gradients` asks. The logits' gradient is the softmax less the targets."""
    _, offsets, places, weights = candidates
    head = head.to(hidden.dtype)
    logits = (hidden @ head.mT).float()  # [B, T, K]
    if transform:
        logits, back_through_transform = torch.func.vjp(transform, logits)[:2]
        logits = logits.clone()  # the transform's backward pass may need them unchanged
    probabilities = logits.add_(offsets[:, None]).softmax(-1)
    losses = -probabilities.gather(-1, places[..., :1]).clamp(min=1e-37).log()
    d_logits = probabilities.mul_(weights.sum(-1, keepdim=True)).scatter_add_(-1, places, -weights)
    if transform:
        (d_logits,) = back_through_transform(d_logits)
    d_logits = d_logits.to(head.dtype)
    add_head_gradient(d_head, d_logits, hidden)
    return torch.where(loss_mask, losses, 0).sum(), d_logits @ head

"""Soft targets from the positions of the training text that have the same context.

The true next token is one draw from a distribution, so its gradient is mostly noise. Other
positions with the same last few tokens are further draws from nearly that distribution. Here their
next tokens share the target with the true one, so a step also learns from text that it never reads.
They know nothing of the longer context, so their share fades as the model improves.

Shapes: B sequences, T positions, M neighbors, K candidates, C width, V vocabulary.
"""

from __future__ import annotations

import functools
import zlib

import torch
import torch.nn.functional as F
from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.model.protocol import Model
from ivme_train.training.losses.chunks import with_gradients
from ivme_train.training.losses.protocol import PADDING, Batch

CONTEXT_TOKENS = 6
# A neighbor's worth, by the tokens of context that it shares. Without any, it says nothing.
MATCH_WORTH = (0.0, 1.0, 1.5, 2.25, 3.4, 3.4, 3.4)
OWN_WORTH = 0.3  # beside the neighbors' mean, so that poor neighbors leave more to the true token
PRIOR_MASS = 0.3  # of the unigram distribution in choosing candidates, beside a target's 1
FADE_EPOCHS = 0.25
SPAN_TOKENS = 256
RANDOM_NUMBERS = 2**16


def span_tokens(seq_len: int) -> int:
    """The positions that share a sampled softmax. Fewer have fewer distinct targets to score."""
    return seq_len if seq_len % SPAN_TOKENS else SPAN_TOKENS


class Contexts:
    """A text's positions, sorted by their last tokens, nearest first, as in a suffix array."""

    def __init__(self, sample: Tensor, vocab_size: int) -> None:
        # A key has 63 bits. The two nearest tokens are whole, and older ones keep their low bits.
        whole = (vocab_size - 1).bit_length()
        self._bits = [whole] * 2 + [(63 - 2 * whole) // (CONTEXT_TOKENS - 2)] * (CONTEXT_TOKENS - 2)
        is_scored = sample[1:] >= 0
        keys = self._keys_of(torch.maximum(sample, ~sample)[:-1])[is_scored]
        self._keys, order = keys.sort(stable=True)
        self._next = sample[1:][is_scored][order]
        # The XOR of two keys reaches one more of these for each token less that they share.
        limits = [2 ** sum(self._bits[age:]) for age in range(CONTEXT_TOKENS, 0, -1)]
        self._limits = torch.tensor(limits, device=sample.device)

    def _keys_of(self, ids: Tensor) -> Tensor:
        keys = torch.zeros_like(ids, dtype=torch.int64)
        for age, bits in enumerate(self._bits):
            keys <<= bits
            keys[..., age:] |= ids[..., : max(0, ids.size(-1) - age)] & (2**bits - 1)
        return keys

    def neighbors(self, ids: Tensor, offsets: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Their next tokens, and how many tokens of context they share, both [B, T, M]."""
        keys = self._keys_of(ids)
        start, stop = (torch.searchsorted(self._keys, keys, right=side) for side in (False, True))
        # Among equal contexts, a random one stands for this position, which is left out.
        own = start + (uniform * (stop - start)).long()
        places = (own[..., None] + offsets) % len(self._keys)
        differences = self._keys.take(places) ^ keys[..., None]
        shared = CONTEXT_TOKENS - torch.bucketize(differences, self._limits, right=True)
        return self._next.take(places).long(), shared


class SoftTargets:
    needs_whole_batch = False

    def __init__(self, sample: Tensor, spec: RunSpec) -> None:
        """`sample` is of the training tokens, on the device that trains."""
        config, vocab_size = spec.counts, spec.model.vocab_size
        self._contexts, self._spec = Contexts(sample, vocab_size), spec
        # Neighbors repeat the text too, so on a small one they soon only help to memorise it.
        self._fade_tokens = min(config.fade_tokens, FADE_EPOCHS * len(sample))
        side = torch.arange(1, config.neighbors // 2 + 1, device=sample.device)
        self._offsets = torch.cat([-side, side])
        self._worth = torch.tensor(MATCH_WORTH, device=sample.device) / config.neighbors
        frequency = (torch.bincount(sample[sample >= 0], minlength=vocab_size) + 0.5) ** 0.75
        self._prior = PRIOR_MASS * frequency / frequency.sum()
        generator = torch.Generator().manual_seed(spec.seed)
        self._uniform = torch.rand(RANDOM_NUMBERS, generator=generator).to(sample.device)

    def prepare(self, batch: Batch, step: int) -> Batch:
        # A row's seed follows from its own tokens, so dividing the batch changes nothing.
        salt = zlib.crc32(b"%d %d" % (self._spec.seed, step))
        seeds = [zlib.crc32(row.tobytes(), salt) for row in batch.inputs["ids"].numpy()]
        tokens_so_far = (step - 1) * self._spec.step_tokens
        weight = torch.tensor(self._spec.counts.weight / (1 + tokens_so_far / self._fade_tokens))
        targets = batch.targets | {"seeds": torch.tensor(seeds)}
        return Batch(batch.inputs, targets, batch.shared | {"neighbor_weight": weight})

    def loss(self, model: Model, hidden: Tensor, batch: Batch) -> Tensor:
        """Its gradient is that of the soft targets, and its value that of the true ones."""
        # From here on, a row is one span of a sequence.
        span = span_tokens(hidden.size(1))
        starts = torch.arange(0, hidden.size(1), span, device=hidden.device)
        seeds = (batch.targets["seeds"][:, None] + starts).flatten()
        hidden, tokens, weights, true = (
            x.reshape(len(seeds), span, -1)
            for x in (hidden, *self.targets(batch), batch.targets["ids"])
        )
        candidates, stands_for = self._candidates(tokens, weights, seeds)
        places = self._places(candidates, tokens)
        # A token that was not sampled weighs nothing, and the sampled ones make up for it.
        weights = weights * F.pad(stands_for, (1, 0)).gather(1, places + 1).view(weights.shape)
        places = places.clamp(min=0).view(weights.shape)
        run = functools.partial(_loss, model, stands_for.log(), places, weights, true != PADDING)
        return with_gradients(run, hidden, F.embedding(candidates, model.head))

    def targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Tokens and their weights, [B, T, 1 + M]. The true token is first."""
        ids, true = batch.inputs["ids"], batch.targets["ids"][..., None]
        uniform = self._random(batch.targets["seeds"], ids.size(1))
        tokens, shared = self._contexts.neighbors(ids, self._offsets, uniform)
        worth = self._worth.take(shared)
        total = worth.sum(-1, keepdim=True) + OWN_WORTH
        shares = worth * (batch.shared["neighbor_weight"] / total)
        weights = torch.cat([1 - shares.sum(-1, keepdim=True), shares], dim=-1)
        tokens = torch.cat([true.clamp(min=0), tokens], dim=-1)
        return tokens, torch.where(true == PADDING, 0, weights)

    def _candidates(self, tokens: Tensor, weights: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that each row's softmax scores, and how many each stands for, both [B, K].

        They are the row's true tokens and a priority sample of the rest, which favours its soft
        targets (Duffield, Lund and Thorup, JACM 2007).
        """
        (rows, length, _), vocab_size = tokens.shape, len(self._prior)
        if (count := length + (self._spec.softmax_samples or 0)) >= vocab_size:
            everything = torch.arange(vocab_size, device=tokens.device).expand(rows, -1)
            return everything, torch.ones_like(everything, dtype=weights.dtype)
        mass = (self._prior * length).repeat(rows, 1)
        mass.scatter_add_(1, tokens.flatten(1), weights.flatten(1))
        mass.scatter_(1, tokens[..., 0], torch.inf)
        priorities, candidates = (mass / (1 - self._random(seeds, vocab_size))).topk(count + 1)
        candidates, threshold = candidates[:, :count], priorities[:, count:]
        return candidates, (threshold / mass.gather(1, candidates)).clamp(min=1)

    def _places(self, candidates: Tensor, tokens: Tensor) -> Tensor:
        """Where each token is among its row's candidates, or -1, [B, T * (1 + M)]."""
        places = candidates.new_full((len(candidates), len(self._prior)), -1)
        numbers = torch.arange(candidates.size(1), device=places.device).expand_as(candidates)
        return places.scatter_(1, candidates, numbers).gather(1, tokens.flatten(1))

    def _random(self, seeds: Tensor, count: int) -> Tensor:
        """[B, count] numbers in [0, 1), which follow from each row's seed alone."""
        places = seeds[:, None] + torch.arange(count, device=seeds.device)
        return self._uniform.take(places & (RANDOM_NUMBERS - 1))


def _loss(
    model: Model,
    offsets: Tensor,
    places: Tensor,
    weights: Tensor,
    is_scored: Tensor,
    hidden: Tensor,
    head: Tensor,
    d_head: Tensor,
) -> tuple[Tensor, Tensor]:
    """`head` has each row's candidates, [B, K, C]. The gradient is the softmax less the targets."""
    logits = (hidden @ head.mT).float()  # [B, T, K]
    if model.transform_logits:
        logits, back_through_transform = torch.func.vjp(model.transform_logits, logits)[:2]
        logits = logits.clone()  # the transform's backward pass may need them unchanged
    probabilities = logits.add_(offsets[:, None]).softmax(-1)
    losses = -probabilities.gather(-1, places[..., :1]).clamp(min=1e-37).log()
    d_logits = probabilities.mul_(weights.sum(-1, keepdim=True)).scatter_add_(-1, places, -weights)
    if model.transform_logits:
        (d_logits,) = back_through_transform(d_logits)
    d_logits = d_logits.to(head.dtype)
    d_head += d_logits.mT @ hidden
    return torch.where(is_scored, losses, 0).sum(), d_logits @ head

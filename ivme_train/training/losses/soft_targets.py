"""Soft targets from the positions of the training text that have the same context.

The true next token is one draw from a distribution, so its gradient is mostly noise. Other
positions with the same last few tokens, its neighbors, are further draws from nearly that
distribution. Here their next tokens share the target with the true one, so a step also learns from
text that it never reads. They know nothing of the longer context, so their share fades as the
model improves. It stops fading once the text repeats, since they then keep the model from growing
too sure of the one token that it has seen after a context.

Shapes: B sequences, T positions, M neighbors.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ivme_train.config.counts import CountsConfig

CONTEXT_TOKENS = 6
# A neighbor's worth, by the tokens of context that it shares. Without any, it says nothing.
MATCH_WORTH = (0.0, 1.0, 1.5, 2.25, 3.4, 3.4, 3.4)
OWN_WORTH = 0.3  # beside the neighbors' mean, so that poor neighbors leave more to the true token
FADE_EPOCHS = 0.25


class Contexts:
    """A text's scored positions, sorted by their last tokens as in a suffix array.

    A position's last tokens are packed into one integer key, with the nearest in the highest bits.
    So positions that share more context lie closer together.
    """

    def __init__(self, ids: Tensor, loss_mask: Tensor, vocab_size: int) -> None:
        # A key has 63 bits. The two nearest tokens are whole, and older ones keep their low bits.
        whole = (vocab_size - 1).bit_length()
        older = CONTEXT_TOKENS - 2
        self.bits = [whole] * 2 + [(63 - 2 * whole) // older] * older
        is_scored = loss_mask[1:]
        self.keys, order = self._keys_of(ids[:-1])[is_scored].sort(stable=True)
        self.next_tokens = ids[1:][is_scored][order].int()
        # The XOR of two keys reaches one more of these for each token less that they share.
        limits = [2 ** sum(self.bits[age:]) for age in range(CONTEXT_TOKENS, 0, -1)]
        self.limits = torch.tensor(limits, device=ids.device)

    def _keys_of(self, ids: Tensor) -> Tensor:
        keys = torch.zeros_like(ids, dtype=torch.int64)
        for age, bits in enumerate(self.bits):
            keys <<= bits
            keys[..., age:] |= ids[..., : max(0, ids.size(-1) - age)] & (2**bits - 1)
        return keys

    def neighbors(self, ids: Tensor, offsets: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Return the neighbors' next tokens and how many tokens of context they share, [B, T, M].

        The neighbors are the positions at `offsets` [M] from a position's own place in the order.
        `uniform` [B, T] picks that place among equal contexts.
        """
        keys = self._keys_of(ids)
        start = torch.searchsorted(self.keys, keys)
        stop = torch.searchsorted(self.keys, keys, right=True)
        own = start + (uniform * (stop - start)).long()
        places = (own[..., None] + offsets) % len(self.keys)
        differences = self.keys[places] ^ keys[..., None]
        shared = CONTEXT_TOKENS - torch.bucketize(differences, self.limits, right=True)
        return self.next_tokens[places].long(), shared


class SoftTargets:
    """Spreads each position's target over the true token and its neighbors' next tokens."""

    def __init__(
        self, ids: Tensor, loss_mask: Tensor, config: CountsConfig, vocab_size: int
    ) -> None:
        """`ids` is a sample of the training tokens, on the device that trains."""
        self.contexts = Contexts(ids, loss_mask, vocab_size)
        self._first_weight = config.weight
        # On a small text, the model soon knows all that the neighbors can tell it.
        self._fade_tokens = min(config.fade_tokens, FADE_EPOCHS * len(ids))
        one_side = torch.arange(1, config.neighbors // 2 + 1, device=ids.device)
        self.offsets = torch.cat([-one_side, one_side])
        self.worth = torch.tensor(MATCH_WORTH, device=ids.device) / config.neighbors

    def neighbor_weight(self, new_tokens: float) -> float:
        """Return the largest share of a target that neighbors get after that much new text."""
        return self._first_weight / (1 + new_tokens / self._fade_tokens)

    def spread(
        self, ids: Tensor, true: Tensor, uniform: Tensor, neighbor_weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return tokens and their weights, [B, T, 1 + M]. The `true` token [B, T, 1] is first."""
        tokens, shared = self.contexts.neighbors(ids, self.offsets, uniform)
        worth = self.worth[shared]
        total = worth.sum(-1, keepdim=True) + OWN_WORTH
        shares = worth * (neighbor_weight / total)
        weights = torch.cat([1 - shares.sum(-1, keepdim=True), shares], dim=-1)
        return torch.cat([true, tokens], dim=-1), weights

"""The score of a model that only counts pairs of tokens. A trained model should beat it clearly."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ivme_train.cache import cached
from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.batch.sample import training_sample
from ivme_train.data.dataset import READ_TOKENS, Dataset, MaskedTokens, Source

COUNTED_TOKENS = 2**22
DISCOUNT = 0.75  # of each pair's count, which goes to the pairs that were never seen


class Bigrams:
    """An interpolated Kneser-Ney bigram model."""

    def __init__(self, sample: MaskedTokens, vocab_size: int) -> None:
        self._size = vocab_size
        self._pairs, self._counts = np.unique(self._pairs_of(sample), return_counts=True)
        first, second = np.divmod(self._pairs, vocab_size)
        self._totals = np.bincount(first, self._counts, vocab_size)
        self._followers = np.bincount(first, minlength=vocab_size)
        # A token that follows many different ones is likely after a new one too.
        predecessors = np.bincount(second, minlength=vocab_size)
        spare = (DISCOUNT * np.count_nonzero(predecessors)) / vocab_size
        self._fallback = ((predecessors - DISCOUNT).clip(min=0) + spare) / predecessors.sum()

    def nats(self, tokens: MaskedTokens) -> float:
        """Return the loss of the scored tokens, each predicted from the one before it."""
        pairs = self._pairs_of(tokens)
        first, second = np.divmod(pairs, self._size)
        places = np.searchsorted(self._pairs, pairs).clip(max=len(self._pairs) - 1)
        kept = np.where(self._pairs[places] == pairs, self._counts[places] - DISCOUNT, 0)
        totals, fallback = self._totals[first], self._fallback[second]
        smoothed = (kept + DISCOUNT * self._followers[first] * fallback) / totals.clip(min=1)
        return float(-np.log(np.where(totals > 0, smoothed, fallback)).sum())

    def _pairs_of(self, tokens: MaskedTokens) -> NDArray[np.int64]:
        ids = tokens.ids.astype(np.int64)
        return np.asarray((ids[:-1] * self._size + ids[1:])[tokens.loss_mask[1:]])


def bigram_bits_per_byte(data: Dataset, mixture: Mixture) -> float | None:
    """Return the validation score of bigrams counted on a sample of the training tokens."""
    facts = data.facts
    if not facts.val_bytes:
        return None

    def score() -> float:
        model = Bigrams(training_sample(mixture, COUNTED_TOKENS), data.tokenizer.size)
        rows = (row for own in data.sources.values() for row in _rows(own, data.tokenizer.end_id))
        return math.fsum(map(model.nats, rows)) / math.log(2) / facts.val_bytes

    shares = {name: str(share) for name, share in mixture.stable.shares.items()}
    return float(cached("bigrams", [facts.to_dict(), data.tokenizer.sha256, shares], score))


def _rows(source: Source, end_id: int) -> Iterator[MaskedTokens]:
    """Yield the validation tokens. The first token of each row is only context."""
    if source.is_chat:
        yield from source.conversations("val")
        return
    tokens, previous = source.tokens("val"), end_id
    for start in range(0, len(tokens), READ_TOKENS):
        ids = np.concatenate([[previous], tokens[start : start + READ_TOKENS].astype(np.int64)])
        yield MaskedTokens(ids, np.ones(len(ids), bool))
        previous = ids[-1]

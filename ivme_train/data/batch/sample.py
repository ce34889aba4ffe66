"""A sample of the training tokens to count on. It never reads the validation split."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.batch.windows import Batches, concatenate
from ivme_train.data.dataset import PADDING_ID, MaskedTokens

SPAN_TOKENS = 4096


def training_sample(mixture: Mixture, most_tokens: int) -> MaskedTokens:
    """Return up to about `most_tokens` tokens, without padding, with ids as int32.

    Each source gives its share in evenly spaced spans. One that is smaller is taken whole.
    """
    spans = []
    for name, share in mixture.stable.shares.items():
        for ids, loss_mask in _even_spans(mixture.batches[name], int(share * most_tokens)):
            is_text = loss_mask | (ids != PADDING_ID)
            spans.append(MaskedTokens(ids[is_text].astype(np.int32), loss_mask[is_text]))
    return concatenate(spans)


def _even_spans(source: Batches, most_tokens: int) -> Iterator[MaskedTokens]:
    total = -(-len(source.tokens) // SPAN_TOKENS)
    count = min(total, max(1, most_tokens // SPAN_TOKENS))
    for index in range(count):
        start = index * total // count * SPAN_TOKENS
        yield source.read(start, start + SPAN_TOKENS)

"""A sample of the training tokens to count on. It never reads the validation split."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.tokenize.chats import FILLER
from ivme_train.data.tokenize.token_files import Tokens

SPAN_TOKENS = 4096


def training_sample(mixture: Mixture, most_tokens: int) -> NDArray[np.int32]:
    """Each source has its share of `most_tokens`, and one that is smaller is taken whole.

    As in a batch, a negative number is the complement of a token that is not scored.
    """
    spans = [
        span
        for name, share in mixture.stable.shares.items()
        for span in _even_spans(mixture.batches[name].tokens, int(share * most_tokens))
    ]
    return np.concatenate([span[span != FILLER] for span in spans])


def _even_spans(tokens: Tokens, most: int) -> list[NDArray[np.int32]]:
    total = -(-len(tokens) // SPAN_TOKENS)
    count = min(total, max(1, most // SPAN_TOKENS))
    starts = (index * total // count * SPAN_TOKENS for index in range(count))
    return [tokens[start : start + SPAN_TOKENS].astype(np.int32) for start in starts]

"""Dropout whose masks follow from the seed, the step and the row alone.

We draw one random number for each position and one for each channel, and call these a mask's keys.
The product of two keys decides whether an element is dropped. So few numbers are drawn, a resumed
run needs no random state, and dividing the batch into micro-batches changes nothing.
"""

from __future__ import annotations

import hashlib

import numpy as np
import torch
from torch import Tensor

from ivme_train.config.model import ModelConfig

RANGE = 2**15  # The keys lie below this, so that the product of two fits in 32 bits.


def draw_keys(config: ModelConfig, seq_len: int, seed: int, step: int, rows: range) -> Tensor:
    """Return the keys of all masks for these rows of a step's batch, [rows, masks, 1 + T + C].

    A mask's first number is the threshold below which elements are dropped. Each block has two
    masks, and the embedding has the last.
    """
    masks = 2 * config.layers + 1
    numbers = 1 + seq_len + config.width
    row_seeds = (b"%d %d %d" % (seed, step, row) for row in rows)
    drawn = b"".join(hashlib.shake_128(own).digest(2 * masks * numbers) for own in row_seeds)
    keys = np.frombuffer(drawn, "<u2").reshape(len(rows), masks, numbers).astype(np.int32) % RANGE
    keys[..., 0] = round(config.dropout * RANGE)
    return torch.from_numpy(keys)


def drop(x: Tensor, keys: Tensor | None, index: int) -> Tensor:
    """Apply the mask with this index to x [B, T, C], and scale up the elements that remain."""
    if keys is None:
        return x
    threshold, positions, channels = keys[:, index].split([1, x.size(1), x.size(2)], dim=-1)
    # An odd factor permutes the numbers below a power of two, so the product stays uniform.
    uniform = ((positions[:, :, None] | 1) * channels[:, None]) & (RANGE - 1)
    threshold = threshold[:, :, None]
    return torch.where(uniform >= threshold, x * (RANGE / (RANGE - threshold)), 0)

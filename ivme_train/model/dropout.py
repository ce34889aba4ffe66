"""Dropout whose masks follow from the seed, the step and the row alone.

A mask is the product of one random number for each position and one for each channel. Only these
keys are drawn, a resume needs no random state, and dividing the batch changes nothing.
"""

from __future__ import annotations

import hashlib

import numpy as np
import torch
from torch import Tensor

from ivme_train.config.model import ModelConfig

RANGE = 2**15  # the product of two such numbers fits in 32 bits


def dropout_keys(config: ModelConfig, seq_len: int, seed: int, step: int, rows: range) -> Tensor:
    """[rows, masks, 1 + T + C]: the threshold, then the numbers. A block has two masks."""
    shape = (len(rows), 1 + 2 * config.layers, 1 + seq_len + config.width)
    seeds = (b"%d %d %d" % (seed, step, row) for row in rows)
    drawn = b"".join(hashlib.shake_128(own).digest(2 * shape[1] * shape[2]) for own in seeds)
    keys = np.frombuffer(drawn, "<u2").reshape(shape).astype(np.int32) % RANGE
    keys[..., 0] = round(config.dropout * RANGE)
    return torch.from_numpy(keys)


def keys_that_drop_nothing(config: ModelConfig, ids: Tensor) -> Tensor:
    shape = (len(ids), 1 + 2 * config.layers, 1 + ids.size(1) + config.width)
    return torch.zeros(shape, dtype=torch.int32, device=ids.device)


def drop(x: Tensor, keys: Tensor | None, mask: int) -> Tensor:
    if keys is None:
        return x
    threshold, positions, channels = keys[:, mask].split([1, x.size(1), x.size(2)], dim=-1)
    # An odd factor permutes the numbers below a power of two, so the product stays uniform.
    uniform = (positions[:, :, None] | 1) * channels[:, None] & (RANGE - 1)
    threshold = threshold[:, :, None]
    return torch.where(uniform >= threshold, x * (RANGE / (RANGE - threshold)), 0)

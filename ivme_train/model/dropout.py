"""Dropout whose masks follow from the seed, the step and the row alone.

A mask is the product of one random number for each position and one for each channel. So only those
few numbers are drawn, a resume needs no random state, and dividing the batch changes nothing.
"""

from __future__ import annotations

import hashlib

import numpy as np
import torch
from torch import Tensor

from ivme_train.config.model import ModelConfig

RANGE = 2**15  # the product of two such numbers fits in 32 bits


def draw_noise(config: ModelConfig, seq_len: int, seed: int, step: int, rows: range) -> Tensor:
    """[rows, sites, 1 + T + C]: the threshold, then the numbers. A block has two sites."""
    shape = (len(rows), 1 + 2 * config.layers, 1 + seq_len + config.width)
    keys = (b"%d %d %d" % (seed, step, row) for row in rows)
    drawn = b"".join(hashlib.shake_128(key).digest(2 * shape[1] * shape[2]) for key in keys)
    noise = np.frombuffer(drawn, "<u2").reshape(shape).astype(np.int32) % RANGE
    noise[..., 0] = round(config.dropout * RANGE)
    return torch.from_numpy(noise)


def no_noise(config: ModelConfig, ids: Tensor) -> Tensor:
    """Drops nothing, through the same compiled code."""
    shape = (len(ids), 1 + 2 * config.layers, 1 + ids.size(1) + config.width)
    return torch.zeros(shape, dtype=torch.int32, device=ids.device)


def drop(x: Tensor, noise: Tensor | None, site: int) -> Tensor:
    if noise is None:
        return x
    threshold, positions, channels = noise[:, site].split([1, x.size(1), x.size(2)], dim=-1)
    # An odd factor permutes the numbers below a power of two, so the product stays uniform.
    uniform = (positions[:, :, None] | 1) * channels[:, None] & (RANGE - 1)
    threshold = threshold[:, :, None]
    return torch.where(uniform >= threshold, x * (RANGE / (RANGE - threshold)), 0)

"""Sampled softmax: a training step scores only part of the vocabulary.

In a small model the output layer is most of the work. A batch's targets are a fraction of the
vocabulary, so they are scored in full, and an even sample stands in for all the other tokens.
"""

from __future__ import annotations

import math
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

SIZE_STEP = 64  # few different shapes keep the matrix libraries' caches warm


class Shortlist(NamedTuple):
    ids: Tensor  # [K]
    offsets: Tensor  # [K], added to the logits: the log of how many tokens each stands for
    places: Tensor  # [V], where each target is in `ids`


def draw_shortlist(
    targets: Tensor, vocab_size: int, samples: int, seed: int, step: int
) -> Shortlist:
    """`targets` are those of the whole batch, so that dividing it changes nothing."""
    is_target = torch.bincount(targets.flatten(), minlength=vocab_size) > 0
    present, others = is_target.nonzero()[:, 0], (~is_target).nonzero()[:, 0]
    count = min(len(others), samples + -(len(present) + samples) % SIZE_STEP)
    offsets = torch.zeros(len(present) + count)
    if count:
        # A BPE numbers its tokens roughly by frequency, so even spacing also balances the sample.
        phase = zlib.crc32(b"%d %d" % (seed, step)) % len(others)
        offsets[len(present) :] = math.log(len(others) / count)
        others = others[(torch.arange(count) * len(others) + phase) // count]
    return Shortlist(torch.cat([present, others]), offsets, is_target.cumsum(0) - 1)

"""Earlier positions: the cache for generating, and the shifts that a convolution reads."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Cache:
    """What each module has seen of the positions so far, such as attention's keys and values."""

    def __init__(self) -> None:
        self.length = 0
        self._past: dict[nn.Module, Tensor] = {}

    def extend(self, owner: nn.Module, new: Tensor) -> Tensor:
        """Append `new` [B, H, T, D] to what `owner` has stored, and return the whole."""
        if owner in self._past:
            new = torch.cat([self._past[owner], new], dim=2)
        self._past[owner] = new
        return new


def shifted(
    owner: nn.Module, x: Tensor, count: int, positions: Tensor | None, cache: Cache | None
) -> list[Tensor]:
    """Return x [B, T, C] delayed by `count` positions, by one fewer, and so on down to one.

    A position before the start of its sequence reads as 0.
    """
    time = x.size(1)
    if cache is not None:
        x = cache.extend(owner, x[:, None])[:, 0, -(time + count) :]
    padded = F.pad(x, (0, 0, time + count - x.size(1), 0))
    shifts = []
    for delay in range(count, 0, -1):
        values = padded[:, count - delay : count - delay + time]
        if positions is not None:
            values = torch.where(positions[..., None] >= delay, values, 0)
        shifts.append(values)
    return shifts

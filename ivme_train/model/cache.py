"""Earlier positions: the cache of generation, and the shifts that convolutions and n-grams read."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Cache:
    """What each module has seen of the positions so far, such as attention's keys and values."""

    def __init__(self) -> None:
        self.length = 0
        self._held: dict[nn.Module, Tensor] = {}

    def extend(self, owner: nn.Module, new: Tensor) -> Tensor:
        """All that `owner` has added, [B, H, T, D]."""
        if owner in self._held:
            new = torch.cat([self._held[owner], new], dim=2)
        self._held[owner] = new
        return new


def shifted(
    owner: nn.Module, x: Tensor, count: int, positions: Tensor | None, cache: Cache | None
) -> list[Tensor]:
    """x [B, T, C] as it was `count` positions ago, and so on down to 1 position ago.

    Before a sequence begins, it is 0.
    """
    time = x.size(1)
    if cache is not None:
        x = cache.extend(owner, x[:, None])[:, 0, -(time + count) :]
    padded = F.pad(x, (0, 0, time + count - x.size(1), 0))
    shifts = [padded[:, start : start + time] for start in range(count)]
    if positions is None:
        return shifts
    return [torch.where(positions[..., None] >= count - i, s, 0) for i, s in enumerate(shifts)]

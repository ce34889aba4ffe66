"""What generation remembers of the positions so far."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor


class Cache:
    """Attention keeps all its keys and values here. Taps and n-grams keep a few last inputs."""

    def __init__(self) -> None:
        self.length = 0
        self._held: dict[Hashable, Tensor] = {}

    def extend(self, owner: Hashable, new: Tensor) -> Tensor:
        """All that `owner` has added, along the second to last dimension."""
        if owner in self._held:
            new = torch.cat([self._held[owner], new], dim=-2)
        self._held[owner] = new
        return new

    def slide(self, owner: Hashable, new: Tensor, count: int) -> Tensor:
        """`new` [B, T, C] after the `count` positions before it, which start as zeros."""
        self._held.setdefault(owner, new.new_zeros(len(new), count, new.size(2)))
        joined = self.extend(owner, new)
        self._held[owner] = joined[:, new.size(1) :]
        return joined


def with_past(owner: Hashable, x: Tensor, count: int, cache: Cache | None) -> Tensor:
    return cache.slide(owner, x, count) if cache else torch.nn.functional.pad(x, (0, 0, count, 0))

"""Dynamic loss scaling, which lifts small gradients into fp16's range (arXiv:1710.03740)."""

from __future__ import annotations

import torch
from torch import Tensor

STEPS_TO_DOUBLE = 500
LARGEST = 2.0**24


class LossScale:
    """The factor on the loss. It lives on the device and changes in place, so no step waits."""

    def __init__(self, value: float, device: torch.device) -> None:
        self.value = torch.tensor(value, device=device)
        self.fell = torch.tensor(False, device=device)  # in the latest update

    def grow_if_due(self, step: int) -> None:
        """Double the scale every STEPS_TO_DOUBLE steps."""
        if step % STEPS_TO_DOUBLE == 0:
            self.value.mul_(2).clamp_(max=LARGEST)

    def update(self, overflowed: Tensor) -> None:
        """Halve the scale, down to 1, if the step's gradient overflowed."""
        self.fell = overflowed & (self.value > 1)
        self.value.mul_(torch.where(self.fell, 0.5, 1))

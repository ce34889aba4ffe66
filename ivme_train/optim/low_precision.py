"""Steps in float32 for weights that are stored in bfloat16 or float16.

A bfloat16 weight has 8 significant bits, so a small update or a weight decay rounds away to
nothing. In float16, AdamW's mean square underflows and the step is NaN. So such a weight is
widened for its step, and its optimizer state is float32. What is lost when it is rounded again is
kept in that state, and added back at the next step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

REMAINDER = "rounding_remainder"


def is_low_precision(weight: Tensor) -> bool:
    """Return whether a weight is stored in 16 bits."""
    return weight.dtype in (torch.bfloat16, torch.float16)


@contextlib.contextmanager
def in_float32(optimizer: Optimizer) -> Iterator[None]:
    """Make the optimizer's 16-bit weights and their gradients float32 for the time of one step."""
    weights = [weight for weight in _low_precision_weights(optimizer) if weight.grad is not None]
    with _widened(weights) as stored:
        for weight in weights:
            remainder = optimizer.state.get(weight, {}).get(REMAINDER)
            if remainder is not None:
                weight.data += remainder
        yield
        for weight, narrow in zip(weights, stored, strict=True):
            narrow.copy_(weight.data)
            optimizer.state[weight][REMAINDER] = weight.data - narrow


@contextlib.contextmanager
def keeping_float32_state(optimizer: Optimizer) -> Iterator[None]:
    """Wrap `load_state_dict`, which would round all state to the precision of its weight."""
    with _widened(_low_precision_weights(optimizer)):
        yield


class Float32AdamW(AdamW):
    """AdamW that takes the steps of 16-bit weights in float32."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with in_float32(self):
            super().step()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        with keeping_float32_state(self):
            super().load_state_dict(state_dict)


def _low_precision_weights(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if is_low_precision(p)]


@contextlib.contextmanager
def _widened(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    """Give each weight a float32 copy of its values and gradient, and yield the original values."""
    values = [weight.data for weight in weights]
    grads = [weight.grad for weight in weights]
    try:
        for weight, grad in zip(weights, grads, strict=True):
            _replace(weight, weight.data.float(), None if grad is None else grad.float())
        yield values
    finally:
        for weight, value, grad in zip(weights, values, grads, strict=True):
            _replace(weight, value, grad)


def _replace(weight: Tensor, value: Tensor, grad: Tensor | None) -> None:
    weight.grad = None  # torch refuses a gradient of another type than its weight.
    weight.data = value
    weight.grad = grad

"""A running average of the weights, which is the model of a run with `weight_average`.

At a constant rate the weights keep jittering round a good point. Their average lies much nearer to
it, which is what a decay of the rate would otherwise achieve. So the run has a good model after any
step, and can always go on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

# Step s counts in proportion to about s to this power. So the average spans a fixed share of the
# steps so far, and does not depend on the run's length.
POWER = 2
# The average skips all but every second step from this one on, and all but every fourth from twice
# this one. Averaging a large vocabulary's tables at every step takes a twentieth of a CPU's time.
STEPS_PER_STRIDE = 100
LONGEST_STRIDE = 4
LATEST = "/latest_weight"  # ends the name of a weight that a checkpoint keeps beside its average


def share_of_step(step: int) -> float:
    """Return how far the average moves towards the weights after this step. After step 1, fully.

    Once it spans hundreds of steps, the weights of every few steps say as much as all of them.
    """
    stride = min(2 ** (step // STEPS_PER_STRIDE).bit_length(), LONGEST_STRIDE)
    if step % stride:
        return 0.0
    return (POWER + 1) / (step / stride + POWER)


class WeightAverage:
    """Averages the trained parameters. Outside `applied`, the model has their latest values."""

    def __init__(self, model: nn.Module, saved: dict[str, Tensor]) -> None:
        """Start from the model's weights, and give it the latest ones if `saved` holds them.

        A checkpoint's model is the average, and its optimizer's state has the latest weights. They
        are taken out of `saved`.
        """
        self._parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self._averages = [parameter.detach().clone() for parameter in self._parameters.values()]
        for name, parameter in self._parameters.items():
            if name + LATEST in saved:
                parameter.detach().copy_(saved.pop(name + LATEST))

    @torch.no_grad()
    def update(self, share: Tensor) -> None:
        """Move the average by this share of the way towards the latest weights."""
        if share.is_cpu and not share:
            return
        for average, parameter in zip(self._averages, self._parameters.values(), strict=True):
            average.lerp_(parameter, share)

    def latest_tensors(self) -> dict[str, Tensor]:
        """Return the latest weights, under the names that they have in a checkpoint."""
        return {name + LATEST: p.detach().contiguous() for name, p in self._parameters.items()}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the average inside this context. No memory is copied or moved."""
        latest = [parameter.data for parameter in self._parameters.values()]
        try:
            for parameter, average in zip(self._parameters.values(), self._averages, strict=True):
                parameter.data = average
            yield
        finally:
            for parameter, weight in zip(self._parameters.values(), latest, strict=True):
                parameter.data = weight

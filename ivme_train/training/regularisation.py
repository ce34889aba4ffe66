"""Dropout and weight decay that grow as the text is repeated.

New text needs no regularisation, and a model memorises text that it sees again and again. So the
strength follows the epochs made so far: it is 0 in the first epoch, and 1 after 8. It does not
depend on the run's length, so a short run that is resumed equals a long one.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ivme_train.config.repeats import RepeatsConfig
from ivme_train.data.batch.mixture import Mixture
from ivme_train.model.protocol import Model
from ivme_train.optim.groups import Group

REFERENCE_EPOCHS = 8  # after which the strength is 1
MOST_DROPOUT = 0.5
MOST_DECAY = 0.02  # a step, which a text of only a few batches would exceed


class Regularisation(NamedTuple):
    """A step's added dropout, and the shares by which the weights shrink at the peak rate."""

    dropout: float
    body_decay: float
    table_decay: float


def regularisation_at(step: int, config: RepeatsConfig, mixture: Mixture) -> Regularisation:
    """Return what is added at a step, which counts from 1."""
    epochs = typical_epochs(mixture, step - 1)
    if epochs <= 1:
        return Regularisation(0.0, 0.0, 0.0)
    strength = math.log(epochs, REFERENCE_EPOCHS)
    # Dropout goes on growing, but the decay falls again. The average of the weights spans a fixed
    # share of the steps so far, and suffers if the weights forget much faster than that.
    decay_strength = min(strength, REFERENCE_EPOCHS / epochs)
    # The decay is given for an epoch, so that the weights forget in the same share of any text.
    epoch_steps = (step - 1) / epochs
    return Regularisation(
        dropout=min(config.dropout * strength, MOST_DROPOUT),
        body_decay=min(config.body_decay * decay_strength / epoch_steps, MOST_DECAY),
        table_decay=min(config.table_decay * decay_strength / epoch_steps, MOST_DECAY),
    )


def typical_epochs(mixture: Mixture, steps: int) -> float:
    """Return how often a typical token of these steps has been seen.

    It is a geometric mean over the sources, so that one small source does not decide for all.
    """
    windows = mixture.windows_seen(steps)
    total = sum(windows.values())
    if not total:
        return 0.0
    epochs = mixture.epochs(steps)
    return math.prod(epochs[name] ** (count / total) for name, count in windows.items())


class RepeatDecay:
    """Shrinks the matrices, on top of their optimizers' own weight decay.

    The tables are the embedding and the head. They get a decay of their own, because the rows of
    rare words memorise a text first.
    """

    def __init__(self, model: Model, groups: list[Group], has_bias_channel: bool) -> None:
        """With `has_bias_channel`, the tables' first channel is spared.

        A start from counts keeps the tokens' frequencies there, which are worth remembering.
        """
        embeddings = (m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding))
        tables = {model.head, *embeddings}
        matrices: list[Tensor] = [
            parameter
            for group in groups
            for parameter in group.parameters.values()
            if parameter.requires_grad and parameter.ndim == 2
        ]
        self._body = [matrix for matrix in matrices if matrix not in tables]
        self._tables = [matrix for matrix in matrices if matrix in tables]
        self._first_channel = int(has_bias_channel)

    @torch.no_grad()
    def apply(self, decays: Tensor, skip: Tensor) -> None:
        """Shrink the body and the tables by their two shares, unless the step is skipped."""
        factors = torch.where(skip, 1, 1 - decays)
        tables = [table[:, self._first_channel :] for table in self._tables]
        for matrices, factor in zip((self._body, tables), factors, strict=True):
            if matrices:
                torch._foreach_mul_(matrices, factor)

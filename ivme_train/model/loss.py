"""Old names, until their callers have moved to objectives/."""

from __future__ import annotations

import torch
from torch import Tensor

from ivme_train.model.protocol import Model
from ivme_train.objectives.cross_entropy import CrossEntropy
from ivme_train.objectives.protocol import PADDING as PADDING


class NextTokenLoss:
    def __init__(self, dtype: torch.dtype, compiled: bool) -> None:
        pass

    @torch.no_grad()
    def score(self, model: Model, inputs: Tensor, targets: Tensor) -> Tensor:
        return CrossEntropy().score(model, model.hidden_states(inputs), targets)[0]

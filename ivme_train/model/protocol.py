"""What training needs of a model. Shapes: B sequences, T positions, C width, V vocabulary."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ivme_train.config.model import ModelConfig


class Model(nn.Module):
    """The base class of every language model that ivme-train trains.

    A subclass defines `hidden_states` and `head`, and the other members have defaults. The two are
    kept apart so that the loss can apply the head to a few tokens at a time, and the logits of a
    whole batch never exist.
    """

    # An elementwise function of the logits, such as a soft cap.
    transform_logits: Callable[[Tensor], Tensor] | None = None
    # True promises that a step keeps no state, draws no random numbers and never reads a tensor's
    # value in Python. Several threads may then run the model at once, and a GPU may capture it.
    static_graph = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def head(self) -> Tensor:
        """The output matrix, [V, C]."""
        raise NotImplementedError

    def hidden_states(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """Return what the head reads, [B, T, C], for token ids [B, T].

        `positions` [B, T] is given if a row holds several sequences. It restarts at 0 with each,
        and a token should not see the sequences before its own.
        """
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the head to hidden states."""
        logits = F.linear(hidden, self.head)
        return self.transform_logits(logits) if self.transform_logits else logits

    def forward(self, ids: Tensor) -> Tensor:
        """Return the logits [B, T, V] for token ids [B, T]."""
        self.warn_beyond_context(ids.size(1))
        return self.logits(self.hidden_states(ids))

    def warn_beyond_context(self, length: int) -> None:
        """Warn if an input is longer than any that the model was trained on."""
        if length > self.config.context:
            warnings.warn(
                f"The input has {length:,} tokens, but the model was trained with a context of "
                f"{self.config.context:,}, so its later predictions are unreliable. Cut the input "
                "into windows, as ivme-train eval does.",
                stacklevel=5,
            )

    def step_inputs(self, seed: int, step: int, rows: range, seq_len: int) -> dict[str, Tensor]:
        """Return further arguments for a training step, each with one entry for each row."""
        return {}

    def for_training(self, dtype: torch.dtype, compile: Any) -> Callable[..., Tensor]:
        """Return a version of `hidden_states` that multiplies in `dtype`.

        `compile` is torch.compile, or a function that returns its argument unchanged.
        """
        compiled = compile(self.hidden_states, fullgraph=False)

        def hidden_states(ids: Tensor, **inputs: Tensor) -> Tensor:
            with torch.autocast(ids.device.type, dtype, enabled=dtype != torch.float32):
                hidden: Tensor = compiled(ids, **inputs)
            return hidden.to(dtype)

        return hidden_states

"""The `counts` section. conf/config.yaml has the meaning of each key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from ivme_train.config.checks import Count, Flag, Fraction, Index, Section
from ivme_train.config.model import ModelConfig
from ivme_train.errors import InputError

Neighbors = Annotated[Index, Field(le=256, multiple_of=2), "an even number from 0 to 256"]
SampleSize = Annotated[Count, Field(ge=2**13, le=2**28), "a whole number from 8,192 to 2^28"]


@dataclass(frozen=True)
class CountsConfig(Section):
    """How a run uses the n-gram counts of its text: for its first weights, and as soft targets."""

    init: Flag = False
    induction_head: Flag = False
    neighbors: Neighbors = 0
    weight: Fraction = 0.9
    fade_tokens: Count = 400_000
    sample_tokens: SampleSize = 2**23

    def check_init(self, model: ModelConfig) -> None:
        """Raise InputError if `init` cannot start this model."""
        if not model.is_ivme:
            raise InputError("counts.init cannot start a model._target_. Use counts.init=false.")
        if model.tie_embeddings:
            raise InputError(
                "counts.init gives the embedding and the head different values. "
                "Use model.tie_embeddings=false, or counts.init=false."
            )
        attends_after_convolution = "a" in model.layer_kinds.partition("c")[2]
        if self.induction_head and not (attends_after_convolution and model.qk_norm):
            raise InputError(
                "counts.induction_head needs a convolution and, after it, attention with QK-norm, "
                "as in recipe=quick. For this model, use counts.induction_head=false."
            )

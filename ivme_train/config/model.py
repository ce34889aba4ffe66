"""The `model` section. conf/model/tiny.yaml has the meaning of each key."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from ivme_train.config.checks import (
    Arguments,
    Count,
    Flag,
    Fraction,
    Positive,
    Section,
    Text,
)
from ivme_train.errors import InputError

Dropout = Annotated[Fraction, Field(le=0.9), "a number from 0 to 0.9"]
RopeScaling = Annotated[tuple[Positive, Positive, Positive, Count], "four numbers"]


@dataclass(frozen=True)
class ModelConfig(Section):
    """The shape and the options of a model."""

    layers: Count
    width: Count
    heads: Count
    kv_heads: Count | None
    ffn: Count
    vocab_size: Count
    context: Count
    rope_theta: Positive
    norm_eps: Positive
    tie_embeddings: Flag
    qk_norm: Flag
    xsa: Flag
    init_std: Positive
    pattern: Text = "a"
    dropout: Dropout = 0.0
    head_size: Count | None = None
    rope_scaling: RopeScaling | None = None
    logit_softcap: Positive | None = None
    _target_: Text | None = None
    arguments: Arguments = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self._target_:  # Another class gives these settings a meaning of its own.
            return
        if set(self.pattern) - set("ac") or len(self.pattern) > self.layers:
            raise InputError(
                f"model.pattern={self.pattern} must have up to model.layers={self.layers} letters: "
                "a for attention and c for a convolution."
            )
        if self.rope_scaling and self.rope_scaling[1] >= self.rope_scaling[2]:
            raise InputError("model.rope_scaling needs a low factor below its high factor.")
        if self.head_size and self.head_size % 2:
            raise InputError(f"model.head_size={self.head_size} must be even, for RoPE's pairs.")
        if not self.head_size and self.width % (2 * self.heads):
            raise InputError(
                f"model.width={self.width} must be a multiple of twice model.heads={self.heads}, "
                "because RoPE rotates pairs of a head's dimensions."
            )
        if self.heads % self.key_value_heads:
            raise InputError(
                f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}."
            )

    @property
    def is_ivme(self) -> bool:
        """Whether the model is the İvme transformer, or the subclass that some stored runs name."""
        return not self._target_ or self._target_.startswith("ivme_train.migrations.")

    @property
    def head_dim(self) -> int:
        """The number of dimensions in each attention head."""
        return self.head_size or self.width // self.heads

    @property
    def key_value_heads(self) -> int:
        """The number of key and value heads."""
        return self.kv_heads or self.heads

    @property
    def layer_kinds(self) -> str:
        """One letter for each layer. The pattern repeats so that it ends with the last layer."""
        repeats = math.ceil(self.layers / len(self.pattern))
        return (self.pattern * repeats)[-self.layers :]

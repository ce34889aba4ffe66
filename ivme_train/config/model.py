"""The `model` section. conf/model/tiny.yaml has the meaning of each key."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from ivme_train.config.checks import (
    Arguments,
    Count,
    Flag,
    Fraction,
    Index,
    Positive,
    Section,
    Text,
)
from ivme_train.errors import InputError


@dataclass(frozen=True)
class ModelConfig(Section):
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
    activation: Literal["swiglu", "relu2"] = "swiglu"
    mixing: Annotated[Index, Field(le=16), "a whole number from 0 to 16"] = 0
    ngrams: Annotated[Count, Field(le=8), "a whole number from 1 to 8"] = 1
    ngram_rows: Annotated[Count, Field(lt=2**31), "a whole number above 0, below 2^31"] = 65536
    dropout: Annotated[Fraction, Field(le=0.9), "a number from 0 to 0.9"] = 0.0
    head_size: Count | None = None
    rope_scaling: Annotated[tuple[Positive, Positive, Positive, Count], "four numbers"] | None = (
        None
    )
    blocked_attention: Flag = False
    logit_softcap: Positive | None = None
    _target_: Text | None = None
    arguments: Arguments = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self._target_:  # whose class gives these settings a meaning of its own
            return
        if set(self.pattern) - set("acm") or len(self.pattern) > self.layers:
            raise InputError(
                f"model.pattern={self.pattern} must have up to model.layers={self.layers} letters: "
                "a for attention, c for a convolution, m for an MLP alone."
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
    def head_dim(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def key_value_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def layer_kinds(self) -> str:
        """The pattern repeats, and ends with the last layer."""
        return (self.pattern * -(-self.layers // len(self.pattern)))[-self.layers :]

    @property
    def has_tables(self) -> bool:
        return self.ngrams > 1

"""The sections of the config. conf/ holds the defaults, and the meaning of each key.

A field with a default here is one that saved runs may lack: that default is how they behaved.
"""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from ivme_train.config.checks import (
    Betas,
    Count,
    Flag,
    Fraction,
    Index,
    Momentum,
    NonNegative,
    Positive,
    Section,
    Several,
    Text,
)
from ivme_train.config.roles import Role
from ivme_train.errors import InputError

DecayShape = Literal["linear", "sqrt", "cosine"]
UpdateScale = Literal["shape", "adamw_rms"]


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

    def __post_init__(self) -> None:
        if set(self.pattern) - set("acm") or len(self.pattern) > self.layers:
            raise InputError(
                f"model.pattern={self.pattern} must have up to model.layers={self.layers} letters: "
                "a for attention, c for a convolution, m for an MLP alone."
            )
        if self.width % (2 * self.heads):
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
        return self.width // self.heads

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


@dataclass(frozen=True)
class GroupRule(Section):
    match: Several[Text]
    optimizer: Literal["muon", "adamw", "rowwise", "frozen"]
    ndim: Count | None = None
    lr_scale: NonNegative = 1.0
    weight_decay: NonNegative | None = None


@dataclass(frozen=True)
class MuonConfig(Section):
    momentum: Momentum
    nesterov: Flag
    ns_steps: Count
    weight_decay: NonNegative
    scale: UpdateScale
    normalize_rows: Flag


@dataclass(frozen=True)
class AdamWConfig(Section):
    betas: Betas
    eps: Positive
    weight_decay: NonNegative


@dataclass(frozen=True)
class RowwiseConfig(Section):
    lr: Positive = 0.06
    beta: Fraction = 0.99


@dataclass(frozen=True, kw_only=True)
class OptimConfig(Section):
    main: Literal["muon", "adamw"]
    muon: MuonConfig
    adamw: AdamWConfig
    rowwise: RowwiseConfig = RowwiseConfig()
    groups: dict[str, GroupRule]

    def uses(self, optimizer: str) -> bool:
        return any(rule.optimizer == optimizer for rule in self.groups.values())


@dataclass(frozen=True)
class ScheduleConfig(Section):
    name: Literal["wsd", "cosine"]
    decay_shape: DecayShape
    final_lr_ratio: Fraction
    default_warmup: Index


@dataclass(frozen=True)
class DataConfig(Section):
    path: Annotated[Several[Text] | None, Role.LOCATION]
    val_path: Annotated[Several[Text] | None, Role.LOCATION]
    text_field: Text
    encoding: Text
    separator: Text | None
    max_bytes: Count | None
    val_fraction: Annotated[Positive, Field(le=0.5), "above 0 and at most 0.5"]
    val_max_bytes: Count
    shift_windows: Flag = False

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise InputError(
                f"data.encoding={self.encoding} is unknown. Try utf-8, utf-16 or cp1252."
            ) from None


@dataclass(frozen=True)
class TokenizerConfig(Section):
    name: Text | None
    sample_bytes: Count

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

    def __post_init__(self) -> None:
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


@dataclass(frozen=True)
class GroupRule(Section):
    match: Several[Text]
    optimizer: Literal["muon", "adamw", "frozen"]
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
class OptimConfig(Section):
    main: Literal["muon", "adamw"]
    muon: MuonConfig
    adamw: AdamWConfig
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

"""The sections of the config. conf/ holds the defaults, and the meaning of each key.

A field with a default here is one that saved runs may lack: that default is how they behaved.
"""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from ivme_train.config.checks import (
    Betas,
    Call,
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
    check,
)
from ivme_train.config.roles import Role
from ivme_train.errors import InputError, suggest

OPTIMIZERS = ("muon", "adamw", "rowwise", "frozen")
DecayShape = Literal["linear", "sqrt", "cosine"]
Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "tokens"]
Paths = Several[Text] | None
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
    head_size: Count | None = None
    rope_scaling: Annotated[tuple[Positive, Positive, Positive, Count], "four numbers"] | None = (
        None
    )

    def __post_init__(self) -> None:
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


@dataclass(frozen=True)
class GroupRule(Section):
    match: Several[Text]
    optimizer: Text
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
    lr: Positive = 0.02
    beta: Fraction = 0.99


@dataclass(frozen=True, kw_only=True)
class OptimConfig(Section):
    main: Literal["muon", "adamw"]
    muon: MuonConfig
    adamw: AdamWConfig
    rowwise: RowwiseConfig = RowwiseConfig()
    groups: dict[str, GroupRule]
    custom: dict[Text, Call] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, call in self.custom.items():
            if name in OPTIMIZERS or not name.isidentifier():
                raise InputError(f"optim.custom.{name} needs another name, of letters and digits.")
            check(Call, call or "nothing", f"optim.custom.{name}")
            check(Positive, call.get("lr"), f"optim.custom.{name}.lr")
        for name, rule in self.groups.items():
            if rule.optimizer not in (known := [*OPTIMIZERS, *self.custom]):
                raise InputError(
                    f"optim.groups.{name}.optimizer={rule.optimizer} is unknown. "
                    f"{suggest(rule.optimizer, known)} optim.custom adds your own."
                )

    def uses(self, optimizer: str) -> bool:
        return any(rule.optimizer == optimizer for rule in self.groups.values())


@dataclass(frozen=True)
class ScheduleConfig(Section):
    name: Literal["wsd", "cosine"]
    decay_shape: DecayShape
    final_lr_ratio: Fraction
    default_warmup: Index
    custom: Call = field(default_factory=dict)


@dataclass(frozen=True)
class SourceConfig(Section):
    """One text of a mixture. A reading key that is left out is that of `data`."""

    path: Several[Text]
    val_path: Several[Text] | None = None
    format: Format | None = None
    text_field: Text | None = None
    encoding: Text | None = None
    separator: Text | None = None
    max_bytes: Count | None = None
    weight: Annotated[NonNegative | None, Role.RATES] = None
    decay_weight: Annotated[NonNegative | None, Role.RATES] = None


@dataclass(frozen=True)
class DataConfig(Section):
    path: Annotated[Paths, Role.LOCATION]
    val_path: Annotated[Paths, Role.LOCATION]
    text_field: Text
    encoding: Text
    separator: Text | None
    max_bytes: Count | None
    val_fraction: Annotated[Positive, Field(le=0.5), "above 0 and at most 0.5"]
    val_max_bytes: Count
    shift_windows: Flag = False
    format: Format | None = None
    special_tokens: Flag = False
    token_bits: Literal[16, 32] | None = None
    version: Annotated[Literal[1, 2], Role.LOCATION] = 1
    sources: Annotated[dict[Text, SourceConfig], Role.LOCATION] = field(
        default_factory=dict, hash=False
    )

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise InputError(
                f"data.encoding={self.encoding} is unknown. Try utf-8, utf-16 or cp1252."
            ) from None
        if not self.sources:
            return
        if self.path or self.val_path:
            raise InputError(
                "data.sources takes the place of data.path and data.val_path. Move those into a "
                "source, as in 'data.sources={main:{path:books},code:{path:src}}'."
            )
        for name in self.parts():
            if not re.fullmatch(r"[\w-]+", name):
                raise InputError(f"The source {name!r} needs a name of letters, digits, _ and -.")
        for key, decaying in (("weight", False), ("decay_weight", True)):
            if not self.weights(decaying):
                raise InputError(f"Every source has a {key} of 0. Give one of them more.")

    def parts(self) -> dict[str, DataConfig]:
        """Each source as a text of its own. data.path is one source without a name."""

        def alone(source: SourceConfig) -> DataConfig:
            own = {k: v for k, v in vars(source).items() if v and not k.endswith("weight")}
            return replace(self, **own, sources={})

        return {name: alone(source) for name, source in self.sources.items()} or {"": self}

    def weights(self, decaying: bool) -> dict[str, float | None]:
        """Of the sources that are drawn from, by name. None stands for a source's size."""
        weights = {
            name: s.decay_weight if decaying and s.decay_weight is not None else s.weight
            for name, s in sorted(self.sources.items())
        }
        return {n: w for n, w in weights.items() if w != 0} if weights else {"": None}

    def with_paths(self, change: Callable[[str], str]) -> DataConfig:
        def changed(text: DataConfig | SourceConfig) -> dict[str, Any]:
            both = {"path": text.path, "val_path": text.val_path}
            return {key: paths and tuple(map(change, paths)) for key, paths in both.items()}

        sources = {name: replace(s, **changed(s)) for name, s in self.sources.items()}
        return replace(self, **changed(self), sources=sources)


@dataclass(frozen=True)
class TokenizerConfig(Section):
    name: Text | None
    sample_bytes: Count

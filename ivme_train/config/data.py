"""The `data` and `tokenizer` sections. conf/data/stdlib.yaml has the meaning of each key."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import Field

from ivme_train.config.checks import (
    Count,
    Flag,
    NonNegative,
    Positive,
    Section,
    Several,
    Text,
)
from ivme_train.config.roles import Role
from ivme_train.errors import InputError

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "tokens"]
DEFAULT_FIELD = "text"
# The keys of `data` that a source of a mixture can set for itself.
READING_KEYS = ("path", "val_path", "format", "text_field", "encoding", "separator", "max_bytes")
Paths = Several[Text] | None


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
    """Where the text is, how it is read, and how much of it is held out."""

    path: Annotated[Paths, Role.LOCATION]
    val_path: Annotated[Paths, Role.LOCATION]
    text_field: Text | None
    encoding: Text
    separator: Text | None
    max_bytes: Count | None
    val_fraction: Annotated[Positive, Field(le=0.5), "above 0 and at most 0.5"]
    val_max_bytes: Count
    shift_windows: Flag = False
    format: Format | None = None
    special_tokens: Flag = False
    token_bits: Literal[16, 32, 64] | None = None
    prefer_conversations: Annotated[Flag | None, Role.LOCATION] = None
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
        for name in self.sources:
            if not re.fullmatch(r"[\w-]+", name):
                raise InputError(f"The source {name!r} needs a name of letters, digits, _ and -.")
        for key, decaying in (("weight", False), ("decay_weight", True)):
            if not self.weights(decaying):
                raise InputError(f"Every source has a {key} of 0. Give one of them more.")

    @property
    def field_name(self) -> str:
        """The field or column that holds a record's text."""
        return self.text_field or DEFAULT_FIELD

    @property
    def prefers_conversations(self) -> bool:
        """Whether a record that has the text field and is a conversation too is read as one."""
        if self.prefer_conversations is None:
            return self.text_field is None
        return self.prefer_conversations

    def parts(self) -> dict[str, DataConfig]:
        """Return each source as a config of its own. data.path is one source, with the name ''."""
        if self.sources and (self.path or self.val_path):
            raise InputError(
                "data.sources takes the place of data.path and data.val_path. Move those into a "
                "source, as in 'data.sources={main:{path:books},code:{path:src}}'."
            )

        if not self.sources:
            return {"": self}
        parts = {}
        for name, source in self.sources.items():
            own = {key: getattr(source, key) for key in READING_KEYS if getattr(source, key)}
            parts[name] = replace(self, **own, sources={})
        return parts

    def weights(self, decaying: bool) -> dict[str, float | None]:
        """Return the weight of each source that is drawn from, before the decay or during it.

        None means that the source has no weight of its own, and is weighted by its size.
        """
        if not self.sources:
            return {"": None}
        weights = {}
        for name, source in sorted(self.sources.items()):
            has_decay_weight = decaying and source.decay_weight is not None
            weights[name] = source.decay_weight if has_decay_weight else source.weight
        return {name: weight for name, weight in weights.items() if weight != 0}

    def shares(self, decaying: bool, sizes: Mapping[str, float]) -> dict[str, Fraction]:
        """Return each source's exact share of the training tokens.

        The sources without a weight have a weight of 1 together, which they divide by `sizes`.
        """
        unweighted = [name for name, weight in self.weights(False).items() if weight is None]
        pooled_size = sum(Fraction(sizes[name]) for name in unweighted)
        exact = {
            name: Fraction(sizes[name]) / pooled_size if weight is None else Fraction(str(weight))
            for name, weight in self.weights(decaying).items()
        }
        return {name: weight / sum(exact.values()) for name, weight in exact.items()}

    def with_paths(self, change: Callable[[str], str]) -> DataConfig:
        """Return a copy with `change` applied to every path, those of the sources included."""

        def changed(text: DataConfig | SourceConfig) -> dict[str, Any]:
            both = {"path": text.path, "val_path": text.val_path}
            return {key: paths and tuple(map(change, paths)) for key, paths in both.items()}

        sources = {name: replace(s, **changed(s)) for name, s in self.sources.items()}
        return replace(self, **changed(self), sources=sources)


@dataclass(frozen=True)
class TokenizerConfig(Section):
    """The tokenizer to use, or how to train one."""

    name: Text | None
    sample_bytes: Count
    digits: Flag = False

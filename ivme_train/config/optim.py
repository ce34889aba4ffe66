"""The `optim` and `schedule` sections. conf/optim and conf/schedule explain each key."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal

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
    Number,
    Positive,
    Section,
    Several,
    Text,
    check,
)
from ivme_train.errors import InputError, suggest

OPTIMIZERS = ("muon", "adamw", "frozen")
DecayShape = Literal["linear", "sqrt", "cosine"]
UpdateScale = Literal["shape", "adamw_rms"]
Coefficients = Annotated[
    Literal["quintic", "polar_express"]
    | Annotated[tuple[tuple[Number, Number, Number], ...], Field(min_length=1)],
    "quintic, polar_express or a list of triples, such as [[3.4,-4.8,2.0],[1.9,-1.3,0.4]]",
]


@dataclass(frozen=True)
class GroupRule(Section):
    """A split rule: which parameters form a group, and how that group is stepped."""

    match: Several[Text]
    optimizer: Text
    ndim: Count | None = None
    lr_scale: NonNegative = 1.0
    weight_decay: NonNegative | None = None


@dataclass(frozen=True)
class MuonConfig(Section):
    """Muon's settings, apart from its rate."""

    momentum: Momentum
    nesterov: Flag
    ns_steps: Count
    weight_decay: NonNegative
    scale: UpdateScale
    normalize_rows: Flag
    coefficients: Coefficients = "quintic"
    cautious_decay: Flag = False
    momentum_warmup: Index = 0
    _target_: Text | None = None


@dataclass(frozen=True)
class AdamWConfig(Section):
    """AdamW's settings, apart from its rate."""

    betas: Betas
    eps: Positive
    weight_decay: NonNegative


@dataclass(frozen=True, kw_only=True)
class OptimConfig(Section):
    """The optimizers, and the rules that divide the parameters among them."""

    main: Literal["muon", "adamw"]
    muon: MuonConfig
    adamw: AdamWConfig
    groups: dict[str, GroupRule]
    custom: dict[Text, Call] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, call in self.custom.items():
            if name in OPTIMIZERS or not name.isidentifier():
                raise InputError(f"optim.custom.{name} needs another name, of letters and digits.")
            check(Call, call or "nothing", f"optim.custom.{name}")
            check(Positive, call.get("lr"), f"optim.custom.{name}.lr")
        known = [*OPTIMIZERS, *self.custom]
        for name, rule in self.groups.items():
            if rule.optimizer not in known:
                raise InputError(
                    f"optim.groups.{name}.optimizer={rule.optimizer} is unknown. "
                    f"{suggest(rule.optimizer, known)} optim.custom adds your own."
                )

    def uses(self, optimizer: str) -> bool:
        """Return whether any rule names this optimizer."""
        return any(rule.optimizer == optimizer for rule in self.groups.values())


@dataclass(frozen=True)
class ScheduleConfig(Section):
    """The form of the learning-rate schedule."""

    name: Literal["wsd", "cosine"]
    decay_shape: DecayShape
    final_lr_ratio: Fraction
    default_warmup: Index
    custom: Call = field(default_factory=dict)

"""The top level of the schema. conf/config.yaml has the meaning of each key."""

from __future__ import annotations

import dataclasses
import functools
import os
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from ivme_train.config.checks import (
    Count,
    Flag,
    Fraction,
    Index,
    NonNegative,
    Positive,
    Section,
    Several,
    Text,
    check,
)
from ivme_train.config.counts import CountsConfig
from ivme_train.config.data import DataConfig, TokenizerConfig
from ivme_train.config.model import ModelConfig
from ivme_train.config.optim import GroupRule, OptimConfig, ScheduleConfig
from ivme_train.config.repeats import RepeatsConfig
from ivme_train.config.roles import Role
from ivme_train.config.watch import WatchConfig
from ivme_train.errors import InputError

LENGTHS = ("steps", "tokens", "epochs", "minutes")
DEFAULT_STEPS = 500
Device = Literal["cpu", "cuda", "mps"]
Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class Config(Section):
    """The settings that were asked for. They may leave choices open, as `auto` or null."""

    lr: Positive
    adamw_lr: Positive | None
    lr_scale: Positive = 1.0
    steps: Annotated[Count | None, Role.RATES]
    tokens: Annotated[Count | None, Role.RATES] = None
    epochs: Annotated[Positive | None, Role.RATES] = None
    minutes: Annotated[Positive | None, Role.RATES] = None
    most_epochs: Annotated[Positive | None, Role.RATES] = None
    warmup: Annotated[Index | None, Role.RATES]
    decay_frac: Annotated[Fraction, Role.RATES]
    batch_size: Count
    micro_batch_size: Annotated[Count | None, Role.RUNTIME]
    seq_len: Count | None
    inherit_seq_len: Annotated[Flag, Role.FREE] = False
    grad_clip: Positive | None
    softmax_samples: Count | None = None
    weight_average: Flag = False
    seed: Index
    init_from: Text | None
    device: Annotated[Literal["auto", Device], Role.RUNTIME]
    precision: Annotated[Literal["auto", Precision], Role.RUNTIME]
    compile: Annotated[Literal["auto"] | Flag, Role.RUNTIME]
    threads: Annotated[Count | None, Role.RUNTIME]
    deterministic: Annotated[Flag, Role.RUNTIME]
    tf32: Annotated[Flag, Role.RUNTIME] = False
    cuda_graph: Annotated[Flag, Role.FREE] = True
    out: Annotated[Text | None, Role.FREE]
    dry_run: Annotated[Flag, Role.FREE]
    log_every: Annotated[Count, Role.FREE]
    stats: Annotated[Literal["groups", "layers"], Role.FREE] = "groups"
    eval_every: Annotated[Literal["auto"] | Index | None, Role.FREE]
    eval_from: Annotated[Literal["auto"] | Count | None, Role.FREE] = None
    save_every: Annotated[Index | None, Role.FREE]
    save_minutes: Annotated[NonNegative | None, Role.FREE]
    keep_checkpoints: Annotated[Count, Role.FREE]
    trackers: Annotated[Several[Literal["tensorboard", "wandb"]] | None, Role.FREE]
    auto: Annotated[Several[Text] | None, Role.FREE] = None
    model: ModelConfig
    optim: OptimConfig
    schedule: Annotated[ScheduleConfig, Role.RATES]
    data: DataConfig
    tokenizer: TokenizerConfig
    watch: Annotated[WatchConfig, Role.FREE] = field(default_factory=WatchConfig)
    counts: CountsConfig = field(default_factory=CountsConfig)
    repeats: RepeatsConfig = field(default_factory=RepeatsConfig)

    def __post_init__(self) -> None:
        lengths = [key for key in LENGTHS if getattr(self, key) is not None]
        if len(lengths) > 1 or not (lengths or self.init_from):
            raise InputError(
                f"Give the run's length as one of {', '.join(LENGTHS)}, "
                f"not {' and '.join(lengths) or 'none'}. Leave out the others, or set them to null."
            )
        if self.steps and (self.warmup or 0) > self.steps:
            raise InputError(
                f"warmup={self.warmup} is longer than steps={self.steps}. Lower warmup."
            )
        if self.schedule.custom and self.minutes:
            raise InputError("schedule.custom needs to know the steps. Give steps= or tokens=.")
        if self.optim.main == "adamw" and self.optim.uses("muon"):
            raise InputError(
                "A group uses Muon, which has no rate under optim=adamw. "
                "Start from optim=muon_hybrid or optim=muon_tuned."
            )
        if self.optim.main == "muon" and self.adamw_lr is None:
            raise InputError("adamw_lr must be a number above 0 beside Muon, not null.")
        if self.counts.neighbors and not self.softmax_samples:
            raise InputError(
                "counts.neighbors works with a sampled softmax. Set softmax_samples, such as to "
                "256, or use counts.neighbors=0."
            )
        if self.counts.init and not self.init_from:
            self.counts.check_init(self.model)
        for key in self.auto or ():
            if key not in self.flat:
                raise InputError(f"auto names the unknown key {key}. Use model=auto instead.")

    @property
    def steps_from_data(self) -> bool:
        """Whether this is a fine-tune with no length, which then follows from its text."""
        return all(getattr(self, key) is None for key in LENGTHS)

    @property
    def sequence_length(self) -> int:
        """The tokens in each training sequence."""
        return self.seq_len or self.model.context

    @property
    def step_tokens(self) -> int:
        """The tokens in each step, over all processes."""
        return self.batch_size * self.sequence_length

    def rate_key(self, rule: GroupRule) -> str:
        """Return the key of the setting that gives a group its peak rate."""
        if rule.optimizer in self.optim.custom:
            return f"optim.custom.{rule.optimizer}.lr"
        return "adamw_lr" if rule.optimizer == "adamw" and self.optim.main == "muon" else "lr"

    @classmethod
    def from_dict(cls, values: Any) -> Self:
        """Check nested plain data against the schema, and return it as this type."""
        parsed: Self = check(cls, values)
        return parsed

    @classmethod
    def of(cls, other: Config, **changes: Any) -> Self:
        """Return the settings of a config or a spec as this type, with some fields changed."""
        values = {each.name: getattr(other, each.name) for each in dataclasses.fields(cls)}
        return cls(**(values | changes))

    def changed(self, values: dict[str, Any]) -> Config:
        """Return a checked copy with new values for some dotted keys."""
        settings = self.to_dict()
        for key, value in values.items():
            *sections, name = key.split(".")
            section = settings
            for section_name in sections:
                section = section[section_name]
            section[name] = value
        return Config.from_dict(settings)

    @property
    def targets(self) -> set[str]:
        """The names of the code that training would import."""
        calls = [self.schedule.custom, *self.optim.custom.values()]
        named = [
            self.model._target_,
            self.optim.muon._target_,
            *(call.get("_target_") for call in calls),
        ]
        return set(filter(None, named)) | set(map(os.path.abspath, self.watch.task_folders))

    def reopened(self) -> Config:
        """Return a copy that leaves the device open again, for a resume on another machine."""
        return Config.of(self, device="auto", precision="auto", compile="auto", threads=None)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as nested plain data."""
        return dataclasses.asdict(self)

    @functools.cached_property
    def flat(self) -> dict[str, Any]:
        """Every setting by its dotted key. The order of the split rules is a setting too."""
        return flatten(self.to_dict()) | {"optim.groups": tuple(self.optim.groups)}


@dataclass(frozen=True, kw_only=True)
class RunSpec(Config):
    """The settings that a run trains with and saves as config.yaml. Nothing is left open.

    Its length is either `steps` or `minutes`. Only the run itself can turn minutes into steps, and
    it then saves a spec that has them.
    """

    tokens: None = None
    epochs: None = None
    auto: None = None
    eval_every: Index | None
    eval_from: Count | None = None
    warmup: Index
    seq_len: Count
    device: Device
    precision: Precision
    compile: Flag
    threads: Count
    out: Text

    def peak_rate(self, rule: GroupRule) -> float:
        """Return the learning rate of a group in the stable phase."""
        if rule.optimizer == "frozen":
            return 0.0
        return float(self.flat[self.rate_key(rule)] * rule.lr_scale * self.lr_scale)

    @property
    def uses_torch_compile(self) -> bool:
        """Whether the first step waits for torch.compile. A CPU has kernels of its own instead."""
        return self.compile and self.device != "cpu"

    @property
    def uses_cpu_kernels(self) -> bool:
        """Whether the step runs on the kernels of runtime/cpp, which have no fp16."""
        return self.compile and self.device == "cpu" and self.precision != "fp16"

    @property
    def is_all_on_cpu_kernels(self) -> bool:
        """Whether the model and the optimizers use them, and not only the loss."""
        return self.uses_cpu_kernels and not self.model._target_

    @property
    def peak_rates(self) -> dict[str, float]:
        """The peak rate of each group, by its name."""
        return {name: self.peak_rate(rule) for name, rule in self.optim.groups.items()}


def flatten(values: Any, prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested mappings by their dotted keys."""
    flat: dict[str, Any] = {}
    if not isinstance(values, dict):
        return flat
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat

"""From what was asked for to what runs. It reads files, and writes only to the token cache."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ivme_train.config.ignored import idle_groups
from ivme_train.config.run import OPEN_STEPS, Config, RunSpec
from ivme_train.config.sections import GroupRule, ModelConfig
from ivme_train.data.prepare import Dataset
from ivme_train.data.sources import absolute
from ivme_train.data.tokenizer import tokenizer_sha256
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import user_path
from ivme_train.model.size import parameter_count
from ivme_train.planning.lengths import expected_steps, first_validation, machine_pace, step_flops
from ivme_train.planning.sizing import as_sized_before, sized
from ivme_train.planning.sources import Sources
from ivme_train.runs.checkpoint import Checkpoint, Inputs
from ivme_train.runs.folder import RunFolder

if TYPE_CHECKING:
    from ivme_train.interop.pretrained import Pretrained

# What a run is planned with, until it reaches the machine that trains it.
UNKNOWN_MACHINE: dict[str, Any] = {
    "device": "cpu",
    "precision": "fp32",
    "compile": False,
    "threads": 1,
}
FEWEST_MINUTES_TO_COMPILE = 3


@dataclass(frozen=True)
class Resolved:
    """A spec, and the way to its inputs. They are opened only if they are needed."""

    spec: RunSpec
    sources: Sources
    listener: Listener
    tokenizer_json: str | None  # None if it has yet to be trained
    parent_sha256: str | None  # of the weights that the run began with, if that settles it
    on_this_machine: bool = True

    def data(self, reading: bool = False) -> Dataset:
        data = self.sources.dataset(self.spec, self.tokenizer_json, self.listener, reading)
        if data.facts["train_tokens"] <= self.spec.seq_len:
            raise InputError(
                f"The training text has {data.facts['train_tokens']:,} tokens, but one window "
                f"needs {self.spec.seq_len + 1:,}. Give data.path more text, or lower seq_len."
            )
        return data

    def expected_steps(self) -> int:
        return expected_steps(self.spec, lambda: self.data().facts)

    def step_seconds(self) -> float:
        """An estimate."""
        return step_flops(self.spec) / machine_pace(self.spec)

    def parent(self) -> Pretrained | None:
        name = self.spec.init_from
        return self.sources.parent(name, self.listener, self.parent_sha256) if name else None

    def inputs(self) -> Inputs:
        data, parent = self.data(), self.sources.opened_parent(self.spec.init_from)
        return Inputs(
            data.facts["fingerprint"],
            tokenizer_sha256(data.tokenizer_json),
            parent.sha256 if parent else self.parent_sha256,
        )


def resolve(
    config: Config,
    folder: RunFolder,
    sources: Sources,
    listener: Listener,
    resuming: bool = False,
    on_this_machine: bool = True,
) -> Resolved:
    """Settles every open choice. What the folder's run has settled already stays as it is."""
    saved, begun = folder.saved_spec(), next(folder.checkpoints(Listener()), None)
    config = _anchored(config, folder)
    if saved and not (resuming or config.micro_batch_size):  # in a resume, that null was typed
        config = Config.of(config, micro_batch_size=saved.micro_batch_size)
    if on_this_machine:
        config = _with_runtime(config, saved, listener)
    else:
        config = Config.of(config, **UNKNOWN_MACHINE)
    if begun and config.init_from and not resuming:
        with contextlib.suppress(InputError):  # a run that has begun needs its parent no more
            sources.parent(config.init_from, listener)
    if config.auto:
        config = as_sized_before(config, saved) if saved else sized(config, sources, listener)
    model, tokenizer_json = _model_and_tokenizer(config, folder, begun, sources, listener)
    config = _with_model(config, model)
    if on_this_machine:
        _refuse_unless_it_fits(config)
        check_rules(config.model, tuple(config.optim.groups.items()))

    def facts() -> dict[str, Any]:
        return sources.dataset(config, tokenizer_json, listener).facts

    spec = RunSpec.of(config, **_length(config, saved, begun, facts), tokens=None, epochs=None)
    parent_sha256 = begun.inputs.parent_sha256 if begun else None
    return Resolved(spec, sources, listener, tokenizer_json, parent_sha256, on_this_machine)


def _length(
    config: Config,
    saved: RunSpec | None,
    begun: Checkpoint | None,
    facts: Callable[[], dict[str, Any]],
) -> dict[str, Any]:
    """The steps, and what follows from them or from the text's size."""
    steps, minutes, warmup = expected_steps(config, facts), config.minutes, config.warmup
    if warmup is None:
        warmup = (
            saved.warmup if saved and minutes else min(config.schedule.default_warmup, steps // 5)
        )
    if minutes:
        steps = OPEN_STEPS
        if saved and not saved.minutes and begun and begun.progress.minutes == minutes:
            steps, minutes = saved.steps, None  # the run has fixed its length
    eval_from = config.eval_from
    if eval_from == "auto" and saved:
        eval_from = saved.eval_from
    elif eval_from == "auto":
        eval_from = first_validation(
            facts()["val_tokens"], config.batch_size * (config.seq_len or 1)
        )
    return {"steps": steps, "minutes": minutes, "warmup": warmup, "eval_from": eval_from}


def _anchored(config: Config, folder: RunFolder) -> Config:
    """With paths that work from any folder."""

    def paths(patterns: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return patterns and tuple(map(absolute, patterns))

    def local(name: str | None) -> str | None:
        return (
            str(user_path(name)) if name and name != "bytes" and user_path(name).exists() else name
        )

    data = config.data
    return Config.of(
        config,
        out=str(folder.path),
        init_from=local(config.init_from),
        data=dataclasses.replace(data, path=paths(data.path), val_path=paths(data.val_path)),
        tokenizer=dataclasses.replace(config.tokenizer, name=local(config.tokenizer.name)),
    )


def _model_and_tokenizer(
    config: Config,
    folder: RunFolder,
    begun: Checkpoint | None,
    sources: Sources,
    listener: Listener,
) -> tuple[ModelConfig, str | None]:
    model, names = config.model, (config.init_from, config.tokenizer.name)
    # The run's own copy comes first, because what it was made from may be gone.
    own = begun and folder.read_tokenizer(begun.inputs.tokenizer_sha256)
    if begun and own and names == (begun.spec.init_from, begun.spec.tokenizer.name):
        if config.init_from:
            return begun.spec.model, own
        size = (begun.spec.model if config.tokenizer.name else model).vocab_size
        return dataclasses.replace(model, vocab_size=size), own
    if config.init_from:
        parent = sources.parent(config.init_from, listener)
        return parent.model, parent.tokenizer_json
    if config.tokenizer.name:
        tokenizer_json, size = sources.tokenizer(config.tokenizer.name)
        return dataclasses.replace(model, vocab_size=size), tokenizer_json
    return model, None


def _with_model(config: Config, model: ModelConfig) -> Config:
    """A rule that this model has no use for is no part of the run."""
    if config.seq_len and config.seq_len > model.context:
        fix = "" if config.init_from else f", or add model.context={config.seq_len}"
        raise InputError(
            f"seq_len={config.seq_len} is more than the model's context of {model.context}. "
            f"Lower it{fix}."
        )
    rules = {name: r for name, r in config.optim.groups.items() if name not in idle_groups(model)}
    return Config.of(
        config,
        seq_len=config.seq_len or model.context,
        model=dataclasses.replace(model, dropout=config.model.dropout),
        optim=dataclasses.replace(config.optim, groups=rules),
    )


# What needs torch is imported late, so that preparing the data does not wait for it.


def _with_runtime(config: Config, saved: RunSpec | None, listener: Listener) -> Config:
    from ivme_train.runtime.devices import choose_runtime

    is_brief = config.minutes and config.minutes < FEWEST_MINUTES_TO_COMPILE
    if config.auto and is_brief and config.compile == "auto":
        config = Config.of(config, compile=False)
    return Config.of(config, **dataclasses.asdict(choose_runtime(config, listener, saved)))


def _refuse_unless_it_fits(config: Config) -> None:
    from ivme_train.runtime.memory import total_bytes

    count, available = parameter_count(config.model), total_bytes(config.device)
    # At the least: fp32 weights and, unless they are frozen, their gradients and one momentum.
    needed = count * (4 if config.optim.uses("frozen") else 12)
    if needed > available:
        raise InputError(
            f"A model of {count:,} parameters needs over {needed // 10**9:,} GB of memory to "
            f"train, and there are {available / 1e9:,.0f} GB ({config.device}). Lower "
            "model.width, model.layers or model.vocab_size."
        )


@functools.lru_cache(maxsize=256)
def check_rules(model: ModelConfig, rules: tuple[tuple[str, GroupRule], ...]) -> None:
    from ivme_train.model.transformer import empty_model
    from ivme_train.optim.groups import split_parameters

    split_parameters(empty_model(model), dict(rules))

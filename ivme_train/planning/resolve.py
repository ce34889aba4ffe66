"""From what was asked for to what runs. It reads files, and writes only to the token cache."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ivme_train.config.checks import Call, check
from ivme_train.config.ignored import idle_groups
from ivme_train.config.model import ModelConfig
from ivme_train.config.optim import GroupRule
from ivme_train.config.run import OPEN_STEPS, Config, RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.data.prepare import with_own_keys
from ivme_train.data.read.listing import absolute
from ivme_train.data.tokenize.template import with_chatml
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import user_path
from ivme_train.planning.lengths import expected_steps, first_validation, step_seconds
from ivme_train.planning.memory import fitted_to_memory
from ivme_train.planning.sizing import as_sized_before, sized
from ivme_train.planning.sources import Sources
from ivme_train.runs.checkpoint import Checkpoint, Inputs
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import schedule_of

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
    tokenizer: Tokenizer | None  # None if it has yet to be trained
    parent_sha256: str | None  # of the weights that the run began with, if that settles it
    on_this_machine: bool = True

    def data(self, reading: bool = False) -> Dataset:
        data = self.sources.dataset(self.spec, self.tokenizer, self.listener, reading)
        for name, source in data.sources.items():
            if (count := source.facts["train_tokens"]) <= self.spec.seq_len:
                message = (
                    f"The training text has {count:,} tokens, but one window needs "
                    f"{self.spec.seq_len + 1:,}. Give data.path more text, or lower seq_len."
                )
                raise InputError(with_own_keys(message, name))
        return data

    def expected_steps(self) -> int:
        return expected_steps(self.spec, lambda: self.data().facts)

    def step_seconds(self) -> float:
        """An estimate."""
        return step_seconds(self.spec)

    def parent(self) -> Pretrained | None:
        name = self.spec.init_from
        return self.sources.parent(name, self.listener, self.parent_sha256) if name else None

    def inputs(self) -> Inputs:
        data, parent = self.data(), self.sources.opened_parent(self.spec.init_from)
        return Inputs.of(data, self.spec.data, parent.sha256 if parent else self.parent_sha256)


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
    config = _anchored(config.with_data_version(saved or config), folder)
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
    model, tokenizer = _model_and_tokenizer(config, folder, begun, sources, listener)
    if config.inherit_seq_len and not config.seq_len:
        config = Config.of(config, seq_len=_parents_context(config, saved, sources, listener))
    config = _with_model(config, model)

    def facts() -> dict[str, Any]:
        return sources.dataset(config, tokenizer, listener).facts

    spec = RunSpec.of(config, **_length(config, saved, begun, facts), tokens=None, epochs=None)
    if on_this_machine:
        spec = fitted_to_memory(spec, is_new=not saved)
        check_optimizers(spec)
    parent_sha256 = begun.inputs.parent_sha256 if begun else None
    return Resolved(spec, sources, listener, tokenizer, parent_sha256, on_this_machine)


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
        same_budget = begun and begun.progress.minutes == minutes
        if saved and not saved.minutes and same_budget and saved.most_epochs == config.most_epochs:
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

    def local(name: str | None) -> str | None:
        return (
            str(user_path(name)) if name and name != "bytes" and user_path(name).exists() else name
        )

    return Config.of(
        config,
        out=str(folder.path),
        init_from=local(config.init_from),
        data=config.data.with_paths(absolute),
        tokenizer=dataclasses.replace(config.tokenizer, name=local(config.tokenizer.name)),
    )


def _model_and_tokenizer(
    config: Config,
    folder: RunFolder,
    begun: Checkpoint | None,
    sources: Sources,
    listener: Listener,
) -> tuple[ModelConfig, Tokenizer | None]:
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
        model, tokenizer, rows = parent.model, parent.tokenizer, parent.model.vocab_size
    elif config.tokenizer.name:
        tokenizer, rows = sources.tokenizer(config.tokenizer.name), 0
    else:
        return model, None
    if config.data.version == 1:
        tokenizer = Tokenizer(tokenizer.json)
    elif sources.has_chats(config.data, listener):
        tokenizer = with_chatml(tokenizer)
    return dataclasses.replace(model, vocab_size=max(rows, tokenizer.size)), tokenizer


def _parents_context(
    config: Config, saved: RunSpec | None, sources: Sources, listener: Listener
) -> int:
    if not config.init_from:
        raise InputError("recipe=finetune needs a model to start from. Add init_from=RUN.")
    return saved.seq_len if saved else sources.parent(config.init_from, listener).context


def _with_model(config: Config, model: ModelConfig) -> Config:
    """A rule that this model has no use for is no part of the run."""
    if config.seq_len and config.seq_len > model.context:
        fix = "" if config.init_from else f", or add model.context={config.seq_len}"
        raise InputError(
            f"seq_len={config.seq_len} is more than the model's context of {model.context}. "
            f"Lower it{fix}."
        )
    if model._target_:
        from ivme_train.model.build import empty_model
        from ivme_train.optim.groups import rules_for_any_model

        empty = empty_model(model)
        rules = rules_for_any_model(empty, empty.head, config.optim.groups)
    else:
        rules = {n: rule for n, rule in config.optim.groups.items() if n not in idle_groups(model)}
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


def check_optimizers(spec: RunSpec) -> None:
    _rehearse(spec.model, tuple(spec.optim.groups.items()), json.dumps(spec.optim.custom))
    for step in {0, spec.steps // 2, spec.steps - 1} if spec.schedule.custom else ():
        schedule_of(spec).multiplier(step)


@functools.lru_cache(maxsize=256)
def _rehearse(model: ModelConfig, rules: tuple[tuple[str, GroupRule], ...], custom: str) -> None:
    from ivme_train.model.build import empty_model
    from ivme_train.optim.custom import rehearse
    from ivme_train.optim.groups import split_parameters

    groups = split_parameters(empty_model(model), dict(rules))
    for name, call in json.loads(custom).items():
        if own := [group for group in groups if group.rule.optimizer == name]:
            rehearse(name, check(Call, call), own)

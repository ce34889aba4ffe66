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
from ivme_train.config.run import Config, RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.data.prepare import with_own_keys
from ivme_train.data.read.listing import absolute
from ivme_train.data.tokenize.template import with_chatml
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import user_path
from ivme_train.optim.schedule import Schedule
from ivme_train.planning.lengths import (
    START_SECONDS,
    epoch_steps,
    expected_steps,
    first_validation,
    most_steps,
    step_seconds,
    token_counts,
)
from ivme_train.planning.sizing import as_sized_before, sized
from ivme_train.planning.sources import Sources, settle_data
from ivme_train.runs.checkpoint import Checkpoint, Inputs
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import schedule_of
from ivme_train.runtime.machine import Machine

if TYPE_CHECKING:
    from ivme_train.interop.pretrained import Pretrained

FINETUNE_EPOCHS, FEWEST_FINETUNE_STEPS = 4, 10  # more epochs would overfit a small set
SHORT_CONTEXT, LONGEST_FOR_TEXT = 256, 1024
FEWEST_BYTES_A_TOKEN = 2  # English has about 4, but other scripts and code have fewer


@dataclass(frozen=True)
class Resolved:
    """A spec, and the way to its inputs. They are opened only if they are needed."""

    spec: RunSpec
    machine: Machine
    sources: Sources
    listener: Listener
    tokenizer: Tokenizer | None  # None if it has yet to be trained
    parent_sha256: str | None  # of the weights that the run began with, if that settles it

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

    def expected_steps(self, spent: float = START_SECONDS) -> int:
        """`spent` is the seconds that the command has taken so far."""
        return expected_steps(self.spec, lambda: token_counts(self.data()), self.machine, spent)

    def step_seconds(self) -> float:
        """An estimate."""
        return step_seconds(self.spec, self.machine)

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
    machine: Machine | None = None,
) -> Resolved:
    """Settles every open choice. What the folder's run has settled already stays as it is.

    Without a `machine`, it measures this one, and checks that the run can start here.
    """
    saved, begun = folder.saved_spec(), next(folder.checkpoints(Listener()), None)
    config = _anchored(config.with_data_version(saved or config), folder)
    config = settle_data(config, saved, listener)
    if saved and not (resuming or config.micro_batch_size):  # in a resume, that null was typed
        config = Config.of(config, micro_batch_size=saved.micro_batch_size)
    is_here = machine is None
    machine = machine or _this_machine(config, listener, saved)
    config = _with_runtime(config, machine)
    if begun and config.init_from and not resuming:
        with contextlib.suppress(InputError):  # a run that has begun needs its parent no more
            sources.parent(config.init_from, listener)
    if config.auto:
        config = (
            as_sized_before(config, saved) if saved else sized(config, sources, listener, machine)
        )
    model, tokenizer = _model_and_tokenizer(config, folder, begun, sources, listener)
    if config.inherit_seq_len and not config.seq_len:
        config = Config.of(config, seq_len=_finetune_length(config, saved, sources, listener))
    config = _with_model(config, model)
    if is_here and not saved:  # a run that has begun keeps its micro-batch
        config = _fitted_to_memory(config, machine)

    def facts() -> dict[str, Any]:
        return token_counts(sources.dataset(config, tokenizer, listener))

    settled = {"tokens": None, "epochs": None, "steps_from_data": False}
    spec = RunSpec.of(config, **_length(config, machine, saved, begun, facts), **settled)
    if is_here:
        check_optimizers(spec)
    parent_sha256 = begun.inputs.parent_sha256 if begun else None
    return Resolved(spec, machine, sources, listener, tokenizer, parent_sha256)


def _length(
    config: Config,
    machine: Machine,
    saved: RunSpec | None,
    begun: Checkpoint | None,
    facts: Callable[[], dict[str, Any]],
) -> dict[str, Any]:
    """The steps, and what follows from them or from the text's size."""
    expected, warmup = expected_steps(config, facts, machine), config.warmup
    if config.steps_from_data and saved:
        expected = saved.steps or expected
    elif config.steps_from_data and config.data.version >= 3:  # older sweeps keep their length
        needed = epoch_steps(config, FINETUNE_EPOCHS, facts()["train_tokens"])
        expected = min(expected, max(needed, FEWEST_FINETUNE_STEPS, warmup or 0))
    if warmup is None and saved and config.minutes:
        warmup = saved.warmup
    elif warmup is None:
        warmup = min(config.schedule.default_warmup, expected // 5)
    steps = _steps_of_minutes(config, saved, begun, facts) if config.minutes else expected
    eval_from = config.eval_from
    if eval_from == "auto" and saved:
        eval_from = saved.eval_from
    elif eval_from == "auto":
        eval_from = first_validation(facts()["val_tokens"], config.step_tokens)
    minutes = None if steps else config.minutes
    return {"steps": steps, "minutes": minutes, "warmup": warmup, "eval_from": eval_from}


def _steps_of_minutes(
    config: Config,
    saved: RunSpec | None,
    begun: Checkpoint | None,
    facts: Callable[[], dict[str, Any]],
) -> int | None:
    """None, unless a run that has begun has settled them."""
    if not (saved and begun):
        return None
    same_limits = (
        begun.progress.minutes == config.minutes and saved.most_epochs == config.most_epochs
    )
    if saved.steps and same_limits:
        return saved.steps
    if most := most_steps(config, facts()):
        # One more stable step would push the end of the decay beyond most_epochs.
        capped = Schedule.from_options(config.schedule, most, saved.warmup, config.decay_frac)
        stable_steps = min(begun.step, schedule_of(saved).decay_start)
        if saved.warmup < capped.decay_start <= stable_steps:
            return most
    return None


def _anchored(config: Config, folder: RunFolder) -> Config:
    """With paths that work from any folder."""

    def local(name: str | None) -> str | None:
        return (
            str(user_path(name)) if name and name != "bytes" and user_path(name).exists() else name
        )

    tasks = config.watch.tasks and tuple(local(task) or task for task in config.watch.tasks)
    return Config.of(
        config,
        out=str(folder.path),
        init_from=local(config.init_from),
        data=config.data.with_paths(absolute),
        watch=dataclasses.replace(config.watch, tasks=tasks),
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


def _finetune_length(
    config: Config, saved: RunSpec | None, sources: Sources, listener: Listener
) -> int:
    """The parent's context, unless it is long and the data has no use for that."""
    if not config.init_from:
        raise InputError("recipe=finetune needs a model to start from. Add init_from=RUN.")
    if saved:
        return saved.seq_len
    context = sources.parent(config.init_from, listener).context
    if context <= SHORT_CONTEXT or config.data.version < 3:
        return context
    tokens = sources.longest_bytes(config.data, listener) / FEWEST_BYTES_A_TOKEN
    if not sources.has_chats(config.data, listener):  # plain text can be cut anywhere
        in_all = sources.text_bytes(config.data, listener) / FEWEST_BYTES_A_TOKEN
        tokens = min(tokens, in_all / config.batch_size, LONGEST_FOR_TEXT)
    return min(context, max(SHORT_CONTEXT, 1 << int(tokens - 1).bit_length()))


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


def _with_runtime(config: Config, machine: Machine) -> Config:
    runtime = {key: getattr(machine, key) for key in ("device", "precision", "compile", "threads")}
    return Config.of(config, **runtime, tf32=config.tf32 and machine.device == "cuda")


# What needs torch is imported late, so that preparing the data does not wait for it.


def _this_machine(config: Config, listener: Listener, saved: RunSpec | None) -> Machine:
    from ivme_train.planning.this_machine import this_machine

    return this_machine(config, listener, saved)


def _fitted_to_memory(config: Config, machine: Machine) -> Config:
    """Memory does not depend on the length, so this comes before the text is tokenized."""
    from ivme_train.planning import memory

    one_step = RunSpec.of(config, steps=1, tokens=None, epochs=None, minutes=None, warmup=0)
    if not memory.fits(one_step, machine):
        raise InputError(memory.refusal(one_step, machine))
    rows = config.micro_batch_size or memory.with_micro_batch(one_step, machine).micro_batch_size
    return Config.of(config, micro_batch_size=rows)


def check_optimizers(spec: RunSpec) -> None:
    _check_groups(spec.model, tuple(spec.optim.groups.items()), json.dumps(spec.optim.custom))
    if spec.schedule.custom:
        schedule = schedule_of(spec)
        for step in {0, schedule.steps // 2, schedule.steps - 1}:
            schedule.multiplier(step)


@functools.lru_cache(maxsize=256)
def _check_groups(
    model: ModelConfig, rules: tuple[tuple[str, GroupRule], ...], custom: str
) -> None:
    from ivme_train.model.build import empty_model
    from ivme_train.optim.custom import check_resumes
    from ivme_train.optim.groups import split_parameters

    groups = split_parameters(empty_model(model), dict(rules))
    for name, call in json.loads(custom).items():
        if own := [group for group in groups if group.rule.optimizer == name]:
            check_resumes(name, check(Call, call), own)

"""From what was asked for to what runs. It reads files, and writes only to the token cache."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ivme_train.config.checks import Call, check
from ivme_train.config.model import ModelConfig
from ivme_train.config.optim import GroupRule
from ivme_train.config.run import Config, RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.data.read.listing import absolute
from ivme_train.data.texts import with_own_keys
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import user_path
from ivme_train.planning import cost
from ivme_train.planning.lengths import expected_steps, settled_length
from ivme_train.planning.model_choice import finetune_length, model_and_tokenizer, with_model
from ivme_train.planning.sizing import as_sized_before, sized
from ivme_train.planning.sources import Sources, settle_data
from ivme_train.runs.checkpoint import Inputs
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import schedule_of
from ivme_train.runtime.machine import Machine

if TYPE_CHECKING:
    from ivme_train.hf.pretrained import Pretrained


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

    def expected_steps(self, spent: float = cost.START_SECONDS) -> int:
        """`spent` is the seconds that the command has taken so far."""
        return self.spec.steps or expected_steps(self.spec, self.data(), self.machine, spent)

    def step_seconds(self) -> float:
        """An estimate."""
        return cost.step_seconds(self.spec, self.machine)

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
    model, tokenizer = model_and_tokenizer(config, folder, begun, sources, listener)
    if config.inherit_seq_len and not config.seq_len:
        config = Config.of(config, seq_len=finetune_length(config, saved, sources, listener))
    config = with_model(config, model)
    if is_here and not saved:  # a run that has begun keeps its micro-batch
        config = _fitted_to_memory(config, machine)
    data = functools.partial(sources.dataset, config, tokenizer, listener)
    spec = RunSpec.of(config, **settled_length(config, machine, saved, begun, data))
    if is_here:
        check_optimizers(spec)
    parent_sha256 = begun.inputs.parent_sha256 if begun else None
    return Resolved(spec, machine, sources, listener, tokenizer, parent_sha256)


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

"""Runs a resolved spec: decide where it starts, and only then act. It shows nothing itself."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ivme_train.config.identity import differences
from ivme_train.config.roles import Role
from ivme_train.config.run import RunSpec
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.inference.watch import Watcher
from ivme_train.launching.first_weights import first_weights
from ivme_train.model.build import empty_model, with_new_tokens
from ivme_train.model.protocol import Model
from ivme_train.optim.groups import split_parameters
from ivme_train.planning.cost import run_seconds, steps_per_validation
from ivme_train.planning.lengths import most_steps
from ivme_train.planning.resolve import Resolved
from ivme_train.planning.sources import Sources
from ivme_train.runs.checkpoint import OPTIMIZER, WEIGHTS, Inputs, Progress
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import rounding_changes, schedule_of
from ivme_train.runs.records import Record, Summary
from ivme_train.runs.start import Start, begin, decide
from ivme_train.runtime.devices import describe_hardware
from ivme_train.runtime.machine import Machine
from ivme_train.runtime.world import World
from ivme_train.training.clock import CLOSING_SECONDS, Clock
from ivme_train.training.failures import explaining
from ivme_train.training.listener import RunInfo, RunListener
from ivme_train.training.run import Controls, State, train


@dataclass(frozen=True)
class Options:
    resuming: bool = False  # the rates may then differ from the saved ones
    trunks: Sequence[RunFolder] = ()  # runs that may have trained this one's first steps
    sources: Sources = field(default_factory=Sources)
    controls: Controls = field(default_factory=Controls)
    started: float = field(default_factory=time.monotonic)  # where `minutes` count from


@dataclass(frozen=True)
class Decision:
    """What the leader tells every rank."""

    spec: RunSpec
    machine: Machine
    start: Start
    inputs: Inputs
    tokenizer: Tokenizer
    state: State
    spent_seconds: float


def prepare(run: Resolved, options: Options) -> Decision | Summary:
    """On the leader, which holds the folder. A run that is done already gives its summary."""
    start = _start(run, options)
    return _done(run, start) if start.kind == "done" else _loaded(run, start)


def execute(decision: Decision, world: World, listener: RunListener, options: Options) -> Summary:
    spec, start, inputs = decision.spec, decision.start, decision.inputs
    run = Resolved(spec, decision.machine, options.sources, listener, decision.tokenizer, None)
    data = world.everywhere(lambda: run.data(reading=True))
    world.everywhere(lambda: _refuse_other_text(Inputs.of(data, spec.data), inputs))
    watch = world.everywhere(lambda: _watcher(run) if world.is_leader else None)
    _announce(start, spec, world, listener)
    with explaining(RunFolder.of(spec)):
        world.from_leader(lambda: begin(start, spec, inputs, data, listener))
    info = _info(run, start, run.expected_steps(time.monotonic() - options.started))
    clock = Clock(options.started, decision.spent_seconds, info)
    return train(info, decision.state, inputs, world, listener, clock, options.controls, watch)


def preview(run: Resolved, options: Options) -> RunInfo:
    start = _start(run, options)
    _watcher(run)
    if start.kind == "done":
        run.listener.notice("This run is done already.")
    elif RunFolder.of(run.spec).exists():
        repeated = _repeated_steps(run.spec, start)
        run.listener.notice(f"The run would go on from step {start.step:,}.{repeated}")
    return _info(run, start, run.expected_steps())


def _watcher(run: Resolved) -> Callable[[Model], Record] | None:
    """Making it checks the names of the tasks."""
    if not run.spec.watch.is_on:
        return None
    watcher, data = Watcher(run.spec.watch, run.listener), run.data()
    return lambda model: watcher(model, data.tokenizer, run.spec.seq_len, data.has_chats)


def _info(run: Resolved, start: Start, steps: int) -> RunInfo:
    spec, data = run.spec, run.data()
    left = range(start.step, steps)
    return RunInfo(
        spec=spec,
        groups=split_parameters(empty_model(spec.model), spec.optim.groups),
        data=data,
        hardware=describe_hardware(spec, run.machine.devices),
        start_step=start.step,
        expected_steps=steps,
        step_seconds=run.step_seconds(),
        run_seconds=run_seconds(spec, left, data.facts["val_tokens"], run.step_seconds()),
        steps_per_validation=steps_per_validation(spec, data.facts["val_tokens"]),
        most_steps=most_steps(spec, data),
    )


def _repeated_steps(spec: RunSpec, start: Start) -> str:
    trained = max(RunFolder.of(spec).checkpoint_steps(), default=0)
    lost = min(schedule_of(spec).steps, trained) - start.step
    return f" It will repeat {lost:,} steps." if lost > 0 else ""


def _start(run: Resolved, options: Options) -> Start:
    spec, folder = run.spec, RunFolder.of(run.spec)
    if spec.batch_size < (processes := run.machine.devices):
        raise InputError(
            f"batch_size={spec.batch_size} leaves a process idle. Use {processes} or more."
        )
    start = decide(folder, spec, run.inputs, run.listener, options.resuming, options.trunks)
    if start.kind == "fresh":
        run.parent()  # which must still be there
    if spec.minutes:
        run.data()
        _refuse_spent_budget(spec, folder.wall_seconds(), time.monotonic() - options.started)
    return start


def _refuse_spent_budget(spec: RunSpec, spent: float, set_up: float) -> None:
    assert spec.minutes
    needed = spent + set_up + CLOSING_SECONDS
    if needed > 60 * spec.minutes:
        earlier = f"Earlier commands took {spent:,.0f} s, and set-up" if spent else "Set-up alone"
        resume = RunFolder.of(spec).resume_command
        finish = f", or end the run with: {resume} --finish" if spent else "."
        raise InputError(
            f"minutes={spec.minutes:g} leaves no time to train. {earlier} takes "
            f"{set_up + CLOSING_SECONDS:,.0f} s. Use minutes={math.ceil(needed / 60 + 0.5)} or "
            f"more{finish}"
        )


def _loaded(run: Resolved, start: Start) -> Decision:
    if checkpoint := start.checkpoint:
        progress = dataclasses.replace(checkpoint.progress)
        if start.trunk:
            progress.inherited_steps = start.step
        state = State(checkpoint.tensors(WEIGHTS), checkpoint.tensors(OPTIMIZER), progress)
    elif parent := run.parent():
        state = State(
            with_new_tokens(
                parent.model, parent.weights(), parent.tokenizer.size, run.data().tokenizer.size
            ),
            {},
            Progress(),
        )
    else:
        state = State(first_weights(run.spec, run.data()), {}, Progress())
    state.progress.minutes = run.spec.minutes or state.progress.minutes
    spent = RunFolder.of(run.spec).wall_seconds()
    return Decision(run.spec, run.machine, start, run.inputs(), run.data().tokenizer, state, spent)


def _done(run: Resolved, start: Start) -> Summary:
    folder, final = RunFolder.of(run.spec), start.checkpoint
    assert final
    run.listener.notice("This run is done already. A larger steps= extends it:")
    run.listener.notice(f"  {folder.resume_command} steps={2 * final.step}")
    return folder.summary() | {"out": run.spec.out}


def _refuse_other_text(here: Inputs, leaders: Inputs) -> None:
    if here.changed_text(leaders):
        raise InputError("The text here differs from rank 0's. Copy the same files here.")


def _announce(start: Start, spec: RunSpec, world: World, listener: Listener) -> None:
    if not world.is_leader:
        return
    saved = RunFolder.of(spec).saved_spec()
    if start.trunk:
        listener.notice(f"Branching from {start.trunk.folder.path.name} at step {start.step:,}.")
    elif saved and differences(saved, spec, Role.RATES):
        what = "schedule or the mixture" if spec.data.sources else "schedule"
        repeated = _repeated_steps(spec, start)
        listener.notice(f"The {what} has changed: going on from step {start.step:,}.{repeated}")
    elif saved:
        listener.notice(f"Resuming from step {start.step:,}.")
    if start.checkpoint and (changes := rounding_changes(start.checkpoint, spec, world.size)):
        listener.warning(f"The run is no longer bit-exact with an unbroken one: {changes}.")

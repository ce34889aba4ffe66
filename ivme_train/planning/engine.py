"""One run, from what was asked for to its summary: resolve, decide, and only then act.

The command, Python, sweeps and Slurm all come through `execute`. It shows nothing itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ivme_train import targets
from ivme_train.config.identity import differences
from ivme_train.config.roles import Role
from ivme_train.config.run import Config, RunSpec
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.model.build import empty_model, new_model, weights_of, with_new_tokens
from ivme_train.optim.groups import split_parameters
from ivme_train.planning.resolve import Resolved, resolve
from ivme_train.planning.sources import Sources
from ivme_train.runs.begin import begin, mend
from ivme_train.runs.checkpoint import OPTIMIZER, WEIGHTS, Inputs, Progress
from ivme_train.runs.claim import claim, output_path, refuse_foreign
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import rounding_changes
from ivme_train.runs.records import Summary
from ivme_train.runs.start import Start, decide, refuse_other_inputs
from ivme_train.runtime.devices import describe_hardware
from ivme_train.runtime.launch import process_count
from ivme_train.runtime.world import World, join_world
from ivme_train.training.clock import CLOSING_SECONDS, Clock
from ivme_train.training.failures import explaining
from ivme_train.training.listener import RunInfo, RunListener
from ivme_train.training.run import Controls, State, train


@dataclass(frozen=True)
class Options:
    resuming: bool = False  # the rates may then differ from the saved ones
    donors: Sequence[RunFolder] = ()  # runs that may have trained this one's first steps
    sources: Sources = field(default_factory=Sources)
    controls: Controls = field(default_factory=Controls)
    started: float = field(default_factory=time.monotonic)  # where `minutes` count from


@dataclass(frozen=True)
class _Decision:
    """What the leader tells every rank."""

    spec: RunSpec
    start: Start
    inputs: Inputs
    tokenizer: Tokenizer
    state: State
    spent_seconds: float


def execute(config: Config, listener: RunListener, options: Options) -> Summary:
    with contextlib.ExitStack() as held:
        world = held.enter_context(join_world(config.device))

        def claim_and_decide() -> _Decision | Summary:
            folder = _folder(config)
            held.enter_context(claim(folder.path))
            with explaining(folder):
                run, start = _plan(config, folder, listener, options)
                return _done(run, start) if start.kind == "done" else _loaded(run, start)

        decision = world.from_leader(claim_and_decide)
        if not isinstance(decision, _Decision):
            return decision
        spec, start, inputs = decision.spec, decision.start, decision.inputs
        run = Resolved(spec, options.sources, listener, decision.tokenizer, None)
        data = world.everywhere(lambda: run.data(reading=True))
        world.everywhere(lambda: _refuse_other_text(Inputs.of(data, spec.data), inputs))

        _announce(start, spec, world, listener)
        with explaining(RunFolder.of(spec)):
            world.from_leader(lambda: begin(start, spec, inputs, data.tokenizer, listener))
        clock = Clock(options.started, decision.spent_seconds, run.step_seconds())
        info = _info(run, start, world.size)
        return train(info, decision.state, inputs, world, listener, clock, options.controls)


def preview(config: Config, listener: RunListener, options: Options) -> RunInfo:
    """The same checks and the same decision as `execute`, with nothing written but the cache."""
    run, start = _plan(config, _folder(config), listener, options)
    if start.kind == "done":
        listener.notice("This run is done already.")
    elif RunFolder.of(run.spec).exists():
        listener.notice(f"The run would go on from step {start.step:,}.{_redone(run.spec, start)}")
    return _info(run, start, process_count())


def _info(run: Resolved, start: Start, processes: int) -> RunInfo:
    spec = run.spec
    groups = split_parameters(empty_model(spec.model), spec.optim.groups)
    estimates = run.expected_steps(), run.step_seconds()
    return RunInfo(
        spec, groups, run.data(), describe_hardware(spec, processes), start.step, *estimates
    )


def _redone(spec: RunSpec, start: Start) -> str:
    lost = min(spec.steps, max(RunFolder.of(spec).checkpoint_steps(), default=0)) - start.step
    return f" It will redo {lost:,} steps." if lost > 0 else ""


def _folder(config: Config) -> RunFolder:
    folder = RunFolder(output_path(config.out))
    if not folder.exists():
        refuse_foreign(folder.path, "run")
    return folder


def _plan(
    config: Config, folder: RunFolder, listener: Listener, options: Options
) -> tuple[Resolved, Start]:
    targets.allow(config.targets)  # a command has asked for --trust before it passes on a saved one
    run = resolve(config, folder, options.sources, listener, options.resuming)
    if run.spec.batch_size < (processes := process_count()):
        raise InputError(
            f"batch_size={run.spec.batch_size} leaves a process idle. Use {processes} or more."
        )
    start = decide(folder, run.spec, run.inputs, listener, options.resuming, options.donors)
    if start.kind == "fresh":
        run.parent()  # which must still be there
    if run.spec.minutes:
        run.data()
        _refuse_spent_budget(run.spec, folder.wall_seconds(), time.monotonic() - options.started)
    return run, start


def _refuse_spent_budget(spec: RunSpec, spent: float, set_up: float) -> None:
    assert spec.minutes
    needed = spent + set_up + CLOSING_SECONDS
    if needed > 60 * spec.minutes:
        earlier = f"Earlier commands took {spent:,.0f} s, and set-up" if spent else "Set-up alone"
        finish = f", or end the run with: {RunFolder.of(spec).resume_command} --finish" * bool(
            spent
        )
        raise InputError(
            f"minutes={spec.minutes:g} leaves no time to train. {earlier} takes "
            f"{set_up + CLOSING_SECONDS:,.0f} s. Use minutes={math.ceil(needed / 60 + 0.5)} or "
            f"more{finish or '.'}"
        )


def _loaded(run: Resolved, start: Start) -> _Decision:
    if checkpoint := start.checkpoint:
        progress = dataclasses.replace(checkpoint.progress)
        if start.donor:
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
        state = State(weights_of(new_model(run.spec.model, run.spec.seed)), {}, Progress())
    state.progress.minutes = run.spec.minutes or state.progress.minutes
    spent = RunFolder.of(run.spec).wall_seconds()
    return _Decision(run.spec, start, run.inputs(), run.data().tokenizer, state, spent)


def _done(run: Resolved, start: Start) -> Summary:
    folder, final = RunFolder.of(run.spec), start.checkpoint
    assert final
    if not (tokenizer := folder.read_tokenizer(final.inputs.tokenizer_sha256)):
        refuse_other_inputs(final, run.spec, run.inputs())
        tokenizer = run.data().tokenizer
    mend(folder, final.spec, tokenizer, run.listener)
    run.listener.notice("This run is done already. A larger steps= extends it:")
    run.listener.notice(f"  {folder.resume_command} steps={2 * run.spec.steps}")
    return folder.summary() | {"out": run.spec.out}


def _refuse_other_text(here: Inputs, leaders: Inputs) -> None:
    if here.changed_text(leaders):
        raise InputError("The text here differs from rank 0's. Copy the same files here.")


def _announce(start: Start, spec: RunSpec, world: World, listener: Listener) -> None:
    if not world.is_leader:
        return
    saved = RunFolder.of(spec).saved_spec()
    if start.donor:
        listener.notice(f"Branching from {start.donor.folder.path.name} at step {start.step:,}.")
    elif saved and differences(saved, spec, Role.RATES):
        what = "schedule or the mixture" if spec.data.sources else "schedule"
        listener.notice(
            f"The {what} has changed: going on from step {start.step:,}.{_redone(spec, start)}"
        )
    elif saved:
        listener.notice(f"Resuming from step {start.step:,}.")
    if start.checkpoint and (changes := rounding_changes(start.checkpoint, spec, world.size)):
        listener.warning(f"The run is no longer bit-exact with an unbroken one: {changes}.")

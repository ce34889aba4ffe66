"""From a config to a finished run. The command, Python, sweeps and Slurm all come through `launch`.

It locks the folder, resolves the config, decides where the run starts and loads that state. Only
when all of that has passed does it change the folder and train. It shows nothing itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ivme_train import targets
from ivme_train.config.identity import THE_RUN, differences
from ivme_train.config.roles import Role
from ivme_train.config.run import Config, RunSpec
from ivme_train.data.batch.sample import training_sample
from ivme_train.data.dataset import Dataset
from ivme_train.data.past_runs import parents_text
from ivme_train.data.prepare import Encoder
from ivme_train.data.texts import Texts
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.inference.watch import Watcher
from ivme_train.model.build import new_model, weights_of, with_new_tokens
from ivme_train.model.count_init import start_from_counts
from ivme_train.model.protocol import Model
from ivme_train.planning.lengths import expected_steps
from ivme_train.planning.resolve import Earlier, resolve
from ivme_train.planning.sources import Sources, TokenCounts
from ivme_train.runs.checkpoint import OPTIMIZER, WEIGHTS, Inputs, Progress
from ivme_train.runs.claim import claim, output_path, refuse_foreign
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import mixture_of, rounding_changes
from ivme_train.runs.lineage import lineage
from ivme_train.runs.records import Record, Summary
from ivme_train.runs.run import Run
from ivme_train.runs.start import begin, decide, is_done
from ivme_train.runtime.devices import applied
from ivme_train.runtime.world import World, join_world
from ivme_train.training.clock import CLOSING_SECONDS, Clock
from ivme_train.training.failures import explaining
from ivme_train.training.listener import RunListener
from ivme_train.training.trainer import Controls, State, train


@dataclass(frozen=True)
class Options:
    """How a run is launched, apart from its config."""

    resuming: bool = False  # the length and the schedule may then differ from the saved ones
    trunks: Sequence[RunFolder] = ()  # runs that may have trained this one's first steps
    sources: Sources = field(default_factory=Sources)
    controls: Controls = field(default_factory=Controls)
    started: float = field(default_factory=time.monotonic)  # where `minutes` count from
    resolved: Run | None = None  # the config as a sweep has resolved it for this machine


def launch(config: Config, listener: RunListener, options: Options) -> Summary:
    """Train the config's run from wherever its folder has got to, and return its summary."""
    targets.allow(config.targets)  # a command has asked for --trust before it passes on a saved one
    with contextlib.ExitStack() as held:
        world = held.enter_context(join_world(config.device))

        def lock_and_prepare() -> tuple[Run, State] | Summary:
            folder = _run_folder(config)
            held.enter_context(claim(folder.path))
            with explaining(folder):
                return _prepare(config, folder, listener, options)

        prepared = world.from_leader(lock_and_prepare)
        if not isinstance(prepared, tuple):
            return prepared
        run, state = prepared
        run = world.everywhere(lambda: _with_local_tokens(run, listener, options))
        run = world.everywhere(
            lambda: _with_parents_text(run, listener) if world.is_leader else run
        )
        watch = world.everywhere(lambda: _watcher(run, listener) if world.is_leader else None)
        if world.is_leader:
            _announce_start(run, world, listener)
        clock = Clock(options.started, state.progress.wall_seconds, run)
        with explaining(run.folder):
            world.from_leader(lambda: begin(run.start, run.spec, run.inputs, run.data, listener))
        return train(run, state, world, listener, clock, options.controls, watch)


def preview(config: Config, listener: RunListener, options: Options) -> Run:
    """Make the checks and the decisions of `launch`, and write nothing but the cache."""
    targets.allow(config.targets)
    folder = _run_folder(config)
    run = _resolve_and_decide(config, folder, Earlier.read(folder), listener, options)
    _watcher(run, listener)
    if run.start.kind == "done":
        listener.notice("This run is done already.")
    elif folder.exists():
        listener.notice(f"The run would go on from step {run.start_step:,}.{_repeated_steps(run)}")
    return run


def _run_folder(config: Config) -> RunFolder:
    """Return the folder that out= names, which must hold a run or nothing."""
    folder = RunFolder(output_path(config.out))
    if not folder.saved_spec():  # Other programs have a config.yaml and checkpoints/ too.
        refuse_foreign(folder.path, "run")
    return folder


def _prepare(
    config: Config, folder: RunFolder, listener: Listener, options: Options
) -> tuple[Run, State] | Summary:
    """Return the run with the state that it starts from, or the summary of a finished run."""
    earlier = Earlier.read(folder)
    # A finished run can be resumed without its text, which may be gone.
    if not (options.resuming and earlier and _asks_for_nothing_more(config, folder, earlier)):
        run = _resolve_and_decide(config, folder, earlier, listener, options)
        if run.start.kind != "done":
            return run, _first_state(run, listener, options)
    summary = folder.summary()
    listener.notice("This run is done already. A larger steps= extends it:")
    listener.notice(f"  {folder.resume_command} steps={2 * summary['steps']}")
    return summary | {"out": str(folder.path)}


def _asks_for_nothing_more(config: Config, folder: RunFolder, earlier: Earlier) -> bool:
    """Return whether the folder holds the whole, finished run of exactly this config."""
    final = folder.newest_whole(Listener())
    if not final or not is_done(folder, final):
        return False
    roles = (*THE_RUN, Role.LOCATION)
    return not differences(earlier.spec, config, *roles) and not differences(
        final.spec, config, *THE_RUN
    )


def _resolve_and_decide(
    config: Config, folder: RunFolder, earlier: Earlier | None, listener: Listener, options: Options
) -> Run:
    """Resolve the config for this machine, and find the checkpoint that the run starts from."""
    config = Config.of(config, out=str(folder.path))
    run = options.resolved
    if run is None or earlier:  # what the folder holds by now decides
        run = resolve(config, options.sources, listener, earlier, resuming=options.resuming)
    spec, processes = run.spec, run.machine.devices
    if spec.batch_size < processes:
        raise InputError(
            f"batch_size={spec.batch_size} leaves a process idle. Use {processes} or more."
        )
    start = decide(folder, spec, run.inputs, listener, options.trunks, options.resuming)
    if start.kind == "fresh" and spec.init_from:  # the parent must still be there
        options.sources.parent(spec.init_from, listener, run.inputs.parent_sha256)
    set_up_seconds = time.monotonic() - options.started
    if spec.minutes:
        _refuse_spent_minutes(spec.minutes, folder, set_up_seconds)
    steps = expected_steps(spec, TokenCounts.of(run.data), run.machine, set_up_seconds)
    return dataclasses.replace(run, start=start, expected_steps=steps)


def _refuse_spent_minutes(minutes: float, folder: RunFolder, set_up_seconds: float) -> None:
    """Raise if earlier commands and this one's set-up leave no time to train."""
    spent = folder.wall_seconds()
    needed = spent + set_up_seconds + CLOSING_SECONDS
    if needed <= 60 * minutes:
        return
    cause = f"Earlier commands took {spent:,.0f} s, and set-up" if spent else "Set-up alone"
    finish = f", or end the run with: {folder.resume_command} --finish" if spent else "."
    raise InputError(
        f"minutes={minutes:g} leaves no time to train. {cause} takes "
        f"{set_up_seconds + CLOSING_SECONDS:,.0f} s. Use minutes={math.ceil(needed / 60 + 0.5)} or "
        f"more{finish}"
    )


def _first_state(run: Run, listener: Listener, options: Options) -> State:
    """Load the state that the run starts from: a checkpoint, its parent's weights or new ones."""
    spec, checkpoint = run.spec, run.start.checkpoint
    if checkpoint:
        progress = dataclasses.replace(checkpoint.progress)
        if run.start.trunk:
            progress.inherited_steps = checkpoint.step
        state = State(checkpoint.tensors(WEIGHTS), checkpoint.tensors(OPTIMIZER), progress)
    elif spec.init_from:
        parent = options.sources.parent(spec.init_from, listener, run.inputs.parent_sha256)
        old_tokens, new_tokens = parent.tokenizer.size, run.data.tokenizer.size
        weights = with_new_tokens(parent.model, parent.weights(), old_tokens, new_tokens)
        state = State(weights, {}, Progress())
    else:
        state = State(first_weights(run.spec, run.data), {}, Progress())
    state.progress.minutes = spec.minutes or state.progress.minutes
    state.progress.repeatable = _is_repeatable(run)
    state.progress.nfc_text |= bool(run.data.held_out.reading_rules)
    state.progress.wall_seconds = run.folder.wall_seconds()
    return state


def _is_repeatable(run: Run) -> bool:
    """Return whether a fresh run of this spec would be in the state that this one starts from.

    It would not be once a run has gained text, since its tokenizer and its split then stay.
    """
    checkpoint = run.start.checkpoint
    if not checkpoint:
        followed = run.data.followed  # That of another job of a sweep, or of an earlier start.
        if followed and (followed.reading_rules or followed.sources != run.data.held_out.sources):
            return False
        return not run.folder.checkpoint_steps()
    is_changed = checkpoint.inputs != run.inputs or differences(
        checkpoint.spec, run.spec, Role.DEFINES
    )
    return checkpoint.progress.repeatable and not is_changed


def first_weights(spec: RunSpec, data: Dataset) -> dict[str, Tensor]:
    """Return random weights, which counts.init then sets from the text's n-gram counts."""
    weights = weights_of(new_model(spec.model, spec.seed))
    counts = spec.counts
    if counts.init:
        sample = training_sample(mixture_of(spec, data), counts.sample_tokens)
        with applied(spec) as device:
            tokens = torch.from_numpy(sample.ids).to(device)
            start_from_counts(weights, spec.model, tokens, counts.induction_head, spec.seed)
    return weights


def _with_local_tokens(run: Run, listener: Listener, options: Options) -> Run:
    """Open the run's tokens on this rank, which prepares them again if it has another cache."""
    data = options.sources.dataset(
        run.spec, run.data.tokenizer, listener, run.data.held_out, reading=True
    )
    if Inputs.of(data, run.spec.data).changed_text(run.inputs):
        raise InputError("The text here differs from rank 0's. Copy the same files here.")
    return dataclasses.replace(run, data=data)


def _with_parents_text(run: Run, listener: Listener) -> Run:
    """Add the held-out text of the run that this one is fine-tuned from, if it is at hand."""
    spec, data = run.spec, run.data
    for parent in lineage(spec.init_from, listener)[:1]:
        texts = Texts(spec.data, listener, data.held_out)
        encoder = Encoder(data.tokenizer, spec.seq_len, False, listener)
        return dataclasses.replace(run, parents_text=parents_text(parent, data, texts, encoder))
    return run


def _watcher(run: Run, listener: Listener) -> Callable[[Model], Record] | None:
    """Return the function that samples and scores tasks for `watch`. This checks their names."""
    if not run.spec.watch.is_on:
        return None
    watcher = Watcher(run.spec.watch, listener)
    return lambda model: watcher(model, run.data.tokenizer, run.spec.seq_len, run.data.has_chats)


def _announce_start(run: Run, world: World, listener: Listener) -> None:
    """Say which checkpoint the run goes on from, and whether it will round differently."""
    spec, start = run.spec, run.start
    saved = run.folder.saved_spec()
    if start.trunk:
        listener.notice(f"Branching from {start.trunk.folder.path.name} at step {start.step:,}.")
    elif start.has_more_text:
        listener.notice(
            f"The text has grown to {run.data.facts.train_tokens:,} tokens, and what was held out "
            f"stays so: going on from step {start.step:,}.{_repeated_steps(run)}"
        )
    elif saved and differences(saved, spec, Role.RATES):
        what = "schedule or the mixture" if spec.data.sources else "schedule"
        repeated = _repeated_steps(run)
        listener.notice(f"The {what} has changed: going on from step {start.step:,}.{repeated}")
    elif saved:
        listener.notice(f"Resuming from step {start.step:,}.")
    changes = rounding_changes(start.checkpoint, spec, world.size) if start.checkpoint else ""
    if changes:
        listener.warning(f"The run is no longer bit-exact with an unbroken one: {changes}.")


def _repeated_steps(run: Run) -> str:
    """Return a sentence on the steps that will be trained again, or nothing if there are none."""
    trained = max(run.folder.checkpoint_steps(), default=0)
    repeated = min(run.spec.steps or trained, trained) - run.start_step
    return f" It will repeat {repeated:,} steps." if repeated > 0 else ""

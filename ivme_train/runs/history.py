"""A run's rates and batches step by step, and how far two runs agree in them.

One rule covers resuming, extending and branching. A checkpoint at step n serves any run that has
the same settings, the same inputs and the same rates and batches up to step n.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction

from ivme_train.config.identity import differences
from ivme_train.config.roles import Role
from ivme_train.config.run import Config, RunSpec
from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.dataset import Dataset
from ivme_train.optim.schedule import Schedule
from ivme_train.runs.checkpoint import Checkpoint
from ivme_train.runs.log import Log, logs_at, validates_at, watches_at
from ivme_train.runs.records import Record, is_validation, is_watched


def schedule_of(spec: RunSpec) -> Schedule:
    """Return a run's schedule. Until it fixes its length, a run in minutes never decays."""
    schedule = Schedule.from_options(spec.schedule, spec.steps, spec.warmup, spec.decay_frac)
    stable = _normalized(spec.data.weights(decaying=False))
    decay = _normalized(spec.data.weights(decaying=True))
    switches = decay != stable and spec.schedule.name == "wsd"
    return dataclasses.replace(
        schedule,
        mixture=repr(stable) if len(stable) > 1 else "",  # a lone source's name is no part of it
        decay_mixture=f"decay {decay}" if switches else "",
    )


def mixture_of(spec: RunSpec, data: Dataset) -> Mixture:
    """Return the object that gives each of a run's steps its batch."""
    schedule = schedule_of(spec)
    switches = schedule.decay_mixture and math.isfinite(schedule.decay_start)
    switch = int(schedule.decay_start) if switches else None
    return Mixture(data, spec.data, spec.seq_len, spec.batch_size, spec.seed, switch)


def mean_shares(config: Config, sizes: Mapping[str, float]) -> dict[str, float]:
    """Return each source's share of the tokens of the whole run, decay included."""
    decay_frac = config.decay_frac if config.schedule.name == "wsd" else 0
    stable = config.data.shares(False, sizes)
    decay = config.data.shares(True, sizes)
    return {
        name: float((1 - decay_frac) * stable.get(name, 0) + decay_frac * decay.get(name, 0))
        for name in sizes
    }


def _normalized(weights: dict[str, float | None]) -> dict[str, object]:
    """Return the weights of sources in a form that is equal if they give the same batches."""
    if None in weights.values():
        return dict(weights) if len(weights) > 1 else dict.fromkeys(weights, Fraction(1))
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    return {name: weight / sum(exact.values()) for name, weight in exact.items()}


def latest_usable_step(old: RunSpec, new: RunSpec) -> float:
    """Return the last step at which a checkpoint of `old` serves `new`.

    The two runs differ at most in their rates.
    """
    shared = schedule_of(old).shared_steps(schedule_of(new))
    if new.minutes:  # It must fix its length before its decay begins.
        shared = min(shared, schedule_of(new).decay_start)
    # A run's last step is always logged, which a longer run may not have done.
    is_shortened = shared == new.steps and shared < schedule_of(old).end
    return shared - 1 if is_shortened else shared


def rounding_changes(checkpoint: Checkpoint, spec: RunSpec, processes: int) -> str:
    """Describe the changes since a checkpoint that make a run round differently, if any."""
    changed = differences(checkpoint.spec, spec, Role.RUNTIME)
    if processes != checkpoint.processes:
        changed["processes"] = (checkpoint.processes, processes)
    return ", ".join(f"{key} {old} -> {new}" for key, (old, new) in changed.items())


def carried_records(log: Log, checkpoint: Checkpoint, new: RunSpec) -> Iterator[Record]:
    """Yield the log up to a checkpoint, as a run with the settings `new` would have written it."""
    schedule = schedule_of(new)
    for record in log:
        step = record["step"]
        if step > checkpoint.step:
            continue
        # The last step is recorded whether or not that is due, and now it is the last no longer.
        was_last = step == checkpoint.spec.steps and step != new.steps
        if is_validation(record):
            has_same_sources = record.get("sources", {}).keys() == new.data.sources.keys()
            is_due = not was_last or validates_at(step, new)
            if has_same_sources and is_due and step != new.steps:  # The loop ends by scoring.
                yield record
        elif is_watched(record):
            is_due = not was_last or watches_at(step, new)
            if is_due and step != new.steps:
                yield record
        elif not was_last or logs_at(step, new) or record.get("skipped"):
            yield record | {"phase": schedule.phase(step - 1)}

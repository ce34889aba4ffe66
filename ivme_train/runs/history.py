"""What two runs have in common.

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
    """Until it fixes its length, a run in minutes has the rates of an endless one."""
    schedule = Schedule.from_options(spec.schedule, spec.steps, spec.warmup, spec.decay_frac)
    stable, decay = (_shares(spec.data.weights(decaying)) for decaying in (False, True))
    switches = decay != stable and spec.schedule.name == "wsd"
    return dataclasses.replace(
        schedule,
        mixture=repr(stable) if len(stable) > 1 else "",  # a lone source's name is no part of it
        decay_mixture=f"decay {decay}" if switches else "",
    )


def mixture_of(spec: RunSpec, data: Dataset) -> Mixture:
    schedule = schedule_of(spec)
    switches = schedule.decay_mixture and math.isfinite(schedule.decay_start)
    switch = int(schedule.decay_start) if switches else None
    return Mixture(data, spec.data, spec.seq_len, spec.batch_size, spec.seed, switch)


def mean_shares(config: Config, sizes: Mapping[str, float]) -> dict[str, float]:
    """Each source's share of a whole run's tokens."""
    late = config.decay_frac if config.schedule.name == "wsd" else 0
    stable, decay = (config.data.shares(decaying, sizes) for decaying in (False, True))
    return {n: float((1 - late) * stable.get(n, 0) + late * decay.get(n, 0)) for n in sizes}


def _shares(weights: dict[str, float | None]) -> dict[str, object]:
    if None in weights.values():
        return dict(weights) if len(weights) > 1 else dict.fromkeys(weights, Fraction(1))
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    return {name: weight / sum(exact.values()) for name, weight in exact.items()}


def latest_usable_step(old: RunSpec, new: RunSpec) -> float:
    """For two runs that differ at most in their rates."""
    shared = schedule_of(old).shared_steps(schedule_of(new))
    if new.minutes:  # it must fix its length before its decay begins
        shared = min(shared, schedule_of(new).decay_start)
    # A run's last step is always logged, which a longer run may not have done.
    is_shortened = shared == new.steps and shared < schedule_of(old).end
    return shared - 1 if is_shortened else shared


def rounding_changes(checkpoint: Checkpoint, spec: RunSpec, processes: int) -> str:
    changed = differences(checkpoint.spec, spec, Role.RUNTIME)
    if processes != checkpoint.processes:
        changed["processes"] = (checkpoint.processes, processes)
    return ", ".join(f"{key} {old} -> {new}" for key, (old, new) in changed.items())


def carried_records(log: Log, checkpoint: Checkpoint, new: RunSpec) -> Iterator[Record]:
    """The log up to the checkpoint, as `new` would have written it."""
    old, step, schedule = checkpoint.spec, checkpoint.step, schedule_of(new)
    for record in log:
        at, is_training = record["step"], not (is_validation(record) or is_watched(record))
        if at > step or (at == new.steps and not is_training):  # the loop ends by scoring
            continue
        if is_validation(record) and record.get("sources", {}).keys() != new.data.sources.keys():
            continue  # it was scored on other text
        if at == old.steps != new.steps and not record.get("skipped"):
            is_due_at = (
                logs_at if is_training else watches_at if is_watched(record) else validates_at
            )
            if not is_due_at(at, new):  # it was logged only for being the last
                continue
        yield record | {"phase": schedule.phase(at - 1)} if is_training else record

"""The training loop. It serves a fresh run, a resume, a sweep's branch and every rank."""

from __future__ import annotations

import time
from dataclasses import dataclass

from ivme_train.runs.checkpoint import Progress
from ivme_train.runs.history import schedule_of
from ivme_train.runs.log import logs_at, validates_at, watches_at
from ivme_train.runs.records import Record
from ivme_train.runtime.signals import StopRequest
from ivme_train.training import health, metrics
from ivme_train.training.clock import fixed_if_due
from ivme_train.training.recorder import Recorder
from ivme_train.training.trainer import Trainer

# On a GPU, the host queues steps for about this long before it reads their metrics.
SECONDS_AHEAD, MOST_STEPS_AHEAD = 0.5, 100


@dataclass(frozen=True)
class Ending:
    status: str
    validation: Record | None = None


def train_steps(
    trainer: Trainer, progress: Progress, recorder: Recorder, stop: StopRequest
) -> Ending:
    spec, world = trainer.spec, trainer.world
    schedule, ahead = schedule_of(spec), 1
    while progress.step < schedule.steps:
        steps = recorder.steps_until_due(progress.step, ahead)
        started = time.perf_counter()
        queued = [trainer.step(s, schedule.multiplier(s - 1), logs_at(s, spec)) for s in steps]
        results = metrics.read(queued)
        step_seconds = (time.perf_counter() - started) / len(steps)
        for result in results:
            recorder.note_step(progress, result, step_seconds)
            if health.has_diverged(progress):
                recorder.save_best()
                return Ending("diverged")

        step = progress.step
        if validates_at(step, spec) and step < schedule.steps:
            recorder.validate(progress)
        if watches_at(step, spec) and step < schedule.steps:
            recorder.watch(step)
        if trainer.optimizer.is_asynchronous:
            ahead = world.leaders(max(1, min(int(SECONDS_AHEAD / step_seconds), MOST_STEPS_AHEAD)))
        if spec.minutes:
            fitting = world.leaders(recorder.clock.steps_that_fit(spec.minutes, progress))
            if fixed := fixed_if_due(spec, step, fitting, ahead):
                spec, schedule = fixed, schedule_of(fixed)
                recorder.fix_length(spec, progress)
        must_stop, must_save = world.any(
            stop.signal, stop.take_save_request() or recorder.wants_timed_save()
        )
        if must_stop or must_save or recorder.saves_at(step):
            recorder.save(progress)
        if must_stop and step < schedule.steps:
            return Ending("stopped")

    validation = recorder.validate(progress)
    recorder.prune()
    if health.ended_badly(validation["val_loss"], progress, trainer):
        return Ending("diverged")
    recorder.watch(progress.step)
    return Ending("done", validation)

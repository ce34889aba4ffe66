"""The training loop. It serves a fresh run, a resume, a sweep's branch and every rank."""

from __future__ import annotations

import time
from dataclasses import dataclass

from ivme_train.optim.statistics import finite
from ivme_train.runs.checkpoint import Progress
from ivme_train.runs.history import schedule_of
from ivme_train.runs.log import is_due, validates_at
from ivme_train.runs.records import Record
from ivme_train.runtime.signals import StopRequest
from ivme_train.training import health
from ivme_train.training.clock import fixed_if_due
from ivme_train.training.learner import Learner
from ivme_train.training.recorder import Recorder


@dataclass(frozen=True)
class Ending:
    status: str
    validation: Record | None = None


def train_steps(
    learner: Learner, progress: Progress, recorder: Recorder, stop: StopRequest
) -> Ending:
    spec, facts = learner.spec, learner.data.facts
    schedule, vocab_size = schedule_of(spec), spec.model.vocab_size
    first_step = progress.step + 1
    steps_since_log, seconds_since_log = 0, 0.0

    while (step := progress.step + 1) <= spec.steps:
        is_last = step == spec.steps
        logged = step == 1 or is_last or is_due(step, spec.log_every)

        started = time.perf_counter()
        votes = [float(stop.signal), float(stop.take_save_request() or recorder.wants_timed_save())]
        result = learner.step(step, schedule.multiplier(step - 1), logged, votes, progress)
        seconds = time.perf_counter() - started
        must_stop, must_save = result.votes
        if learner.world.size == 1:  # with nobody to agree with, a signal counts at once
            must_stop = stop.signal

        progress.step = step
        progress.clipped_steps += result.clipped
        health.note_step(progress, result.loss, result.skipped, vocab_size)
        if step > first_step:  # the first one includes compiling
            progress.timed_steps += 1
            progress.timed_seconds += seconds
        steps_since_log, seconds_since_log = steps_since_log + 1, seconds_since_log + seconds

        if result.statistics:
            record = {
                "step": step,
                "phase": schedule.phase(step - 1),
                "loss": finite(result.loss),
                "grad_norm": finite(result.grad_norm),
                "tokens_per_s": steps_since_log * spec.step_tokens / seconds_since_log,
                **result.statistics,
            }
            recorder.log(record | ({"skipped": True} if result.skipped else {}))
            steps_since_log, seconds_since_log = 0, 0.0
        recorder.listener.stepped(progress, result.loss)
        if health.has_diverged(progress):
            recorder.save_best()
            return Ending("diverged")

        if validates_at(step, spec) and not is_last:
            recorder.validate(learner, progress)
        if spec.minutes:
            fitting = recorder.clock.steps_that_fit(spec, progress, facts)
            if fixed := fixed_if_due(spec, step, learner.world.leaders(fitting)):
                spec, schedule = fixed, schedule_of(fixed)
                learner.follow(spec)
                recorder.fix_length(spec, learner, progress)
        if must_stop or must_save or recorder.saves_at(step):
            recorder.save(learner, progress)
        if must_stop and not is_last:
            return Ending("stopped")

    validation = recorder.validate(learner, progress)
    recorder.prune()
    epochs = max(learner.feed.mixture.epochs(spec.steps).values())
    if health.ended_badly(validation["val_loss"], progress, vocab_size, epochs):
        return Ending("diverged")
    return Ending("done", validation)

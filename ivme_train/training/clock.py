"""A run's wall time, and the length that fits in `minutes`.

Until the decay, no step depends on where the run ends. So the run trains with an open end, measures
its pace, and fixes its length at the last moment.
"""

from __future__ import annotations

import math
import time

from ivme_train.config.run import RunSpec
from ivme_train.runs.checkpoint import Progress
from ivme_train.runs.history import schedule_of
from ivme_train.runs.log import validations_between
from ivme_train.runs.run import Run

CLOSING_SECONDS = 2.0  # the last checkpoint, the sample and the exit


class Clock:
    """Counts a run's wall time over all the commands that have trained it."""

    def __init__(self, started: float, spent_before: float, run: Run) -> None:
        """`started` is this command's time.monotonic(), and `spent_before` earlier ones' time."""
        self._origin = started - spent_before
        self._run = run
        self.validation_seconds: float | None = None

    @property
    def seconds(self) -> float:
        """The run's wall time so far."""
        return time.monotonic() - self._origin

    def steps_that_fit(self, minutes: float, progress: Progress) -> int:
        """Return the length at which the run would use up its minutes, at its pace so far."""
        run, timed = self._run, progress.timed_steps
        pace = progress.timed_seconds / timed if timed else run.step_seconds
        validation = self.validation_seconds or pace * run.steps_per_validation
        left = max(0, 60 * minutes - self.seconds - CLOSING_SECONDS - validation)
        most = progress.step + math.floor(left / pace)
        validating = validation * validations_between(progress.step, most, run.spec)
        more = math.floor((most - progress.step) * left / (left + validating or 1))
        return min(progress.step + more, run.most_steps or most)


def fixed_if_due(spec: RunSpec, step: int, steps_that_fit: int, ahead: int = 1) -> RunSpec | None:
    """Return the spec with its final length, or None if `ahead` more steps can still be stable."""

    def with_length(steps: int) -> RunSpec:
        return RunSpec.of(spec, steps=steps, minutes=None)

    steps = max(steps_that_fit, step + 1, spec.warmup + 1)
    if schedule_of(with_length(steps)).decay_start > step + ahead:
        return None
    # The steps that are done had the full rate, so the decay cannot start before this one.
    stable_share = 1 - schedule_of(spec).decay_frac
    while stable_share and schedule_of(with_length(steps)).decay_start < step:
        steps += max(1, math.floor(step / stable_share) - steps)
    return with_length(steps)

"""A run's wall time, and where a run in `minutes` ends.

Until the decay, no step depends on where the run ends. So the run trains with an open end and
measures its pace. At a constant rate it simply stops when its time is up. With a decay, it fixes
its length at the last moment at which the decay can begin.
"""

from __future__ import annotations

import math
import time

from ivme_train.config.run import RunSpec
from ivme_train.runs.checkpoint import Progress
from ivme_train.runs.history import schedule_of
from ivme_train.runs.log import validations_between
from ivme_train.runs.run import Run

CLOSING_SECONDS = 1.7  # the last checkpoint, the sample and the exit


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

    def has_time_to_validate(self, minutes: float, progress: Progress) -> bool:
        """Return whether a validation now would leave time for the final one."""
        return self._seconds_left(minutes, progress) > self._validation_seconds(progress)

    def steps_that_fit(self, minutes: float, progress: Progress) -> int:
        """Return the length at which the run would use up its minutes, at its pace so far."""
        left = self._seconds_left(minutes, progress)
        more = math.floor(left / self._pace(progress))
        if more and schedule_of(self._run.spec).decay_frac:
            # A decay cannot be cut short, so the validations during it are planned for.
            count = validations_between(progress.step, progress.step + more, self._run.spec)
            more = math.floor(more * left / (left + count * self._validation_seconds(progress)))
        return min(progress.step + more, self._run.most_steps or progress.step + more)

    def _seconds_left(self, minutes: float, progress: Progress) -> float:
        """Return the time until the final validation must begin."""
        closing = self._validation_seconds(progress) + CLOSING_SECONDS
        return max(0, 60 * minutes - self.seconds - closing)

    def _pace(self, progress: Progress) -> float:
        """Return the seconds of a step: as measured, or as estimated until there are any."""
        if progress.timed_steps:
            return progress.timed_seconds / progress.timed_steps
        return self._run.step_seconds

    def _validation_seconds(self, progress: Progress) -> float:
        return self.validation_seconds or self._pace(progress) * self._run.steps_per_validation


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

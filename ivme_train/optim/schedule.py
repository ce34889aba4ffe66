"""Learning-rate schedules. Steps count from 0 here: the first update uses step 0."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from ivme_train import targets
from ivme_train.config.optim import ScheduleConfig
from ivme_train.errors import InputError

# Each maps the decay's progress, from 0 to 1, to the share of the rate that is left.
DECAY_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "sqrt": lambda progress: 1 - math.sqrt(progress),  # arXiv:2405.18392
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}
# Two different formulas can give the same rates for a while. We compare at most this many steps of
# them, since it is always safe to share fewer steps than one could.
LONGEST_COINCIDENCE = 1000


def wsd_lr_multiplier(
    step: int, total_steps: int, warmup: int = 100, decay_frac: float = 0.2
) -> float:
    """Return the share of the peak rate to use at `step`, under warm-up, stable and linear decay.

    If the warm-up runs past the start of the decay, the decay starts where the warm-up ends. A
    warm-up that would fill the whole run is cut to a fifth of it, so that the run still decays.
    """
    if step < 0:
        raise InputError(f"Steps count from 0, not from {step}.")
    if warmup >= total_steps:
        warmup = total_steps // 5
    schedule = Schedule(total_steps, warmup, decay_frac)
    return schedule.multiplier(step) if step < total_steps else 0.0


@dataclass(frozen=True)
class Schedule:
    """A warm-up, a stable phase and a decay. A cosine schedule is the case with no stable phase.

    `steps` is None while a run's length is open. The rate then stays at its peak after the warm-up.
    """

    steps: int | None
    warmup: int
    decay_frac: float
    shape: str = "linear"
    floor: float = 0.0  # The share of the peak rate that the decay ends at.
    # Names for the mixture that batches come from: before the decay, and in it if that differs.
    mixture: str = ""
    decay_mixture: str = ""
    custom: tuple[tuple[str, Any], ...] = ()  # The _target_ and arguments of a user's function.

    def __post_init__(self) -> None:
        if self.end < 1 or self.warmup < 0:
            raise InputError("A schedule needs at least 1 step and a warm-up of 0 steps or more.")
        if not 0 <= self.decay_frac <= 1:
            raise InputError(f"decay_frac is a share from 0 to 1, not {self.decay_frac}.")

    @classmethod
    def from_options(
        cls, options: ScheduleConfig, steps: int | None, warmup: int, decay_frac: float
    ) -> Schedule:
        """Return the schedule that the config's `schedule` section describes."""
        shape: str = options.decay_shape
        if options.name == "cosine":
            decay_frac, shape = 1.0, "cosine"
        custom = tuple(options.custom.items())
        return cls(steps, warmup, decay_frac, shape, options.final_lr_ratio, custom=custom)

    @property
    def end(self) -> float:
        """The number of steps, for comparisons. It is infinite while the length is open."""
        return math.inf if self.steps is None else self.steps

    @functools.cached_property
    def requested_decay_start(self) -> float:
        """The step at which `decay_frac` alone would start the decay."""
        if self.steps is None:
            return 0 if self.decay_frac == 1 else math.inf
        # In binary floating point, 1000 * (1 - 0.8) is just under 200.
        share = Fraction(float(self.decay_frac)).limit_denominator(10**9)
        return math.floor(self.steps * (1 - share))

    @property
    def decay_start(self) -> float:
        """The decay's first step: a whole number, or infinite if an open length postpones it.

        It never lies inside the warm-up, where the rate would fall off a cliff.
        """
        return max(self.requested_decay_start, self.warmup)

    @property
    def decay_is_delayed(self) -> bool:
        """Whether the decay has to wait for the warm-up to end."""
        return self.requested_decay_start < self.warmup

    def phase(self, step: int) -> str:
        """Return the name of the phase that this step is in."""
        if step < self.warmup:
            return "warmup"
        return "stable" if step < self.decay_start else "decay"

    def multiplier(self, step: int) -> float:
        """Return the share of the peak rate that this step uses."""
        if self.custom:
            return self._custom_multiplier(step)
        if step < self.warmup:
            return step / self.warmup
        if step <= self.decay_start or self.steps is None:
            return 1.0
        progress = min(1.0, (step - self.decay_start) / max(1, self.steps - self.decay_start))
        return self.floor + (1 - self.floor) * DECAY_SHAPES[self.shape](progress)

    def mixture_at(self, step: int) -> str:
        """Return the name of the mixture that this step's batch is drawn from."""
        if self.decay_mixture and step >= self.decay_start:
            return self.decay_mixture
        return self.mixture

    @functools.cached_property
    def _custom_function(self) -> Callable[..., Any]:
        arguments = dict(self.custom)
        function = targets.imported(arguments.pop("_target_"), "schedule.custom")
        return functools.partial(function, **arguments)

    def _custom_multiplier(self, step: int) -> float:
        function = self._custom_function
        try:
            value = float(function(step=step, steps=self.steps))
        except Exception as error:  # The user's code can raise anything.
            raise InputError(
                f"schedule.custom(step={step}, steps={self.steps}) fails: {error}"
            ) from error
        if not 0 <= value < math.inf:
            raise InputError(f"schedule.custom gives {value} at step {step}. It must be 0 or more.")
        return value

    def shared_steps(self, other: Schedule) -> float:
        """Return how many updates two runs make before their rates or their batches differ.

        A checkpoint up to that step serves both runs. The result is a whole number, except that it
        is infinite for two open schedules that never differ.
        """
        limit = min(self.end, other.end)
        # The decay's first step still has the full rate, but it already has the decay's batch.
        for step in (0, self.decay_start, other.decay_start):
            if step < limit and self.mixture_at(int(step)) != other.mixture_at(int(step)):
                limit = step
        if self.custom or other.custom:
            return self._shared_with_custom(other, int(limit))

        # Between two of these steps, each schedule follows a single formula.
        turns = {self.warmup, other.warmup, self.decay_start + 1, other.decay_start + 1}
        bounds = sorted({0, limit} | {turn for turn in turns if turn < limit})
        for start, stop in itertools.pairwise(bounds):
            if self._formula(start) == other._formula(start):
                continue
            compared_until = min(stop, start + LONGEST_COINCIDENCE)
            for step in range(int(start), int(compared_until)):
                if self.multiplier(step) != other.multiplier(step):
                    return step
            if compared_until < stop:
                return compared_until
        return limit

    def _shared_with_custom(self, other: Schedule, limit: int) -> int:
        """Compare the rates step by step, since a user's function may do anything."""
        if (self.custom, self.steps) == (other.custom, other.steps):
            return limit
        for schedule in (self, other):
            if schedule.custom and not targets.is_allowed(dict(schedule.custom)["_target_"]):
                return 0  # Only a stored run names this function, so it must not be imported.
        differing = (s for s in range(limit) if self.multiplier(s) != other.multiplier(s))
        return next(differing, limit)

    def _formula(self, step: float) -> tuple[object, ...]:
        """Return the settings that this step's rate depends on."""
        if step < self.warmup:
            return (self.warmup,)
        if step <= self.decay_start or self.floor == 1 or self.steps is None:
            return ()
        return self.decay_start, self.steps, self.shape, self.floor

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

DECAY_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "sqrt": lambda progress: 1 - math.sqrt(progress),  # arXiv:2405.18392
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}
# Two different formulas can give the same rates for a while. Sharing less is always safe.
LONGEST_COINCIDENCE = 1000


@dataclass(frozen=True)
class Schedule:
    """Warm-up, a stable phase, then decay. A cosine schedule is the case with no stable phase."""

    steps: int
    warmup: int
    decay_frac: float
    shape: str = "linear"
    floor: float = 0.0
    # Names for what the batches are drawn from: before the decay, and in it if that differs.
    mixture: str = ""
    decay_mixture: str = ""
    custom: tuple[tuple[str, Any], ...] = ()  # a _target_ and its arguments, which give the rates

    def __post_init__(self) -> None:
        if self.steps < 1 or self.warmup < 0:
            raise InputError("A schedule needs at least 1 step and a warm-up of 0 steps or more.")
        if not 0 <= self.decay_frac <= 1:
            raise InputError(f"decay_frac is a share from 0 to 1, not {self.decay_frac}.")

    @classmethod
    def from_options(
        cls, options: ScheduleConfig, steps: int, warmup: int, decay_frac: float
    ) -> Schedule:
        wsd = options.name == "wsd"
        decay_frac, shape = (decay_frac, options.decay_shape) if wsd else (1.0, "cosine")
        return cls(
            steps,
            warmup,
            decay_frac,
            shape,
            options.final_lr_ratio,
            custom=(*options.custom.items(),),
        )

    @functools.cached_property
    def requested_decay_start(self) -> int:
        # In binary floating point, 1000 * (1 - 0.8) is just under 200.
        share = Fraction(float(self.decay_frac)).limit_denominator(10**9)
        return math.floor(self.steps * (1 - share))

    @property
    def decay_start(self) -> int:
        """Never inside the warm-up, where the rate would fall off a cliff."""
        return max(self.requested_decay_start, self.warmup)

    @property
    def decay_is_delayed(self) -> bool:
        return self.requested_decay_start < self.warmup

    def phase(self, step: int) -> str:
        return "warmup" if step < self.warmup else "stable" if step < self.decay_start else "decay"

    def multiplier(self, step: int) -> float:
        if self.custom:
            return self._custom_multiplier(step)
        if step < self.warmup:
            return step / self.warmup
        if step <= self.decay_start:
            return 1.0
        progress = min(1.0, (step - self.decay_start) / max(1, self.steps - self.decay_start))
        return self.floor + (1 - self.floor) * DECAY_SHAPES[self.shape](progress)

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        arguments = dict(self.custom)
        function = targets.imported(arguments.pop("_target_"), "schedule.custom")
        return functools.partial(function, **arguments)

    def _custom_multiplier(self, step: int) -> float:
        function = self._function
        try:
            value = float(function(step=step, steps=self.steps))
        except Exception as error:
            raise InputError(
                f"schedule.custom(step={step}, steps={self.steps}) fails: {error}"
            ) from error
        if not 0 <= value < math.inf:
            raise InputError(f"schedule.custom gives {value} at step {step}. It must be 0 or more.")
        return value

    def mixture_at(self, step: int) -> str:
        return (
            self.decay_mixture if self.decay_mixture and step >= self.decay_start else self.mixture
        )

    def shared_steps(self, other: Schedule) -> int:
        """How many updates two runs make before their rates or their batches part."""
        shorter = min(self.steps, other.steps)
        # The decay's first step still has the full rate, but it has the decay's batch.
        for step in sorted({0, self.decay_start, other.decay_start}):
            if self.mixture_at(step) != other.mixture_at(step):
                shorter = min(shorter, step)
        if self.custom or other.custom:
            return self._agreeing_steps(other, shorter)
        turns = {turn for s in (self, other) for turn in (s.warmup, s.decay_start + 1)}
        for start, stop in itertools.pairwise(sorted({0, shorter} | turns)):
            if start < shorter and self._formula(start) != other._formula(start):
                for step in range(start, min(stop, shorter)):
                    coincided = step - start == LONGEST_COINCIDENCE
                    if coincided or self.multiplier(step) != other.multiplier(step):
                        return step
        return shorter

    def _agreeing_steps(self, other: Schedule, most: int) -> int:
        if (self.custom, self.steps) == (other.custom, other.steps):
            return most
        if not all(
            targets.is_allowed(dict(s.custom)["_target_"]) for s in (self, other) if s.custom
        ):
            return 0  # it is only named by a folder that we came across
        return next((s for s in range(most) if self.multiplier(s) != other.multiplier(s)), most)

    def _formula(self, step: int) -> tuple[object, ...]:
        """Equal for two schedules that compute this step's rate in the same way."""
        if step < self.warmup:
            return (self.warmup,)
        if step <= self.decay_start or self.floor == 1:
            return ()
        return self.decay_start, self.steps, self.shape, self.floor


def wsd_lr_multiplier(
    step: int, total_steps: int, warmup: int = 100, decay_frac: float = 0.2
) -> float:
    """The share of the peak rate to use at `step`, under warm-up, stable and linear decay.

    If the warm-up runs past the start of decay, the decay starts where the warm-up ends. A warm-up
    that would fill the whole run is cut to a fifth of it, so that the run still decays.
    """
    if step < 0:
        raise InputError(f"Steps count from 0, not from {step}.")
    if warmup >= total_steps:
        warmup = total_steps // 5
    schedule = Schedule(total_steps, warmup, decay_frac)
    return schedule.multiplier(step) if step < total_steps else 0.0

"""Coordinate search over short, fully decayed runs. It is a pure function of their scores.

On a logarithmic scale the loss is close to a sum of one parabola for each hyperparameter. So the
search takes them in turn, moves until the loss rises, and fits a parabola to find the minimum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ivme_train.sweeps.comparison import NOISE
from ivme_train.tuning.search_space import Hyperparameter, values_at

# Where the budget allows, a trial has at least this share of the run, and this many steps.
SHORTEST_SHARE, SHORTEST_STEPS = 1 / 8, 20
TRIALS_PER_KEY, SPARE_TRIALS = 3, 4
STRIDE = 2  # How far the search moves while the loss falls, on a key's logarithmic scale.
SMALLEST_GAIN = NOISE / 2  # Trials share their seed, which cancels part of the noise.

Values = dict[str, float]
Point = tuple[float, ...]
# Trains settings side by side, for a share of the run. It gives a score for each: infinity for
# one that diverged or cannot run, and None once the budget is spent.
Trials = Callable[[list[Values], float], list[float | None]]


def trial_shares(budget: float, keys: int, steps: int) -> list[float]:
    """Return the length of each round's trials, as a share of the run's `steps`.

    `budget` counts whole runs. A large one buys a second round of longer trials.
    """
    trials = TRIALS_PER_KEY * keys + SPARE_TRIALS
    shortest = min(1, max(SHORTEST_SHARE, SHORTEST_STEPS / steps))
    second = min(1, (budget - trials * shortest) / (TRIALS_PER_KEY * keys + 1))
    if second >= 2 * shortest:
        return [shortest, second]
    return [min(1, max(budget / trials, min(shortest, budget / 3)))]


def search(space: Sequence[Hyperparameter], shares: Sequence[float], trials: Trials) -> Values:
    """Return the best settings for the full length, after a round of trials for each share."""
    point: Point = (0.0,) * len(space)
    for share in shares:
        point = _Round(space, share, trials).improve(point)
    return values_at(space, point, 1)


@dataclass(frozen=True)
class _Round:
    """One pass over all hyperparameters, with trials of one length."""

    space: Sequence[Hyperparameter]
    share: float
    trials: Trials

    def improve(self, start: Point) -> Point:
        """Search each axis in turn from `start`, and return the estimated minimum."""
        centre = self._without_divergence(start)
        estimate = list(centre)
        for axis in range(len(self.space)):
            if scores := self._bracket(centre, axis):
                position, estimate[axis] = self._refine(scores, centre, axis)
                centre = _moved(centre, axis, position)
        return tuple(estimate)

    def _scores(self, points: list[Point]) -> list[float | None]:
        return self.trials([values_at(self.space, at, self.share) for at in points], self.share)

    def _without_divergence(self, centre: Point) -> Point:
        """Return a point whose trial does not diverge, if lower rates give one.

        Any of the rates may be why a run diverges, so all come down together.
        """
        if not any(parameter.is_rate for parameter in self.space):
            return centre
        for _ in range(SPARE_TRIALS):
            if self._scores([centre]) != [math.inf]:
                break
            pairs = zip(self.space, centre, strict=True)
            centre = tuple(at - STRIDE if parameter.is_rate else at for parameter, at in pairs)
        return centre

    def _try(self, scores: dict[float, float], centre: Point, axis: int, *positions: float) -> None:
        """Train these positions on one axis, and add their results to `scores`."""
        parameter = self.space[axis]
        new = {parameter.value(at, self.share): at for at in positions[::-1]}
        for at in scores:  # Several positions round to one value, above all at a range's end.
            new.pop(parameter.value(at, self.share), None)
        results = self._scores([_moved(centre, axis, at) for at in new.values()])
        for at, score in zip(new.values(), results, strict=True):
            if score is not None:
                scores[at] = score

    def _bracket(self, centre: Point, axis: int) -> dict[float, float]:
        """Return scores by position on one axis, up to a worse one on each side of the best."""
        here = centre[axis]
        scores: dict[float, float] = {}
        self._try(scores, centre, axis, here)
        if not scores:
            return scores
        self._try(scores, centre, axis, here - 1, here + 1)
        reached = here
        best = _best(scores, here)
        while best != reached and best in (min(scores), max(scores)):
            reached = best
            self._try(scores, centre, axis, best + math.copysign(STRIDE, best - here))
            best = _best(scores, here)
        return scores

    def _refine(self, scores: dict[float, float], centre: Point, axis: int) -> tuple[float, float]:
        """Return the position from which later axes are searched, and the estimated minimum."""
        here, least_gain = centre[axis], SMALLEST_GAIN / 2
        fits = 1
        # The momentum moves lr too, and would be credited with any gain that lr has left over.
        if self.space[axis].key == "lr":
            fits, least_gain = 2, least_gain / 4
        for _ in range(fits):
            best, vertex = _best(scores, here), _vertex(scores, here, least_gain)
            self._try(scores, centre, axis, vertex)
            here = best if scores.get(vertex, -math.inf) > scores[best] else vertex
        return here, _vertex(scores, here, least_gain) if here in scores else here


def _moved(point: Point, axis: int, to: float) -> Point:
    return (*point[:axis], to, *point[axis + 1 :])


def _best(scores: dict[float, float], start: float) -> float:
    """Return the position nearest to `start` among those that are about as good as any."""
    good = (at for at, score in scores.items() if score <= min(scores.values()) + SMALLEST_GAIN)
    return min(good, key=lambda at: (abs(at - start), scores[at]))


def _vertex(scores: dict[float, float], start: float, least_gain: float) -> float:
    """Return the minimum of a parabola through the best position and its two neighbours.

    The best position stands if the parabola promises less than `least_gain`.
    """
    best, positions = _best(scores, start), sorted(scores)
    around = positions[max(0, positions.index(best) - 1) : positions.index(best) + 2]
    heights = [scores[at] for at in around]
    if len(around) < 3 or math.inf in heights:
        return best
    curvature, slope, _ = np.polyfit(np.subtract(around, best), heights, 2)
    if curvature <= 0 or slope**2 / (4 * curvature) < least_gain:
        return best
    return float(np.clip(best - slope / (2 * curvature), around[0], around[2]))

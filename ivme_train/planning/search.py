"""Finds good settings from short, fully decayed runs. It is a pure function of their scores.

On a logarithmic scale the loss is close to a sum of one bowl for each setting. So the search takes
the settings in turn, strides until the loss rises, and fits a parabola to the bottom. A short run
favours other values than a long one, and each dial corrects for that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ivme_train.planning.dials import Dial, values_at
from ivme_train.runs.ranking import NOISE

SHORTEST_SHARE, SHORTEST_STEPS = 1 / 8, 20
TRIALS_A_DIAL, TRIALS_TO_TRAVEL = 3, 4
STRIDE = 2  # notches
WORTH_MOVING = NOISE / 2  # trials share their seed, which cancels part of the noise

Values = dict[str, float]
Position = tuple[float, ...]
# Trains settings side by side, for a share of the run. It gives a score for each: infinity for
# one that diverged or cannot run, and None once the budget is spent.
Trials = Callable[[list[Values], float], list[float | None]]


def trial_shares(budget: float, dial_count: int, steps: int) -> list[float]:
    """The length of each pass's trials. A budget that allows it goes round again, for longer."""
    trials = TRIALS_A_DIAL * dial_count + TRIALS_TO_TRAVEL
    shortest = min(1, max(SHORTEST_SHARE, SHORTEST_STEPS / steps))
    second = min(1, (budget - trials * shortest) / (TRIALS_A_DIAL * dial_count + 1))
    if second >= 2 * shortest:
        return [shortest, second]
    return [min(1, max(budget / trials, min(shortest, budget / 3)))]


def search(dials: Sequence[Dial], shares: Sequence[float], trials: Trials) -> Values:
    """The best settings for the full length."""
    position: Position = (0.0,) * len(dials)
    for share in shares:
        position = _Pass(dials, share, trials).improve(position)
    return values_at(dials, position, 1)


@dataclass(frozen=True)
class _Pass:
    dials: Sequence[Dial]
    share: float
    trials: Trials

    def improve(self, start: Position) -> Position:
        centre = self._stable(start)
        estimate = list(centre)
        for index in range(len(self.dials)):
            scores = self._line(centre, index)
            if scores:
                estimate[index] = _bottom(scores, centre[index])
                centre = _moved(centre, index, _best(scores, centre[index]))
        return tuple(estimate)

    def _scores(self, positions: list[Position]) -> list[float | None]:
        return self.trials([values_at(self.dials, at, self.share) for at in positions], self.share)

    def _stable(self, centre: Position) -> Position:
        """Any of the rates may be why a run diverges, so all come down together."""
        rates = [dial.is_rate for dial in self.dials]
        for _ in range(TRIALS_TO_TRAVEL * any(rates)):
            if self._scores([centre]) != [math.inf]:
                break
            centre = tuple(at - STRIDE * rate for at, rate in zip(centre, rates, strict=True))
        return centre

    def _line(self, centre: Position, index: int) -> dict[float, float]:
        """Scores along one dial, by position."""
        dial, here = self.dials[index], centre[index]
        scores: dict[float, float] = {}

        def attempt(*positions: float) -> None:
            new = {dial.value(at, self.share): at for at in positions[::-1]}
            for at in scores:  # at the end of its range, a dial repeats its value
                new.pop(dial.value(at, self.share), None)
            results = self._scores([_moved(centre, index, at) for at in new.values()])
            scores.update((at, s) for at, s in zip(new.values(), results, strict=True) if s)

        attempt(here)
        if not scores:
            return scores
        attempt(here - 1, here + 1)
        reached = here
        while (best := _best(scores, here)) != reached and best in (min(scores), max(scores)):
            reached = best
            attempt(best + math.copysign(STRIDE, best - here))
        attempt(round(2 * _bottom(scores, here)) / 2)  # the later dials are tried from there
        return scores


def _moved(position: Position, index: int, to: float) -> Position:
    return (*position[:index], to, *position[index + 1 :])


def _best(scores: dict[float, float], start: float) -> float:
    """Of the positions that are about as good as any, the nearest to the start."""
    good = (at for at, score in scores.items() if score <= min(scores.values()) + WORTH_MOVING)
    return min(good, key=lambda at: (abs(at - start), scores[at]))


def _bottom(scores: dict[float, float], start: float) -> float:
    """The vertex of a parabola through the best position and its neighbours."""
    best, positions = _best(scores, start), sorted(scores)
    around = positions[max(0, positions.index(best) - 1) : positions.index(best) + 2]
    if len(around) < 3 or math.inf in (heights := [scores[at] for at in around]):
        return best
    curvature, slope, _ = np.polyfit(np.subtract(around, best), heights, 2)
    if curvature <= 0 or slope**2 / (4 * curvature) < WORTH_MOVING / 2:
        return best
    return float(np.clip(best - slope / (2 * curvature), around[0], around[2]))

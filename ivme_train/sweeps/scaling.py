"""Fits a scaling law to a sweep over model sizes and lengths, and plans a larger run with it.

The law is `loss = floor + a / params^alpha + b / tokens^beta` (arXiv:2203.15556). Its intervals
come from fitting it again to losses with new noise of the size that the fit left over.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ivme_train.runs.ranking import Row
from ivme_train.sweeps.axes import Values, grouped, is_length, is_number, is_rate, is_size
from ivme_train.sweeps.comparison import CONFIDENCE, Array, student_t

# The law has five coefficients, and a power needs three values to show its bend.
FEWEST_SIZES, FEWEST_LENGTHS, FEWEST_POINTS = 3, 3, 8
FEWEST_RATE_POINTS = 5
BUDGET_FACTOR = 10  # The default budget is this many times the largest run's FLOPs.
REFITS = 200
EXPONENTS = (0.02, 2.0)  # their range
TOO_FEW_POINTS = (
    f"A scaling law needs {FEWEST_SIZES} model sizes, {FEWEST_LENGTHS} lengths and "
    f"{FEWEST_POINTS} of their combinations, so there is no fit."
)


class Estimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Point:
    """The result of one model size at one length, at the best of its rates."""

    params: int
    tokens: float
    flops: float
    loss: float  # in bits per byte
    best_rates: dict[str, float]  # of the keys whose best value lies between worse ones


@dataclass(frozen=True)
class Plan:
    """The best run for a budget of FLOPs, and the loss that it should reach."""

    flops: float
    params: Estimate
    tokens: Estimate
    loss: Estimate
    rates: dict[str, Estimate]


class Law:
    """A scaling law that is fitted to some points."""

    def __init__(self, points: list[Point]) -> None:
        self.points = points
        params, tokens, flops, losses = np.array(
            [(point.params, point.tokens, point.flops, point.loss) for point in points]
        ).T
        # Sizes and lengths are counted in units of a middling run, which conditions the fit.
        self._units = np.exp(np.log(params).mean()), np.exp(np.log(tokens).mean())
        self._flops_per_token = np.polyfit(np.log(params), np.log(flops / tokens), 1)

        spread = np.ptp(losses)
        starts = [[losses.min() / 2, spread, spread, power, power] for power in (0.1, 0.3, 1)]
        fits = [self._fit(params, tokens, losses, np.array(start)) for start in starts]
        self._best = min(
            fits, key=lambda fit: np.square(self._at(fit, params, tokens) - losses).sum()
        )

        fitted = self._at(self._best, params, tokens)
        freedom = len(points) - len(self._best)
        rng = np.random.default_rng(0)
        # The size of the noise is itself uncertain, so each refit draws its own.
        deviations = np.sqrt(np.square(fitted - losses).sum() / rng.chisquare(freedom, REFITS))
        noise = deviations[:, None] * rng.standard_normal((REFITS, len(points) + 1))
        refits = [self._fit(params, tokens, fitted + own[1:], self._best) for own in noise]
        self._refits = np.array(refits)
        self._new_run_noise = noise[:, 0]

    def coefficients(self) -> dict[str, Estimate]:
        """Return floor, a, b, alpha and beta, for sizes in parameters and lengths in tokens."""
        floor, a, b, alpha, beta = np.vstack([self._best, self._refits]).T
        a, b = a * self._units[0] ** alpha, b * self._units[1] ** beta
        found = {"floor": floor, "a": a, "b": b, "alpha": alpha, "beta": beta}
        return {name: _estimate(values) for name, values in found.items()}

    def loss(self, params: float, tokens: float) -> Estimate:
        """Return the loss that a new run of this size and length should reach."""
        fits = [self._best, *self._refits]
        losses = np.array([self._at(fit, params, tokens) for fit in fits])
        return _estimate(losses + np.append(0, self._new_run_noise))

    def plan(self, flops: float) -> Plan:
        """Return the size, the length and the rates that make the most of this many FLOPs."""
        sizes = self._units[0] * np.logspace(-3, 5, 1601)
        lengths = flops / np.exp(np.polyval(self._flops_per_token, np.log(sizes)))
        losses = np.array([self._at(fit, sizes, lengths) for fit in [self._best, *self._refits]])
        best = losses.argmin(1)
        params, tokens = _estimate(sizes[best]), _estimate(lengths[best])
        keys = dict.fromkeys(key for point in self.points for key in point.best_rates)
        rates = {key: self._rate(key, params.value, tokens.value) for key in keys}
        known_rates = {key: rate for key, rate in rates.items() if rate}
        return Plan(flops, params, tokens, self.loss(params.value, tokens.value), known_rates)

    def _rate(self, key: str, params: float, tokens: float) -> Estimate | None:
        """Return the best value of a rate, from a power law in the size and the length."""
        points = [point for point in self.points if key in point.best_rates]
        if len(points) < FEWEST_RATE_POINTS:
            return None
        known = np.log([(math.e, point.params, point.tokens) for point in points])
        rates = np.log([point.best_rates[key] for point in points])
        weights, squares, rank, _ = np.linalg.lstsq(known, rates, rcond=1e-6)
        if rank < len(weights):  # All these points have one size, or one length.
            return None
        wanted = np.log([math.e, params, tokens])
        freedom = len(points) - len(weights)
        variance = squares[0] / freedom * (wanted @ np.linalg.solve(known.T @ known, wanted))
        margin = student_t(freedom) * math.sqrt(variance)
        return Estimate(*(math.exp(wanted @ weights + shift) for shift in (0, -margin, margin)))

    def _at(self, fit: Array, params: Any, tokens: Any) -> Any:
        floor, a, b, alpha, beta = fit
        return (
            floor + a * (params / self._units[0]) ** -alpha + b * (tokens / self._units[1]) ** -beta
        )

    def _fit(self, params: Array, tokens: Array, losses: Array, start: Array) -> Array:
        from scipy.optimize import least_squares  # which is slow to import

        lowest, highest = EXPONENTS
        bounds = [0, 0, 0, lowest, lowest], [np.inf, np.inf, np.inf, highest, highest]
        result = least_squares(
            lambda fit: self._at(fit, params, tokens) - losses, start, bounds=bounds
        )
        fit: Array = result.x
        return fit


@dataclass(frozen=True)
class Scaling:
    """How one setting scales. `law` and `plan` are None if it has too few points for a fit."""

    values: Values  # the swept values other than sizes, lengths and rates
    points: list[Point]
    law: Law | None
    plan: Plan | None

    def to_dict(self) -> dict[str, Any]:
        """Return the result as `report --json` prints it."""
        result: dict[str, Any] = {"values": self.values, "law": None, "plan": None}
        result["points"] = [
            {"params": p.params, "tokens": p.tokens, "flops": p.flops, "val_bpb": p.loss}
            for p in self.points
        ]
        if self.law and self.plan:
            plan = self.plan
            estimates = {"params": plan.params, "tokens": plan.tokens, "val_bpb": plan.loss}
            result["law"] = _as_dicts(self.law.coefficients())
            result["plan"] = {"flops": plan.flops} | _as_dicts(estimates | plan.rates)
        return result


def scalings(rows: list[Row], flops: float | None = None) -> list[Scaling]:
    """Return how each setting scales that was trained at several sizes and several lengths.

    `rows` were scored on one text, and are best first. Each plan is for a budget of `flops`.
    """

    def is_scale(key: str) -> bool:
        return is_rate(key) or is_size(key) or is_length(key)

    sound = [row for row in rows if row.scores and not row.diverged and row.entries[0].params]
    found = []
    for family in grouped(sound, is_scale):
        sizes = {row.entries[0].params for row in family}
        lengths = {row.entries[0].tokens for row in family}
        if len(sizes) < 2 or len(lengths) < 2:
            continue
        points = [_point(rates) for rates in grouped(family, is_rate)]
        law = None
        is_enough = len(sizes) >= FEWEST_SIZES and len(lengths) >= FEWEST_LENGTHS
        if is_enough and len(points) >= FEWEST_POINTS and not _on_one_line(points):
            law = Law(points)
        values = {k: v for k, v in family[0].values.items() if k != "run" and not is_scale(k)}
        budget = flops or BUDGET_FACTOR * max(point.flops for point in points)
        plan = law.plan(budget) if law else None
        found.append(Scaling(values, points, law, plan))
    return found


def _on_one_line(points: list[Point]) -> bool:
    """Return whether the length follows from the size, so that their effects cannot be parted."""
    logs = np.log([(point.params, point.tokens) for point in points])
    return bool(abs(np.corrcoef(logs.T)[0, 1]) > 0.98)


def _point(rows: list[Row]) -> Point:
    """Return the point of one size and length, from its rows for all rates, best first."""
    best = rows[0]
    rates = {key: _best_rate(rows, key) for key in best.values if is_rate(key)}
    return Point(
        params=best.entries[0].params or 0,
        tokens=fmean(run.tokens or 0 for run in best.entries if run.val_bpb is not None),
        flops=fmean(run.flops or 0 for run in best.entries if run.val_bpb is not None),
        loss=fmean(best.scores),
        best_rates={key: rate for key, rate in rates.items() if rate},
    )


def _best_rate(rows: list[Row], key: str) -> float | None:
    """Return the minimum of a parabola through the best rate and its neighbours, if it has two."""
    scores: dict[float, float] = {}
    for row in rows:
        if is_number(row.values[key]) and row.values[key] > 0:
            scores.setdefault(row.values[key], fmean(row.scores))
    rates = sorted(scores)
    if rows[0].values[key] not in rates[1:-1]:
        return None
    place = rates.index(rows[0].values[key])
    around = rates[place - 1 : place + 2]
    curvature, slope, _ = np.polyfit(np.log(around), [scores[rate] for rate in around], 2)
    return math.exp(-slope / (2 * curvature)) if curvature > 1e-9 else None


def _estimate(values: Array) -> Estimate:
    """Return the first value, which is the fit's, with the interval of the refits' values."""
    low, high = np.quantile(values[1:], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Estimate(float(values[0]), float(min(low, values[0])), float(max(high, values[0])))


def _as_dicts(estimates: dict[str, Estimate]) -> dict[str, Any]:
    return {name: estimate._asdict() for name, estimate in estimates.items()}

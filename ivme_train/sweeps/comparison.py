"""Decides whether the difference between two settings' scores is more than noise."""

from __future__ import annotations

import math
import statistics

from ivme_train.runs.ranking import Row

NOISE = 0.005  # The usual difference between two seeds, in bits per byte.


def seed_noise(rows: list[Row]) -> tuple[float, int]:
    """Return the pooled deviation between seeds and its degrees of freedom (0 with one seed)."""
    seeded = [row.scores for row in rows if len(row.scores) > 1]
    freedom = sum(len(scores) - 1 for scores in seeded)
    squares = sum(statistics.pvariance(scores) * len(scores) for scores in seeded)
    return math.sqrt(squares / freedom) if freedom else NOISE, freedom


def is_tie(one: Row, other: Row, noise: tuple[float, int]) -> bool:
    """Return whether another seed could well reverse the order of two rows."""
    if one.mean is None or other.mean is None or one.diverged != other.diverged:
        return False
    margin, freedom = noise
    if freedom:  # This is about Student's t at 95%.
        margin *= (2 + 4 / freedom) * math.sqrt(1 / len(one.scores) + 1 / len(other.scores))
    return abs(one.mean - other.mean) <= margin


def is_within_standard_error(one: Row, other: Row) -> bool:
    """Return whether the validation text is too small to confirm the difference of two scores.

    Runs that are scored on one text find the same passages hard, so their errors mostly cancel.
    At a correlation of 7/8, one standard error of a score is two of the difference.
    """
    if one.mean is None or other.mean is None or one.diverged != other.diverged:
        return False
    return abs(one.mean - other.mean) < max(one.standard_error or 0, other.standard_error or 0)

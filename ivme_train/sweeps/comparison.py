"""The one rule that says whether two settings differ: a paired 95% interval.

A difference of two scores has two kinds of noise. Another seed would give other weights, and
another validation text would suit one setting a little more. Runs on one text find the same
passages hard, so the losses are subtracted block by block and seed by seed before any spread is
measured. What the runs have in common then cancels.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ivme_train.runs.entries import Entry
from ivme_train.runs.ranking import Row

CONFIDENCE = 0.95
NOISE = 0.005  # The usual difference between two seeds, in bits per byte.

Array = NDArray[np.float64]
Verdict = Literal["better", "worse", "tie"]

ONE_SEED = (
    "With one seed, an interval leaves out the noise between seeds. Sweep seed=0,1,2 to include it."
)
NO_BLOCKS = "Some runs kept no losses by block, so their intervals leave out the text's noise."
NO_SPREAD = (
    f"Some runs have one seed and no losses by block, so their intervals are an assumed ±{NOISE}."
)


@dataclass(frozen=True)
class Difference:
    """One setting's mean score minus another's, in bits per byte. Below 0 is better."""

    mean: float
    margin: float  # half the width of the interval
    verdict: Verdict
    caveat: str  # a sentence on what the interval leaves out, or empty

    @property
    def low(self) -> float:
        """The lower end of the 95% interval."""
        return self.mean - self.margin

    @property
    def high(self) -> float:
        """The upper end of the 95% interval."""
        return self.mean + self.margin

    def __str__(self) -> str:
        return f"{self.mean:+.4f} ± {self.margin:.4f}"


def difference_fields(difference: Difference | None) -> dict[str, float | str | None]:
    """Return a difference under the names that it has in JSON and in the CSV file."""
    if difference is None:
        return dict.fromkeys(["difference", "low", "high", "verdict"])
    return {
        "difference": difference.mean,
        "low": difference.low,
        "high": difference.high,
        "verdict": difference.verdict,
    }


def compare(one: Row, other: Row) -> Difference | None:
    """Return how `one` differs from `other`, or None if either has no score.

    Both must have been scored on one text. A setting that diverged with any seed is worse than one
    that never did, whatever its other seeds scored.
    """
    if one.mean is None or other.mean is None:
        return None
    ours, theirs = _by_seed(one), _by_seed(other)
    runs = [*ours.values(), *theirs.values()]
    block_counts = {len(run.block_nats) for run in runs}
    has_blocks = len(block_counts) == 1 and min(block_counts) > 1
    has_seeds = len(runs) > 2

    # Each run becomes a row of its blocks' parts of its score, or else of its score alone.
    parts = np.array([_parts(run) if has_blocks else [run.val_bpb] for run in runs])
    sizes = np.mean([run.block_bytes for run in runs], axis=0) if has_blocks else np.ones(1)
    is_paired = ours.keys() == theirs.keys()
    margin = interval_margin(parts[: len(ours)], parts[len(ours) :], sizes, is_paired)
    caveat = ""
    if not (has_seeds or has_blocks):
        margin, caveat = NOISE, NO_SPREAD
    elif not has_seeds:
        caveat = ONE_SEED
    elif not has_blocks:
        caveat = NO_BLOCKS

    mean = one.mean - other.mean
    verdict: Verdict = "tie"
    if one.diverged != other.diverged:
        verdict = "worse" if one.diverged else "better"
    elif abs(mean) > margin:
        verdict = "better" if mean < 0 else "worse"
    return Difference(mean, margin, verdict, caveat)


def is_tie(one: Row, other: Row) -> bool:
    """Return whether both settings have scores, and the interval of their difference holds 0."""
    difference = compare(one, other)
    return difference is not None and difference.verdict == "tie"


def interval_margin(ours: Array, theirs: Array, block_bytes: Array, is_paired: bool) -> float:
    """Return half the width of the interval for the difference of two settings' mean scores.

    `ours` and `theirs` are [seeds, blocks], and a row sums to that run's score. `is_paired` says
    that their rows have the same seeds. Seeds and blocks are crossed random effects. Each gives a
    variance, and Student's t is the mean of theirs, weighted by these variances (Cochran and Cox).
    """
    blocks = len(block_bytes)

    def block_variance(parts: Array) -> Array:
        """Return the variance of each row's sum over other texts, as for a ratio estimate."""
        expected = parts.sum(-1, keepdims=True) * block_bytes / block_bytes.sum()
        variance: Array = np.square(parts - expected).sum(-1) * blocks / max(1, blocks - 1)
        return variance

    samples = [ours - theirs] if is_paired else [ours, theirs]
    deviations = np.concatenate([sample - sample.mean(0) for sample in samples])
    seed_freedom = len(deviations) - len(samples)
    # This turns a sum of squares over the seeds into the variance of the difference of the means.
    scale = sum(1 / len(sample) for sample in samples) / max(1, seed_freedom)
    of_seeds = scale * np.square(deviations.sum(1)).sum()
    # What a seed does to single blocks shows in both variances, and must count only once.
    counted_twice = scale * block_variance(deviations).sum()
    of_text = max(0.0, float(block_variance(ours.mean(0) - theirs.mean(0)) - counted_twice))

    variance = of_seeds + of_text
    if not variance:
        return 0.0
    t = (of_seeds * student_t(seed_freedom) + of_text * student_t(blocks - 1)) / variance
    return float(t * math.sqrt(variance))


def student_t(freedom: int) -> float:
    """Return the standard errors that a 95% interval reaches to each side."""
    from scipy.special import stdtrit  # scipy.stats takes a second to import

    return float(stdtrit(max(1, freedom), (1 + CONFIDENCE) / 2))


def _by_seed(row: Row) -> dict[str, Entry]:
    """Return the row's finished runs, in the order of their seeds."""
    done = {str(run.values.get("seed")): run for run in row.entries if run.val_bpb is not None}
    return dict(sorted(done.items()))


def _parts(run: Entry) -> Array:
    """Return each block's part of the run's score, in bits per byte."""
    nats = np.array(run.block_nats)
    parts: Array = nats * (run.val_bpb or 0) / nats.sum()
    return parts

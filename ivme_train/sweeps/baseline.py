"""Gives each setting a verdict against a baseline, with both sides at their own best rate."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from ivme_train.errors import InputError, suggest
from ivme_train.runs.entries import Entry
from ivme_train.runs.ranking import Row, by_validation_text, rank
from ivme_train.runs.sweep_index import cell
from ivme_train.sweeps.axes import Values, grouped, is_length, is_number, is_rate, is_size
from ivme_train.sweeps.comparison import Difference, Verdict, compare, difference_fields


@dataclass(frozen=True)
class Comparison:
    """One setting against the baseline, at one model size and one length."""

    row: Row
    baseline: Row
    verdict: Verdict
    difference: Difference | None  # None if one side diverged at every rate
    notes: list[str]  # sentences about the setting
    baseline_notes: list[str]
    # The share of the baseline's tokens and seconds that the setting saves on its way to the same
    # loss. They are negative if it needs more, and None unless there are several lengths.
    tokens_saved: float | None
    time_saved: float | None

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison as `report --json` prints it."""
        difference = self.difference
        caveats = [difference.caveat] if difference and difference.caveat else []
        return {
            "values": self.row.values,
            "baseline": self.baseline.values,
            **difference_fields(difference),
            "verdict": self.verdict,
            "seeds": len(self.row.scores),
            "tokens_saved": self.tokens_saved,
            "time_saved": self.time_saved,
            "notes": [*self.notes, *(f"The baseline: {n}" for n in self.baseline_notes), *caveats],
        }


def parse_baseline(words: Sequence[str]) -> dict[str, str]:
    """Return the values that these KEY=VALUE words name, by key."""
    named: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lstrip("+")
        if not (key and equals and value):
            raise InputError(f"--baseline takes KEY=VALUE, such as optim=muon_tuned, not {word!r}.")
        if key == "seed":
            raise InputError("Seeds are averaged, so none can be the baseline. Name a setting.")
        if named.setdefault(key, value) != value:
            raise InputError(f"--baseline gives {key} two values. Give it one.")
    return named


def compare_with_baseline(entries: list[Entry], named: dict[str, str]) -> list[Comparison]:
    """Return a comparison for each setting other than the baseline, which has the `named` values.

    A setting is taken at the best of its rates, except for a rate that the baseline names.
    """
    entries = [entry for entry in entries if not entry.is_trial]
    _refuse_unknown(entries, named)
    comparisons = []
    for same_text in by_validation_text(entries):
        comparisons += _compare_rows(rank(same_text), named)
    if not comparisons:
        raise InputError(
            f"No finished run can be compared with {_typed(named)}. That needs a finished run of "
            "the baseline and one of another setting, with the same validation text, model size "
            "and length."
        )
    return comparisons


def _compare_rows(rows: list[Row], named: dict[str, str]) -> list[Comparison]:
    """Compare the settings that were scored on one text. `rows` are best first."""

    def is_tuned(key: str) -> bool:
        return is_rate(key) and key not in named

    def is_condition(key: str) -> bool:
        """Return whether two settings must agree in this key for their scores to compare."""
        return any(kind(key) and not any(map(kind, named)) for kind in (is_size, is_length))

    # Each setting is its best row, with the rows of all its rates. Unfinished ones have no say.
    ended = [row for row in rows if row.scores or row.diverged]
    settings = [(own[0], own) for own in grouped(ended, is_tuned)]
    baselines = [(row, own) for row, own in settings if _has_values(row.entries[0], named)]
    lengths = grouped([row for row, _ in settings], lambda key: is_tuned(key) or is_length(key))

    def other_keys(row: Row, baseline: Row) -> list[str]:
        """Return the keys in which a setting differs from a baseline, beside those it names."""
        keys = (key for key in row.values if key not in ("run", *named) and not is_tuned(key))
        return [key for key in keys if row.values[key] != baseline.values[key]]

    def distance(row: Row, baseline: Row) -> tuple[int, int]:
        keys = other_keys(row, baseline)
        return sum(map(is_condition, keys)), len(keys)

    def curve(row: Row) -> list[Row]:
        """Return the rows of this setting at each of its lengths."""
        return next(group for group in lengths if any(row is member for member in group))

    comparisons = []
    for row, rates in settings:
        if not baselines or _has_values(row.entries[0], named):
            continue
        baseline, baseline_rates = min(baselines, key=lambda each: distance(row, each[0]))
        unequal = list(filter(is_condition, other_keys(row, baseline)))
        job = row.entries[0].job
        if job and job.values.keys() & unequal:  # The baseline has not run at this size or length.
            continue
        if not (row.scores or baseline.scores):
            continue

        notes = _notes(rates, is_tuned)
        baseline_notes = _notes(baseline_rates, is_tuned)
        if unequal:
            notes.append(f"It also differs from the baseline in {', '.join(unequal)}.")
        difference = compare(row, baseline)
        verdict: Verdict = "better" if row.scores else "worse"
        saved: list[float | None] = [None, None]
        if difference:
            verdict = difference.verdict
        if difference and not any(map(is_length, named)):
            curves = curve(row), curve(baseline)
            saved = [_saved(row, baseline, *curves, cost) for cost in (_tokens, _seconds)]
        comparisons.append(
            Comparison(row, baseline, verdict, difference, notes, baseline_notes, *saved)
        )
    return sorted(comparisons, key=_order)


def _order(comparison: Comparison) -> tuple[float, float, float]:
    """Order comparisons by model size, then by length, and then best first."""
    run = comparison.baseline.entries[0]
    difference = comparison.difference.mean if comparison.difference else math.inf
    return run.params or 0, run.tokens or 0, difference


def _notes(rows: list[Row], is_tuned: Callable[[str], bool]) -> list[str]:
    """Say if a setting diverged, or its best rate is the lowest or the highest of these rows."""
    notes = []
    if rows[0].diverged:
        notes.append("It diverged with some seeds." if rows[0].scores else "It diverged.")
    for key, best in rows[0].values.items() if rows[0].scores else ():
        tried = {row.values[key] for row in rows}
        if not (is_tuned(key) and len(tried) > 1 and all(map(is_number, tried))):
            continue
        if best in (min(tried), max(tried)):
            side = "lower" if best == min(tried) else "higher"
            notes.append(
                f"Its best {key}, {best:g}, is at the edge of the range. Add {side} values."
            )
    return notes


def _saved(
    row: Row, baseline: Row, ours: list[Row], theirs: list[Row], cost: Callable[[Row], float]
) -> float | None:
    """Return the share of the baseline's cost that a setting saves on its way to the same loss.

    That loss is the worse of the two rows' scores, or else the better one. Nothing is extrapolated,
    so the result is None if the lengths of one side do not span it.
    """
    for loss in sorted([*filter(None, (row.mean, baseline.mean))], reverse=True):
        needed, baseline_needs = _cost_of(loss, ours, cost), _cost_of(loss, theirs, cost)
        if needed and baseline_needs and min(len(ours), len(theirs)) > 1:
            return 1 - needed / baseline_needs
    return None


def _cost_of(loss: float, lengths: list[Row], cost: Callable[[Row], float]) -> float | None:
    """Return the cost of a run that ends at this loss, interpolated between a setting's lengths."""
    losses: list[float] = []
    log_costs = []
    for row in sorted(lengths, key=_tokens):
        # A longer run that is no better, as after overfitting, is no way to reach a loss.
        if row.mean is not None and cost(row) > 0 and row.mean < min(losses, default=math.inf):
            losses.append(row.mean)
            log_costs.append(math.log(cost(row)))
    if not (losses and losses[-1] <= loss <= losses[0]):
        return None
    return math.exp(np.interp(loss, losses[::-1], log_costs[::-1]))


def _tokens(row: Row) -> float:
    return fmean([run.tokens or 0 for run in row.entries if run.val_bpb is not None] or [0])


def _seconds(row: Row) -> float:
    done = [run for run in row.entries if run.val_bpb is not None]
    return fmean([run.summary.get("train_seconds", 0) for run in done] or [0])


def _known_values(run: Entry, key: str) -> list[Any]:
    """Return a run's value of a key as it was swept, as it was typed and as it was saved."""
    places: list[Values] = [run.values, run.job.typed if run.job else {}]
    places.append(run.spec.flat if run.spec else {})
    return [place[key] for place in places if key in place]


def _has_values(run: Entry, named: dict[str, str]) -> bool:
    return all(
        _spelling(value) in map(_spelling, _known_values(run, key)) for key, value in named.items()
    )


def _spelling(value: Any) -> float | str:
    """Return one form for the ways to write a value, such as 1e-3 and 0.001, or true and True."""
    text = "".join(letter for letter in str(cell(value)) if letter not in " '\"[]()")
    try:
        return float(text)
    except ValueError:
        lower = re.sub(r"\b(True|False)\b", lambda word: word[0].lower(), text)
        return "null" if lower == "None" else lower


def _refuse_unknown(entries: list[Entry], named: dict[str, str]) -> None:
    """Raise unless some run has the baseline's values, and say what the runs have."""
    for key, value in named.items():
        found = [values[0] for run in entries if (values := _known_values(run, key))]
        if not found:
            keys = dict.fromkeys(k for run in entries for k in run.values if k != "seed")
            advice = suggest(key, keys) if keys else "They do not differ in any setting."
            raise InputError(f"--baseline names {key}, which these runs do not record. {advice}")
        if not any(_has_values(run, {key: value}) for run in entries):
            options = dict.fromkeys(str(cell(each)) for each in found)
            raise InputError(f"No run has {key}={value}. Choose from: {', '.join(options)}.")
    if not any(_has_values(run, named) for run in entries):
        raise InputError(f"No run has all of {_typed(named)}. Add that run, or name fewer keys.")


def _typed(named: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in named.items())

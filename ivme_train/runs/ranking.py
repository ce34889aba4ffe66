"""Ranks runs by validation bits per byte."""

from __future__ import annotations

import math
import os
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import user_path
from ivme_train.runs.entries import Entry, read_entries
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.sweep_index import is_search, is_sweep
from ivme_train.text import command_line

NOISE = 0.005  # bits per byte, between seeds


@dataclass(frozen=True)
class Row:
    """Runs that differ only in their seed, best first."""

    values: dict[str, Any]
    entries: list[Entry]

    @property
    def label(self) -> str:
        first = self.entries[0]
        if len(self.entries) == 1:
            return first.label
        swept = first.job.values.items() if first.job else ()
        settings = ", ".join(f"{key}={value}" for key, value in swept if key != "seed")
        name = ": ".join(filter(None, [self.values.get("run"), settings]))
        return f"{name} ({len(self.entries)} seeds)" if name else f"{len(self.entries)} seeds"

    @property
    def scores(self) -> list[float]:
        return [entry.val_bpb for entry in self.entries if entry.val_bpb is not None]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def standard_error(self) -> float | None:
        """Seeds do not shrink it, because all of them are scored on the same text."""
        return max(filter(None, (entry.standard_error for entry in self.entries)), default=None)

    @property
    def diverged(self) -> bool:
        return any(entry.status == "diverged" for entry in self.entries)

    @property
    def status(self) -> str:
        counts = Counter(entry.status for entry in self.entries)
        if len(self.entries) == 1:
            return self.entries[0].status
        return ", ".join(f"{count} {status}" for status, count in counts.items())


def best_first(entries: list[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: math.inf if entry.val_bpb is None else entry.val_bpb)


def by_validation_text(entries: list[Entry]) -> list[list[Entry]]:
    """Only runs that were scored on the same text compare. Older ones recorded just its size."""
    facts = [entry.summary.get("data", {}) for entry in entries]
    texts = [(str(data.get("val_bytes", "")), str(data.get("val_digest", ""))) for data in facts]
    digests = {size: digest for size, digest in texts if digest}
    groups = defaultdict(list)
    first = next((text for text in texts if text[0]), ("", ""))
    for entry, text in zip(entries, texts, strict=True):
        size, digest = text if text[0] else first
        groups[size, digest or digests.get(size)].append(entry)
    return list(groups.values())


def rank(entries: list[Entry]) -> list[Row]:
    """By the mean over seeds. Settings that diverged with any seed come after all that did not."""
    alike, repeats = defaultdict(list), Counter[Any]()
    for entry in entries:
        settings = tuple(item for item in entry.values.items() if item[0] not in ("seed", "run"))
        # Two runs with one seed say nothing about the noise, so each gets a row of its own.
        repeats[settings, entry.values.get("seed")] += 1
        alike[settings, repeats[settings, entry.values.get("seed")]].append(entry)
    rows = []
    for (settings, _), members in alike.items():
        names = dict.fromkeys(entry.values["run"] for entry in members if "run" in entry.values)
        named = {"run": ", ".join(names)} if names else {}
        rows.append(Row(named | dict(settings), best_first(members)))
    return sorted(rows, key=lambda row: (row.mean is None, row.diverged, row.mean or 0))


def seed_noise(rows: list[Row]) -> tuple[float, int]:
    """The pooled deviation between seeds, and its degrees of freedom: 0 if none were swept."""
    seeded = [row.scores for row in rows if len(row.scores) > 1]
    freedom = sum(len(scores) - 1 for scores in seeded)
    squares = sum(statistics.pvariance(scores) * len(scores) for scores in seeded)
    return math.sqrt(squares / freedom) if freedom else NOISE, freedom


def is_tie(one: Row, other: Row, noise: tuple[float, int]) -> bool:
    """Whether another seed could well reverse their order."""
    if one.mean is None or other.mean is None or one.diverged != other.diverged:
        return False
    margin, freedom = noise
    if freedom:  # about Student's t at 95%
        margin *= (2 + 4 / freedom) * math.sqrt(1 / len(one.scores) + 1 / len(other.scores))
    return abs(one.mean - other.mean) <= margin


def is_within_standard_error(one: Row, other: Row) -> bool:
    """Whether the validation text is too small to confirm the difference between two scores.

    Runs that are scored on one text find the same passages hard, so their errors mostly cancel.
    At a correlation of 7/8, one standard error of a score is two of the difference.
    """
    if one.mean is None or other.mean is None or one.diverged != other.diverged:
        return False
    return abs(one.mean - other.mean) < max(one.standard_error or 0, other.standard_error or 0)


def winners(entries: list[Entry]) -> list[Entry]:
    """The best finished run on each validation text. A search's short trials never count."""
    if entries and entries[0].in_search:
        entries = [entry for entry in entries if entry.is_winner]
    best = (rank(group)[0].entries[0] for group in by_validation_text(entries))
    return [entry for entry in best if entry.val_bpb is not None]


def run_or_best_job(path: str | os.PathLike[str], listener: Listener) -> RunFolder:
    folder = user_path(path)
    if not is_sweep(folder):
        return RunFolder(folder)
    entries = read_entries([folder])
    best = winners(entries)
    if not best and any(entry.is_winner and entry.status == "diverged" for entry in entries):
        raise InputError(
            f"The winner of the search {folder} diverged, so there is no model. Train again with "
            "lower rates, starting from the overrides under best in its sweep.json."
        )
    if not best and is_search(folder):
        raise InputError(f"This search has no winner yet. Run: {RunFolder(folder).resume_command}")
    if not best:
        raise InputError(f"No job of the sweep {folder} is done. Name one job's folder instead.")
    if len(best) > 1:
        raise InputError(
            f"The jobs of {folder} were scored on different validation texts, so none is the best. "
            "Name one. These lead on their own text:"
            + "".join(f"\n  {command_line(entry.folder.path)}" for entry in best)
        )
    listener.notice(f"Using the sweep's best job, {best[0].folder.path.relative_to(folder)}.")
    return best[0].folder

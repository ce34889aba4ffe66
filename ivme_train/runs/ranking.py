"""Ranks runs by validation bits per byte, and finds the run that a sweep's folder stands for."""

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


@dataclass(frozen=True)
class Row:
    """One setting in a ranking: the runs that differ only in their seed, best first."""

    values: dict[str, Any]
    entries: list[Entry]

    @property
    def label(self) -> str:
        """The setting's name in a legend."""
        first = self.entries[0]
        if len(self.entries) == 1:
            return first.label
        swept = [key for key in first.job.values if key in self.values] if first.job else ()
        settings = ", ".join(f"{key}={self.values[key]}" for key in swept)
        name = ": ".join(filter(None, [self.values.get("run"), settings]))
        return f"{name} ({len(self.entries)} seeds)" if name else f"{len(self.entries)} seeds"

    @property
    def scores(self) -> list[float]:
        """The score of each seed that is done."""
        return [entry.val_bpb for entry in self.entries if entry.val_bpb is not None]

    @property
    def mean(self) -> float | None:
        """The mean score, or None if no seed is done."""
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def diverged(self) -> bool:
        """Whether any seed diverged."""
        return any(entry.status == "diverged" for entry in self.entries)

    @property
    def status(self) -> str:
        """The status of a lone run, or a count such as "2 done, 1 diverged"."""
        counts = Counter(entry.status for entry in self.entries)
        if len(self.entries) == 1:
            return self.entries[0].status
        return ", ".join(f"{count} {status}" for status, count in counts.items())


def best_first(entries: list[Entry]) -> list[Entry]:
    """Return the entries by their score, with those that have none last."""
    return sorted(entries, key=lambda entry: math.inf if entry.val_bpb is None else entry.val_bpb)


def by_validation_text(entries: list[Entry]) -> list[list[Entry]]:
    """Group the runs by the text that they were scored on, since only those of one text compare.

    Two runs share a text if its digest is equal, or the fingerprint of all their tokens. A run
    without a summary has no score yet, and joins the first group.
    """
    group_of: dict[str, int] = {}  # by digest and by fingerprint
    for entry in entries:
        marks = _text_marks(entry)
        joined = {group_of[mark] for mark in marks if mark in group_of}
        number = min(joined, default=len(group_of))
        if len(joined) > 1:
            group_of = {mark: number if n in joined else n for mark, n in group_of.items()}
        group_of |= dict.fromkeys(marks, number)
    groups = defaultdict(list)
    for entry in entries:
        marks = _text_marks(entry)
        groups[group_of[marks[0]] if marks else 0].append(entry)
    return list(groups.values())


def _text_marks(entry: Entry) -> list[str]:
    data = entry.summary.get("data")
    return [str(data["val_digest"]), data["fingerprint"]] if data else []


def rank(entries: list[Entry]) -> list[Row]:
    """Return a row for each setting, ordered by its mean over seeds.

    Settings that diverged with any seed come after all that did not, and a search's short trials
    come after its full-length runs.
    """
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

    def place(row: Row) -> tuple[bool, bool, bool, float]:
        return row.mean is None, row.entries[0].is_trial, row.diverged, row.mean or 0

    return sorted(rows, key=place)


def winners(entries: list[Entry]) -> list[Entry]:
    """Return the best finished run on each validation text. A search's trials never count."""
    entries = [entry for entry in entries if not entry.is_trial]
    best = (rank(group)[0].entries[0] for group in by_validation_text(entries))
    return [entry for entry in best if entry.val_bpb is not None]


def run_or_best_job(path: str | os.PathLike[str], listener: Listener) -> RunFolder:
    """Return the run at `path`, or the best job if `path` holds a sweep or a search."""
    folder = user_path(path)
    if not is_sweep(folder):
        return RunFolder(folder)
    entries = read_entries([folder])
    best = winners(entries)
    full_length = [entry for entry in entries if not entry.is_trial]
    if not best and is_search(folder) and any(entry.status == "diverged" for entry in full_length):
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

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
from ivme_train.runs.sweep_index import is_sweep


@dataclass(frozen=True)
class Row:
    """Runs that differ only in their seed, best first."""

    values: dict[str, Any]
    entries: list[Entry]

    @property
    def scores(self) -> list[float]:
        return [entry.val_bpb for entry in self.entries if entry.val_bpb is not None]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def status(self) -> str:
        counts = Counter(entry.status for entry in self.entries)
        if len(self.entries) == 1:
            return self.entries[0].status
        return ", ".join(f"{count} {status}" for status, count in counts.items())


def best_first(entries: list[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: math.inf if entry.val_bpb is None else entry.val_bpb)


def rank(entries: list[Entry]) -> list[Row]:
    """By the mean over seeds. Settings that diverged with any seed come after all that did not."""
    alike = defaultdict(list)
    for entry in best_first(entries):
        settings = (i for i in entry.values.items() if i[0] != "seed" or "run" in entry.values)
        alike[tuple(settings)].append(entry)

    def badness(row: Row) -> tuple[bool, bool, float]:
        return row.mean is None, any(e.status == "diverged" for e in row.entries), row.mean or 0

    return sorted((Row(dict(values), members) for values, members in alike.items()), key=badness)


def run_or_best_job(path: str | os.PathLike[str], listener: Listener) -> RunFolder:
    folder = user_path(path)
    if not is_sweep(folder):
        return RunFolder(folder)
    best = rank(read_entries([folder]))[0].entries[0]
    if best.val_bpb is None:
        raise InputError(f"No job of the sweep {folder} is done. Name one job's folder instead.")
    listener.notice(f"Using the sweep's best job, {best.folder.path.relative_to(folder)}.")
    return best.folder

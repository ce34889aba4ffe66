"""Finds the runs to compare, and what tells them apart."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ivme_train.config.identity import role, varying_keys
from ivme_train.config.roles import Role
from ivme_train.config.run import RunSpec
from ivme_train.errors import InputError
from ivme_train.runs.claim import is_claimed
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.records import Summary
from ivme_train.runs.sweep_index import (
    TRIAL,
    SavedJob,
    cell,
    is_search,
    is_sweep,
    read_jobs,
    status_of,
)


@dataclass(frozen=True)
class Entry:
    """One run as a report sees it. `sweep` and `job` are set if it belongs to a sweep."""

    folder: RunFolder
    values: dict[str, Any]  # The settings that tell this run from the others, by key.
    status: str
    summary: Summary
    spec: RunSpec | None = None
    label: str = ""
    sweep: Path | None = None
    job: SavedJob | None = None

    @property
    def val_bpb(self) -> float | None:
        """The final score, or None unless the run is done."""
        return self.summary.get("val_bpb") if self.status == "done" else None

    @property
    def tokens(self) -> int | None:
        """The number of tokens that the run has trained on."""
        steps = self.summary.get("steps")
        return steps * self.spec.step_tokens if steps and self.spec else None

    @property
    def standard_error(self) -> float | None:
        """The standard error of `val_bpb` that comes from the size of the validation text."""
        error = self.summary.get("val_bpb_stderr")
        return error if self.val_bpb is not None and isinstance(error, float) else None

    @property
    def in_search(self) -> bool:
        """Whether the run was trained by `tune`."""
        return bool(self.sweep and is_search(self.sweep))

    @property
    def is_trial(self) -> bool:
        """Whether this is one of a search's short trials."""
        return bool(self.job and self.job.dir.startswith(TRIAL)) and self.in_search


def read_entries(paths: Sequence[Path]) -> list[Entry]:
    """Return the runs in these folders, each of which is a run, a sweep or a folder of them.

    The jobs of a lone sweep are told apart by their swept values. Any other runs are told apart by
    their names and by every setting in which they differ.
    """
    entries = []
    for path in paths:
        found = list(_find(path, depth=2))
        if not found:
            raise InputError(f"There is no run or sweep in {path}. Check the path.")
        entries += found
    if len(paths) == 1 and is_sweep(paths[0]):
        return entries
    begun = list({entry.folder.path: entry for entry in entries if entry.spec}.values())
    if not begun:
        raise InputError(f"No run in {paths[0]} has begun, or has a config left. Check the path.")
    varying = varying_keys([entry.spec for entry in begun if entry.spec])
    swept = [key for entry in begun for key in entry.values]
    keys = dict.fromkeys([*swept, *(key for key in varying if role(key) != Role.FREE)])
    names = _short_names({entry.sweep or entry.folder.path for entry in begun})

    def described(entry: Entry) -> Entry:
        name = names[entry.sweep or entry.folder.path]
        known = (entry.job.typed if entry.job else {}) | (entry.spec.flat if entry.spec else {})
        values = {key: cell((known | entry.values).get(key, "-")) for key in keys}
        label = f"{name}: {entry.label}" if entry.values else name
        return dataclasses.replace(entry, values={"run": name} | values, label=label)

    return list(map(described, begun))


def _short_names(paths: set[Path]) -> dict[Path, str]:
    """Name each path by its last part, or by as much as it takes to tell the paths apart."""
    if len({path.name for path in paths}) == len(paths):
        return {path: path.name for path in paths}
    return {path: os.path.relpath(path, os.path.commonpath(paths)) for path in paths}


def _find(path: Path, depth: int) -> Iterator[Entry]:
    """Yield the runs at `path`, or else those up to `depth` folders below it."""
    if is_sweep(path):
        for job in {job.dir: job for job in read_jobs(path)}.values():
            yield _entry(job.folder, path, job)
    elif RunFolder(path).exists():
        yield _entry(RunFolder(path), None, None)
    elif depth:
        for child in sorted(path.glob("*/")):
            yield from _find(child, depth - 1)


def _entry(folder: RunFolder, sweep: Path | None, job: SavedJob | None) -> Entry:
    summary, values = folder.summary(), job.values if job else {}
    status = status_of(folder, job.error if job else None)
    if status != summary.get("status") and is_claimed(folder.path):
        status = "running"
    label = ", ".join(f"{key}={value}" for key, value in values.items()) or folder.path.name
    return Entry(folder, values, status, summary, folder.saved_spec(), label, sweep, job)

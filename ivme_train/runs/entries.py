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
    WINNER,
    SavedJob,
    cell,
    is_search,
    is_sweep,
    read_jobs,
    status_of,
)


@dataclass(frozen=True)
class Entry:
    folder: RunFolder
    values: dict[str, Any]
    status: str
    summary: Summary
    spec: RunSpec | None = None
    label: str = ""
    sweep: Path | None = None
    job: SavedJob | None = None

    @property
    def val_bpb(self) -> float | None:
        return self.summary.get("val_bpb") if self.status == "done" else None

    @property
    def tokens(self) -> int | None:
        steps = self.summary.get("steps")
        return steps * self.spec.step_tokens if steps and self.spec else None

    @property
    def standard_error(self) -> float | None:
        """Of val_bpb, from the size of the validation text. Older runs did not record it."""
        error = self.summary.get("val_bpb_stderr")
        return error if self.val_bpb is not None and isinstance(error, float) else None

    @property
    def in_search(self) -> bool:
        return bool(self.sweep and is_search(self.sweep))

    @property
    def is_winner(self) -> bool:
        """Whether it is the one job of a search that has the full length."""
        return bool(self.job and self.job.dir.startswith(f"{WINNER}-"))


def read_entries(paths: Sequence[Path]) -> list[Entry]:
    """One sweep's jobs are told apart by their overrides, any other runs by their configs too."""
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
    if len({path.name for path in paths}) == len(paths):
        return {path: path.name for path in paths}
    return {path: os.path.relpath(path, os.path.commonpath(paths)) for path in paths}


def _find(path: Path, depth: int) -> Iterator[Entry]:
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

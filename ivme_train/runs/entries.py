"""Finds the runs to compare, and what tells them apart."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ivme_train.config.identity import role, varying_keys
from ivme_train.config.roles import Role
from ivme_train.errors import InputError
from ivme_train.runs.claim import is_claimed
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.records import Summary
from ivme_train.runs.sweep_index import cell, is_sweep, read_jobs


@dataclass(frozen=True)
class Entry:
    folder: RunFolder
    values: dict[str, Any]
    status: str
    summary: Summary

    @property
    def val_bpb(self) -> float | None:
        return self.summary.get("val_bpb") if self.status == "done" else None

    @property
    def label(self) -> str:
        if "run" in self.values or not self.values:
            return self.folder.path.name
        return ", ".join(f"{key}={value}" for key, value in self.values.items())


def read_entries(paths: Sequence[Path]) -> list[Entry]:
    """One sweep's jobs are told apart by their overrides, any other runs by their configs."""
    entries = []
    for path in paths:
        found = list(_find(path, depth=2))
        if not found:
            raise InputError(f"There is no run or sweep in {path}. Check the path.")
        entries += found
    if len(paths) == 1 and is_sweep(paths[0]):
        return entries
    distinct = {entry.folder.path: entry for entry in entries}.values()
    described = [(entry, spec) for entry in distinct if (spec := entry.folder.saved_spec())]
    if not described:
        raise InputError(f"No run in {paths[0]} has begun, or has a config left. Check the path.")
    keys = [key for key in varying_keys([spec for _, spec in described]) if role(key) != Role.FREE]
    return [
        dataclasses.replace(
            entry,
            values={"run": entry.folder.path.name} | {k: cell(spec.flat.get(k)) for k in keys},
        )
        for entry, spec in described
    ]


def _find(path: Path, depth: int) -> Iterator[Entry]:
    if is_sweep(path):
        for job in {job.dir: job for job in read_jobs(path)}.values():
            yield _entry(RunFolder(path / job.dir), job.values, job.status)
    elif RunFolder(path).exists():
        yield _entry(RunFolder(path), {}, "stopped")
    elif depth:
        for child in sorted(path.glob("*/")):
            yield from _find(child, depth - 1)


def _entry(folder: RunFolder, values: dict[str, Any], listed_status: str) -> Entry:
    summary = folder.summary()
    if "status" in summary and (listed_status != "failed" or summary["status"] == "done"):
        status = summary["status"]
    elif is_claimed(folder.path):
        status = "running"
    else:
        begun = "stopped" if folder.exists() else "pending"
        status = listed_status if listed_status == "failed" else begun
    return Entry(folder, values, str(status), summary)

"""Finds the runs to compare, and what tells them apart."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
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

# A path from the root or a drive, which is a whole value or an item of a list or a mapping.
_ABSOLUTE = re.compile(r"""(?<![^\[{,:='"])(?:/(?!/)|[A-Za-z]:[\\/](?!/)|\\\\)[^,\]}'"]+""")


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
    def params(self) -> int | None:
        """The number of the model's parameters, or None if the run has no summary."""
        params = self.summary.get("params")
        return params if isinstance(params, int) else None

    @property
    def flops(self) -> float | None:
        """The arithmetic of the run's steps so far, forward and backward."""
        if not (self.spec and self.tokens and self.params):
            return None
        if self.spec.model._target_:  # Counting would run code that may be a stranger's.
            return 6.0 * self.params * self.tokens
        from ivme_train.model.size import flops_per_token  # which imports torch

        return float(flops_per_token(self.spec.model, self.spec.seq_len) * self.tokens)

    @property
    def block_nats(self) -> list[float]:
        """The final loss of each block of the validation text. Empty if the run kept none."""
        nats = list((self.summary.get("val_blocks") or {}).get("nats", ()))
        return nats if None not in nats and len(nats) == len(self.block_bytes) else []

    @property
    def block_bytes(self) -> list[float]:
        """The size of each of those blocks."""
        return list((self.summary.get("val_blocks") or {}).get("bytes", ()))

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
        return _without_folders(entries)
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

    return _without_folders(list(map(described, begun)))


def short_paths(texts: Iterable[object]) -> Callable[[str], str]:
    """Return a function that cuts each absolute path in these texts down to its last parts.

    Reports are passed on, and a path names its owner's folders. A path keeps as many parts as tell
    it from the others.
    """
    found = {path for text in texts if isinstance(text, str) for path in _ABSOLUTE.findall(text)}
    parts = {path: PureWindowsPath(path).parts[1:] for path in found}  # It splits at / too.

    def shortened(match: re.Match[str]) -> str:
        own = parts.get(match[0]) or PureWindowsPath(match[0]).parts[1:]
        count = 1
        while count < len(own) and any(
            o != own and o[-count:] == own[-count:] for o in parts.values()
        ):
            count += 1
        return "/".join(own[-count:])

    return lambda text: _ABSOLUTE.sub(shortened, text)


def _without_folders(entries: list[Entry]) -> list[Entry]:
    """Return the entries with no absolute path in their values and labels."""
    shorten = short_paths(value for entry in entries for value in entry.values.values())

    def shortened(entry: Entry) -> Entry:
        values = {k: shorten(v) if isinstance(v, str) else v for k, v in entry.values.items()}
        return dataclasses.replace(entry, values=values, label=shorten(entry.label))

    return list(map(shortened, entries))


def _short_names(paths: set[Path]) -> dict[Path, str]:
    """Name each path by its last part, or by as much as it takes to tell the paths apart."""
    shorten = short_paths(map(str, paths))
    return {path: shorten(str(path)) for path in paths}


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

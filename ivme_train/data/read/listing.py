"""Turns the paths that a user names into a list of files."""

from __future__ import annotations

import glob
import os
import sysconfig
import time
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ivme_train.config.data import DataConfig
from ivme_train.data.read import gitignore, hub, layout, screening
from ivme_train.data.read.containers import data_suffix
from ivme_train.data.read.splits import Split, find_splits
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import absolute_pattern

# Tests, third-party packages, and generated tables or files that differ between installations.
NOT_STANDARD_SOURCE = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings"}
# Files for any other key, such as those that `eval` and `score` are given, are read in full.
WANTED_SPLITS: dict[str, Split] = {"data.path": "train", "data.val_path": "val"}
SPLIT_REASONS: dict[Split, str] = {
    "train": "files of the training split",
    "val": "files of the validation split",
    "test": "files of the test split",
}


class SourceFile(Protocol):
    """A file on this machine or on the Hub."""

    @property
    def name(self) -> str:
        """The file's absolute path or address."""

    @property
    def named_by_user(self) -> bool:
        """Whether the user named this very file, and not a folder or glob that holds it."""

    @property
    def size(self) -> int:
        """The file's size in bytes."""

    def version(self) -> str:
        """Return a string that changes whenever the content does."""

    def is_downloaded(self) -> bool:
        """Return whether `fetch` needs no network."""

    def fetch(self) -> Path:
        """Return the path of the content on this machine."""


@dataclass(frozen=True)
class LocalFile:
    """A `SourceFile` on this machine."""

    name: str
    named_by_user: bool = False

    @property
    def size(self) -> int:
        return os.path.getsize(self.name)

    def version(self) -> str:
        # Unlike the modification time, the change time cannot be set back. Its clock moves in
        # ticks, though, so wait until another edit could no longer land on the same tick.
        stat = os.stat(self.name)
        tick = 2.0 if stat.st_ctime_ns % 10**9 == 0 else 0.02
        if 0 <= time.time() - stat.st_ctime < tick:
            time.sleep(tick)
        return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"

    def is_downloaded(self) -> bool:
        return True

    def fetch(self) -> Path:
        return Path(self.name)


@dataclass
class Listing:
    """The files to read, in order, and the names of those that are left out, by the reason."""

    files: list[SourceFile] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    validation: list[SourceFile] = field(default_factory=list)  # the data set's own split
    wanted_split: Split | None = None  # to take from archives and from records of several splits

    def notes(self) -> list[str]:
        """Return a line for each reason, with the count and the first of the files."""
        return [
            f"Skipped {reason}: {len(names):,} (first: {names[0]})."
            for reason, names in self.skipped.items()
        ]

    def leave_out(self, names: Collection[str], reason: str) -> None:
        """Skip the files with these names, unless that would leave none."""
        kept = [file for file in self.files if file.name not in names]
        if kept and len(kept) < len(self.files):
            self.skipped[reason] += [file.name for file in self.files if file.name in names]
            self.files = kept


def list_files(
    patterns: Sequence[str], key: str, config: DataConfig, listener: Listener
) -> Listing:
    """List the files to read for a setting such as data.path, which `key` names.

    The patterns keep their order, the files of each are sorted, and no file comes twice.
    """
    listing = Listing(wanted_split=WANTED_SPLITS.get(key))
    seen: set[str] = set()
    for pattern in patterns:
        found: Mapping[str, SourceFile]
        ignored: set[str] = set()
        if pattern.startswith(hub.PREFIX):
            found = hub.list_files(pattern, config, listener)
        else:
            found = find_local_files(pattern, key, listing)
            if config.format != "tokens":  # No one keeps token files in git.
                ignored = _ignored_by_git(absolute_pattern(pattern), found)
        unnamed = [path for path, file in found.items() if not file.named_by_user]
        reasons = reasons_to_skip(unnamed, ignored, listing.wanted_split, config)
        for path in in_order(found):
            file = found[path]
            reason = "files named twice" if file.name in seen else reasons.get(path)
            if reason is None:
                listing.files.append(file)
                seen.add(file.name)
            elif reason == SPLIT_REASONS["val"] and not config.val_path:
                listing.validation.append(file)
            else:
                listing.skipped[reason].append(file.name)
    # A file that one pattern passed over is read after all if another names it.
    listing.validation = list(dict.fromkeys(f for f in listing.validation if f.name not in seen))
    for reason, names in list(listing.skipped.items()):
        if reason != "files named twice":
            names[:] = [name for name in names if name not in seen]
        if not names:
            del listing.skipped[reason]
    return listing


def reasons_to_skip(
    paths: Collection[str], ignored: Collection[str], wanted_split: Split | None, config: DataConfig
) -> dict[str, str]:
    """Return why each file of a folder, an archive or a Hub dataset is left out, if it is."""
    reasons = dict.fromkeys(ignored, "files that .gitignore excludes")
    reasons |= {path: "files named as secrets" for path in paths if screening.has_secret_name(path)}
    kept = [path for path in paths if path not in reasons]
    if config.format != "text":
        reasons |= dict.fromkeys(layout.notes_among(kept), "notes beside the data")
    if wanted_split:
        candidates = [path for path in kept if _may_be_in_split(path, config)]
        reasons |= _other_splits(candidates, wanted_split)
    return reasons


def _may_be_in_split(path: str, config: DataConfig) -> bool:
    """Return whether a file holds what is read: tokens under data.format=tokens, or else text."""
    is_shard = data_suffix(path) in layout.SHARD_SUFFIXES
    if config.format == "tokens":
        return is_shard
    is_description = layout.is_note(path) or os.path.basename(path) == "state.json"
    return not (is_shard or is_description or layout.has_non_text_name(path))


def _other_splits(paths: Collection[str], wanted: Split) -> dict[str, str]:
    """Return the files that are not in the wanted split, with the reason."""
    splits = find_splits(paths)
    present = {splits.get(path) for path in paths}
    if len(present) == 1:  # The user has chosen one split, or there are none.
        return {}
    if wanted == "val" and "val" not in present:
        wanted = "test" if "test" in present else "train"
    return {path: SPLIT_REASONS[split] for path, split in splits.items() if split != wanted}


def _ignored_by_git(pattern: str, found: Mapping[str, SourceFile]) -> set[str]:
    """Return the paths that git would ignore, seen from the folder that the pattern names."""
    if os.path.isfile(pattern) or not found:
        return set()
    root = Path(pattern)
    if not root.is_dir():  # A glob names the folder above its first wildcard.
        first = Path(next(iter(found.values())).name)
        literal = (path for path in first.parents if root.is_relative_to(glob.escape(str(path))))
        root = next(literal)
    ignored = gitignore.ignored_on_disk(root, [file.name for file in found.values()])
    return {path for path, file in found.items() if file.name in ignored}


def in_order(paths: Iterable[str]) -> list[str]:
    """Sort paths in the same way on every system. macOS may store accents decomposed."""
    return sorted(paths, key=lambda path: unicodedata.normalize("NFC", path))


def find_local_files(pattern: str, key: str, listing: Listing) -> dict[str, LocalFile]:
    """Return the files of a path or glob, by their paths below their common folder.

    Hidden files and run folders are passed over, and added to `listing.skipped`.
    """
    try:
        files = _expand(absolute_pattern(pattern), key, listing)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not files:
        return {}
    common = os.path.commonpath([os.path.dirname(file.name) for file in files])
    return {os.path.relpath(file.name, common): file for file in files}


def standard_library() -> Listing:
    """List the source of Python's standard library, which is real text that every machine has."""
    names = []
    for folder, subfolders, files in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = [
            name for name in subfolders if name.isidentifier() and name not in NOT_STANDARD_SOURCE
        ]
        names += [
            os.path.join(folder, name)
            for name in files
            if name.endswith(".py") and not name.startswith(("_sysconfigdata", "sitecustomize"))
        ]
    return Listing([LocalFile(name) for name in sorted(names)])


def _expand(pattern: str, key: str, listing: Listing) -> list[LocalFile]:
    if os.path.isfile(pattern):
        return [LocalFile(pattern, named_by_user=True)]
    if os.path.isfile(os.path.join(pattern, layout.MANIFEST)):
        raise InputError(
            f"{key}: {pattern} holds prepared tokens, not text. Name text here, or train on that "
            "folder alone."
        )
    if os.path.isdir(pattern):
        return list(_walk(Path(pattern), listing, set()))
    if os.path.exists(pattern):
        raise InputError(f"{key}: {pattern} is a pipe or device. Save the text to a file first.")
    matches = sorted(glob.glob(pattern, recursive=True))
    if not matches:
        raise InputError(f"{key}: there is no file or folder at {pattern}. Check the path.")
    return _walk_matches([Path(match) for match in matches], Path(pattern), listing)


def _walk_matches(matches: list[Path], pattern: Path, listing: Listing) -> list[LocalFile]:
    """Return the files in a glob's matches, except those in a run that a wildcard led into."""
    reached = {path for match in matches for path in (match, *match.parents)}
    runs = {path for path in reached - set(pattern.parents) if _is_output_folder(path)}
    visited: set[Path] = set()
    files: list[LocalFile] = []
    for match in matches:
        if runs.isdisjoint((match, *match.parents)):
            files += _walk(match, listing, visited)
    for run in sorted({str(run) for run in runs} - set(listing.skipped.get("run folders", ()))):
        listing.skipped["run folders"].append(run)
    return files


def _walk(path: Path, listing: Listing, visited: set[Path]) -> Iterator[LocalFile]:
    """Yield the files at or below a path. `visited` stops a loop of links."""
    if path.is_file():
        yield LocalFile(str(path))
    elif not path.is_dir():
        listing.skipped["broken links or special files"].append(str(path))
    elif path.resolve() not in visited:
        visited.add(path.resolve())
        for child in sorted(path.iterdir()):
            if layout.is_hidden(child.name):
                listing.skipped["hidden files or folders"].append(str(child))
            elif _is_output_folder(child):
                listing.skipped["run folders"].append(str(child))
            else:
                yield from _walk(child, listing, visited)


def _is_output_folder(path: Path) -> bool:
    """Return whether a folder holds a run, a sweep or prepared data, whose files are no text."""
    run_files = ("checkpoints", "config.yaml", "tokenizer.json", "metrics.jsonl")
    present = {name for name in run_files if (path / name).exists()}
    # A run is known even if it has lost one of its files.
    is_run = len(present) >= 3 or {"checkpoints", "config.yaml"} <= present
    has_report = (path / "leaderboard.csv").exists() and (path / "report.html").exists()
    has_index = (path / "sweep.json").is_file() or (path / layout.MANIFEST).is_file()
    return is_run or has_report or has_index

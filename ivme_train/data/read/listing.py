"""From the paths that a user names to a list of files."""

from __future__ import annotations

import glob
import os
import sysconfig
import time
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ivme_train.config.data import DataConfig
from ivme_train.data.read import hub, layout
from ivme_train.errors import InputError
from ivme_train.events import Listener

# Tests, third-party packages, and generated tables or files that differ between installations.
NOT_STANDARD_SOURCE = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings"}


class SourceFile(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def named_by_user(self) -> bool: ...

    def version(self) -> str:
        """Changes whenever the content does."""

    def fetch(self) -> Path: ...


@dataclass(frozen=True)
class LocalFile:
    name: str
    named_by_user: bool = False

    def version(self) -> str:
        # Unlike the modification time, the change time cannot be set back. Its clock moves in
        # ticks, though, so wait until another edit could no longer land on the same tick.
        stat = os.stat(self.name)
        tick = 2.0 if stat.st_ctime_ns % 10**9 == 0 else 0.02
        if 0 <= time.time() - stat.st_ctime < tick:
            time.sleep(tick)
        return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"

    def fetch(self) -> Path:
        return Path(self.name)


@dataclass
class Listing:
    files: list[SourceFile] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    validation: list[SourceFile] = field(default_factory=list)  # the dataset's own split

    def leave_out(self, names: Collection[str], reason: str) -> None:
        """Unless that would leave nothing."""
        if 0 < len(kept := [f for f in self.files if f.name not in names]) < len(self.files):
            self.skipped[reason] += [file.name for file in self.files if file.name in names]
            self.files = kept


def absolute(pattern: str) -> str:
    """The pattern as it must be saved to work from any folder."""
    if pattern.startswith(hub.PREFIX):
        return pattern
    if not os.path.lexists(pattern):
        pattern = os.path.expanduser(pattern)
    whole = Path(os.path.abspath(pattern))
    if os.path.lexists(whole) or not glob.has_magic(pattern):
        return str(whole)
    # A folder that exists is meant as it is written, whatever brackets its name has.
    there = next(folder for folder in whole.parents if folder.is_dir())
    return os.path.join(glob.escape(str(there)), whole.relative_to(there))


def list_files(
    patterns: Sequence[str], key: str, config: DataConfig, listener: Listener
) -> Listing:
    """Patterns keep their order, the files of each are sorted, and no file comes twice."""
    listing, seen = Listing(), set()
    for pattern in patterns:
        found: Mapping[str, SourceFile]  # by the path inside what was named
        if pattern.startswith(hub.PREFIX):
            found, has_splits = hub.list_files(pattern, config, listener), True
        else:
            try:
                files = _expand(root := absolute(pattern), key, listing)
            except OSError as error:
                raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
            common = os.path.commonpath([os.path.dirname(file.name) for file in files] or [root])
            found = {os.path.relpath(file.name, common): file for file in files}
            has_splits = config.format == "tokens" or "dataset_dict.json" in found
        is_sorted = config.version > 1
        notes = layout.notes_among(found) if is_sorted and config.format != "text" else set()
        splits = {path: layout.split_of(path) for path in found if is_sorted and has_splits}
        wanted = "val" if key == "data.val_path" else "train"
        present = set(splits.values())
        for path in sorted(found, key=lambda path: unicodedata.normalize("NFC", path)):
            file, split = found[path], splits.get(path) if wanted in present else None
            if file.name in seen:
                listing.skipped["files named twice"].append(file.name)
            elif path in notes and not file.named_by_user:
                listing.skipped["notes beside the data"].append(file.name)
            elif split in (None, wanted):
                listing.files.append(file)
            elif split == "val" and not config.val_path:
                listing.validation.append(file)
            else:
                listing.skipped["files of other splits"].append(file.name)
            seen.add(file.name)
    return listing


def _expand(pattern: str, key: str, listing: Listing) -> list[LocalFile]:
    if os.path.isfile(pattern):
        return [LocalFile(pattern, named_by_user=True)]
    if os.path.exists(pattern) and not os.path.isdir(pattern):
        raise InputError(f"{key}: {pattern} is a pipe or device. Save the text to a file first.")
    if os.path.isfile(os.path.join(pattern, layout.MANIFEST)):
        raise InputError(
            f"{key}: {pattern} holds prepared tokens, not text. Name text here, or train on that "
            "folder alone."
        )
    if os.path.isdir(pattern):
        return list(_walk(Path(pattern), listing, set()))
    matches = glob.glob(pattern, recursive=True)
    if not matches:
        raise InputError(f"{key}: there is no file or folder at {pattern}. Check the path.")
    visited: set[Path] = set()
    reached = {part for match in matches for part in (Path(match), *Path(match).parents)}
    runs = set(filter(_is_run, reached - set(Path(pattern).parents)))
    outside = (p for p in map(Path, sorted(matches)) if runs.isdisjoint((p, *p.parents)))
    found = [file for match in outside for file in _walk(match, listing, visited)]
    for run in sorted(set(map(str, runs)) - set(listing.skipped.get("run folders", ()))):
        listing.skipped["run folders"].append(run)
    return list(dict.fromkeys(found))


def _is_run(path: Path) -> bool:
    """Or a sweep, or prepared data. Their logs and tokenizers must not become training text."""
    names = ("checkpoints", "config.yaml", "tokenizer.json", "metrics.jsonl")
    held = [(path / name).exists() for name in names]
    if all(held[:2]) or sum(held) >= 3:  # any one may have been lost
        return True
    ranked = (path / "leaderboard.csv").exists() and (path / "report.html").exists()
    return ranked or any((path / name).is_file() for name in ("sweep.json", layout.MANIFEST))


def _walk(path: Path, listing: Listing, visited: set[Path]) -> Iterator[LocalFile]:
    if path.is_file():
        yield LocalFile(str(path))
    elif not path.is_dir():
        listing.skipped["broken links or special files"].append(str(path))
    elif path.resolve() not in visited:  # links may form a loop
        visited.add(path.resolve())
        for child in sorted(path.iterdir()):
            if layout.is_hidden(child.name):
                listing.skipped["hidden files or folders"].append(str(child))
            elif _is_run(child):
                listing.skipped["run folders"].append(str(child))
            else:
                yield from _walk(child, listing, visited)


def standard_library() -> Listing:
    """Real text that every machine has."""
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

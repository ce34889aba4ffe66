"""Finds the files that git would ignore, which are often private or generated."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from pathlib import Path, PurePath

from pathspec import GitIgnoreSpec

from ivme_train.data.read import layout
from ivme_train.errors import InputError

ReadRules = Callable[[PurePath], str]  # returns a folder's .gitignore, or "" if it has none


def ignored_on_disk(root: Path, names: Collection[str]) -> set[str]:
    """Return the files below `root` that its .gitignore files, or its repository's, exclude.

    People keep their corpora out of git too. So a folder that is ignored as a whole is read, and
    the rules above `root` do not apply to a data set's files.
    """
    repository = next((path for path in (root, *root.parents) if (path / ".git").exists()), None)
    repository_rules = _Rules(repository or root, _read_from_disk)
    if repository != root and repository_rules.ignores(root / "any file at all"):
        rules = _Rules(root, lambda folder: "" if folder == root else _read_from_disk(folder))
        return _unless_all({name for name in names if rules.ignores(PurePath(name))}, names)
    own_rules = _Rules(root, _read_from_disk)
    ignored = {
        name
        for name in names
        if (own_rules if layout.is_dataset_file(name) else repository_rules).ignores(PurePath(name))
    }
    return _unless_all(ignored, names)


def ignored_in_archive(paths: Collection[str], read_rules: ReadRules) -> set[str]:
    """Return the members that the archive's own .gitignore files exclude."""
    rules = _Rules(PurePath(), read_rules)
    return _unless_all({path for path in paths if rules.ignores(PurePath(path))}, paths)


def _unless_all(ignored: set[str], paths: Collection[str]) -> set[str]:
    """Return no files if only notes would be left, because then the ignored ones are the corpus."""
    has_others = any(path not in ignored and not layout.is_note(path) for path in paths)
    return ignored if has_others else set()


def _read_from_disk(folder: PurePath) -> str:
    file = Path(folder, ".gitignore")
    try:
        return file.read_text("utf-8-sig", "replace") if file.is_file() else ""
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error


class _Rules:
    """The .gitignore files of one folder and of those below it."""

    def __init__(self, top: PurePath, read_rules: ReadRules) -> None:
        self._top = top
        self._spec = functools.cache(lambda folder: _parse(read_rules(folder)))
        self._ignores_folder = functools.cache(lambda folder: self.ignores(folder, is_folder=True))

    def ignores(self, path: PurePath, is_folder: bool = False) -> bool:
        """Decide as git does: nothing returns from an ignored folder, and the nearest rule wins."""
        if path == self._top or path == path.parent:
            return False
        if self._ignores_folder(path.parent):
            return True
        for folder in path.parents:
            spec = self._spec(folder)
            if len(spec):
                relative = path.relative_to(folder).as_posix() + ("/" if is_folder else "")
                is_ignored = spec.check_file(relative).include
                if is_ignored is not None:
                    return is_ignored
            if folder == self._top:
                break
        return False


def _parse(text: str) -> GitIgnoreSpec:
    """Parse a .gitignore. git passes over a malformed line, where pathspec would refuse it."""

    def is_valid(line: str) -> bool:
        try:
            GitIgnoreSpec.from_lines([line])
        except ValueError:
            return False
        return True

    return GitIgnoreSpec.from_lines(filter(is_valid, text.splitlines()))

"""Tells a data set's training, validation and test files apart by their names.

A word alone is not enough: `test.py`, `requirements-dev.txt` and `the-test-of-time.txt` are no
splits. So a name counts by how much else speaks for a data set.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import PurePath
from typing import Literal

from ivme_train.data.read.containers import data_suffix
from ivme_train.data.read.layout import is_dataset_file

Split = Literal["train", "val", "test"]

_WORD = re.compile(
    r"(?<![a-z])"
    r"(?:(?P<train>train|training)|(?P<val>validation|valid|val|dev)"
    r"|(?P<test>test|testing|eval|evaluation|holdout|held[-_]?out))"
    r"(?:[-_]?set)?(?![a-z])"
)
# These words may stand beside a split's own in a name, as in test-00000-of-00004.
_FILLER = re.compile(r"of|part|shard|split|data|text|[^a-z]")
_EVERYDAY_WORDS = {"dev", "testing", "evaluation"}  # A folder of notes may well have these.
_CODE_SUFFIX = re.compile(
    r"\.(py[ix]?|ipynb|[cm]?[jt]sx?|vue|s?css|[ch](pp|xx)?|cc|cuh?|go|rs|zig|java|kts?|scala|cs"
    r"|swift|mm?|rb|php|lua|r|jl|hs|exs?|dart|sql|(ba|z)?sh|bat|ps1|ya?ml|toml|ini|cfg|conf)"
)
_DOCUMENTATION_SUFFIXES = {".md", ".mdx", ".rst", ".adoc", ".html", ".htm", ".tex"}


def find_splits(paths: Collection[str]) -> dict[str, Split]:
    """Return the split of each file that is in one. The paths are those below a common folder."""
    named = {path: found for path in paths if (found := _first_word(path))}
    training_shapes = {shape for split, _, shape in named.values() if split == "train"}
    other_names = {_letters(path) for path in paths if path not in named}
    code = [path for path in paths if _CODE_SUFFIX.fullmatch(data_suffix(path))]
    is_source_folder = 2 * len(code) >= len(paths)

    def is_split(path: str, part: str, shape: str) -> bool:
        is_folder = part != PurePath(path.lower()).name
        has_training_twin = shape in training_shapes  # as wiki.train.raw is wiki.test.raw's
        suffix = data_suffix(path)
        if _CODE_SUFFIX.fullmatch(suffix):  # A data set of code has only its splits' folders.
            return is_folder and has_training_twin and named.keys() >= set(code)
        if suffix in _DOCUMENTATION_SUFFIXES and not is_folder:
            return has_training_twin and len(named) == len(paths)
        if has_training_twin or is_source_folder:
            return has_training_twin
        stem = part if is_folder else _stem(part)
        words = _FILLER.sub(" ", stem).split()
        if is_dataset_file(path):
            return bool(training_shapes) or bool(words and _WORD.fullmatch(words[-1]))
        is_only_the_word = not _FILLER.sub("", _WORD.sub("", stem))
        is_cut_from_another = _letters(_WORD.sub("", path.lower())) in other_names
        return (is_only_the_word or is_cut_from_another) and _EVERYDAY_WORDS.isdisjoint(words)

    return {
        path: split for path, (split, part, shape) in named.items() if is_split(path, part, shape)
    }


def split_word(name: str) -> Split | None:
    """Return the split that a word in a name or path stands for, whatever the file is."""
    found = _first_word(name)
    return found[0] if found else None


def _first_word(path: str) -> tuple[Split, str, str] | None:
    """Return the split that a path's first such word names, the part that has it, and its shape.

    The shape is the path up to that part, without the word and without numbers.
    """
    parts = PurePath(path.lower()).parts
    for depth, part in enumerate(parts):
        found = _WORD.search(part)
        if found:
            split: Split = "train" if found["train"] else "val" if found["val"] else "test"
            shape = "/".join([*parts[:depth], _letters(_WORD.sub("", part))])
            return split, part, shape
    return None


def _letters(name: str) -> str:
    return re.sub(r"[\W\d_]", "", name.lower())


def _stem(name: str) -> str:
    """Return a file's name without its extension and that of any compression."""
    suffix = data_suffix(name)
    if not suffix or _WORD.fullmatch(suffix[1:]):  # as in corpus.test
        return name
    return name[: name.rindex(suffix)]

"""What a file's name says about it: whether it is hidden or a note, and which split it is in."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import PurePath

from ivme_train.data.read.containers import data_suffix

MANIFEST = "ivme-prepared.json"  # in a folder that `prepare out=` wrote
DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow"}
DATA_SUFFIXES |= {".zip", ".tar", ".tgz"}
_SPLIT_WORDS = {
    "train": "train|training",
    "val": "validation|valid|val|dev",
    "test": "test|testing|eval",
}
_NOTE = re.compile(
    r"(readme|licen[cs]e|notice|citation|dataset_infos?|dataset_dict)(\.(md|txt|rst|cff|json))?"
)
_SAVED_STATE = re.compile(r"state\.json|cache-.*")  # which `save_to_disk` leaves beside the data


def split_of(path: str) -> str | None:
    """Return "train", "val" or "test" if a word in the path says so. Outer folders count first."""
    for part in PurePath(path.lower()).parts:
        for split, words in _SPLIT_WORDS.items():
            if re.search(rf"(?<![a-z])({words})(?![a-z])", part):
                return split
    return None


def is_hidden(path: str) -> bool:
    """Return whether any part of a relative path is hidden, or is a desktop's own bookkeeping."""
    parts = PurePath(path).parts
    return any(part.startswith(".") or part in ("__MACOSX", "desktop.ini") for part in parts)


def is_note(path: str) -> bool:
    """Return whether a file is named as a README, a licence or a data set's description."""
    return bool(_NOTE.fullmatch(PurePath(path).name.lower()))


def notes_among(paths: Collection[str]) -> set[str]:
    """Return the files that only describe the others.

    Beside records, a README describes the data. Beside prose or code, it is text like any other.
    """
    saved_folders = {PurePath(p).parent for p in paths if PurePath(p).name == "dataset_info.json"}

    def is_saved_state(path: PurePath) -> bool:
        return path.parent in saved_folders and bool(_SAVED_STATE.fullmatch(path.name))

    notes = {path for path in paths if is_note(path) or is_saved_state(PurePath(path))}
    has_records = any(data_suffix(path) in DATA_SUFFIXES for path in paths if path not in notes)
    return notes if has_records else set()

"""What the names in a published dataset say: which files are notes, and which split each is."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import PurePath

from ivme_train.data.read.containers import data_suffix

MANIFEST = "ivme-prepared.json"  # in a folder that `prepare out=` wrote
DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow"}
DATA_SUFFIXES |= {".zip", ".tar", ".tgz"}
_SPLITS = {
    "train": "train|training",
    "val": "validation|valid|val|dev",
    "test": "test|testing|eval",
}
_NOTE = re.compile(
    r"(readme|licen[cs]e|notice|citation|dataset_infos?|dataset_dict)(\.(md|txt|rst|cff|json))?"
)


def split_of(path: str) -> str | None:
    """A folder's name counts before the file's."""
    for part in PurePath(path.lower()).parts:
        for split, words in _SPLITS.items():
            if re.search(rf"(?<![a-z])({words})(?![a-z])", part):
                return split
    return None


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "desktop.ini")


def is_note(path: str) -> bool:
    return bool(_NOTE.fullmatch(PurePath(path).name.lower()))


def notes_among(paths: Collection[str]) -> set[str]:
    """Beside records, a README describes the data. Beside prose or code it is text like any."""
    saved = {PurePath(p).parent for p in paths if PurePath(p).name == "dataset_info.json"}
    notes = {
        path
        for path in paths
        if is_note(path)
        or (
            PurePath(path).parent in saved
            and re.fullmatch(r"state\.json|cache-.*", PurePath(path).name)
        )
    }
    has_records = any(data_suffix(path) in DATA_SUFFIXES for path in paths if path not in notes)
    return notes if has_records else set()

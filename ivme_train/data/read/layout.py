"""What a file's name says about it: whether it is text, data, hidden or only a note."""

from __future__ import annotations

import mimetypes
import re
from collections.abc import Collection
from pathlib import PurePath

from ivme_train.data.read.containers import data_suffix

MANIFEST = "ivme-prepared.json"  # in a folder that `prepare out=` wrote
DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow"}
DATA_SUFFIXES |= {".zip", ".tar", ".tgz"}
# Token files, and the indexes beside them.
SHARD_SUFFIXES = {".bin", ".npy", ".ds", ".idx", ".index"}
_DATASET_SUFFIXES = DATA_SUFFIXES | SHARD_SUFFIXES | {".jsonlines", ".feather", ".tab", ".txz"}
NON_TEXT_SUFFIXES = {".pdf", ".rtf", ".7z", ".epub", ".doc", ".docx", ".xls", ".xlsx"}
NON_TEXT_SUFFIXES |= {".bin", ".pyc", ".safetensors"}
_MEDIA_TYPES = mimetypes.MimeTypes().types_map[True]  # Python's own table, not the system's
_NOTE = re.compile(
    r"(readme|licen[cs]e|notice|citation|dataset_infos?|dataset_dict)(\.(md|txt|rst|cff|json))?"
)
_SAVED_STATE = re.compile(r"state\.json|cache-.*")  # which `save_to_disk` leaves beside the data


def has_non_text_name(name: str) -> bool:
    """Return whether the extension is that of a picture, a recording or a binary document."""
    suffix = data_suffix(name)
    is_media = _MEDIA_TYPES.get(suffix, "").startswith(("image/", "audio/", "video/"))
    return is_media or suffix in NON_TEXT_SUFFIXES


def has_text_name(name: str) -> bool:
    """Return whether the extension is that of a text file."""
    suffix = data_suffix(name)
    return suffix == ".md" or _MEDIA_TYPES.get(suffix, "").startswith("text/")


def is_dataset_file(path: str) -> bool:
    """Return whether the extension is that of records, tokens or an archive."""
    return data_suffix(path) in _DATASET_SUFFIXES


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

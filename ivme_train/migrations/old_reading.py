"""Reads text as an earlier release did, so that a run which it began finds its own text again.

Those runs stored `data.version`, and knew their held-out text only by its position.

version 3  composed accents, read secrets, ignored files, encoded data and every local split, read
           notebooks as JSON, knew archives by their content, and let a Hub glob's * cross folders
version 2  also kept only the role and content of a turn, and knew fewer forms of conversation
version 1  also read notes and every split, and skipped archives, bzip2, xz and Arrow
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

from ivme_train.cache import cache_path
from ivme_train.config.data import DataConfig
from ivme_train.data.read import conversations, fields, formats, hub, layout, records, tables
from ivme_train.data.read.containers import StoredFile, data_suffix
from ivme_train.data.read.conversations import Conversation
from ivme_train.data.read.corpus import Corpus
from ivme_train.data.read.listing import Listing, SourceFile, find_local_files, in_order
from ivme_train.data.read.reader import Reader
from ivme_train.errors import InputError
from ivme_train.events import Listener

ZIPPED_DOCUMENTS = {".odt", ".ods", ".pptx", ".jar", ".whl", ".npz", ".pt", ".pth", ".apk"}
SPLIT_WORDS = {
    "train": "train|training",
    "val": "validation|valid|val|dev",
    "test": "test|testing|eval",
}
VERSION_1_RECORDS = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
VERSION_1_UNREAD = {".zip", ".tar", ".tgz", ".bz2", ".xz", ".arrow"}
VERSION_2_FIELDS = (*conversations.TURNS, "instruction", "input", "output", "system")


@dataclasses.dataclass(frozen=True)
class OldReader(Reader):
    """Finds files and reads them by the rules of one data.version."""

    version: int

    def list_files(
        self, patterns: Sequence[str], key: str, config: DataConfig, listener: Listener
    ) -> Listing:
        return old_listing(patterns, key, config, self.version)

    def corpus(self, listing: Listing, config: DataConfig, max_bytes: int | None) -> Corpus:
        return OldCorpus(listing, config, max_bytes, self.version)


def old_listing(patterns: Sequence[str], key: str, config: DataConfig, version: int) -> Listing:
    """List the files that `list_files` gave under this version."""
    listing = Listing()
    seen: set[str] = set()
    wanted_split = "val" if key == "data.val_path" else "train"
    for pattern in patterns:
        found: Mapping[str, SourceFile]
        is_on_hub = pattern.startswith(hub.PREFIX)
        if is_on_hub:
            found = _hub_files(pattern, config, version)
        else:
            found = find_local_files(pattern, key, listing)
        notes = layout.notes_among(found) if version > 1 and config.format != "text" else set()
        splits = {}
        if version > 1 and (is_on_hub or config.format == "tokens" or "dataset_dict.json" in found):
            splits = {path: _split_of(path) for path in found}
        if wanted_split not in splits.values():
            splits = {}
        for path in in_order(found):
            file = found[path]
            split = splits.get(path)
            if file.name not in seen and (file.named_by_user or path not in notes):
                if split in (None, wanted_split):
                    listing.files.append(file)
                elif split == "val" and not config.val_path:
                    listing.validation.append(file)
            seen.add(file.name)
    return listing


def _split_of(path: str) -> str | None:
    for part in PurePath(path.lower()).parts:
        for split, words in SPLIT_WORDS.items():
            if re.search(rf"(?<![a-z])({words})(?![a-z])", part):
                return split
    return None


class OldCorpus(Corpus):
    """A corpus that gives the pieces which this version read."""

    def __init__(
        self, listing: Listing, config: DataConfig, max_bytes: int | None, version: int
    ) -> None:
        if version < 3:
            config = dataclasses.replace(config, prefer_conversations=False)
        super().__init__(listing, config, max_bytes)
        self.version = version

    def _reader(self, file: StoredFile, is_alone: bool) -> formats.FileReader:
        return _READERS[self.version](file, self.config, is_alone)

    def _clean(self, text: str) -> str:
        return unicodedata.normalize("NFC", super()._clean(text))

    def _members_to_read(self, members: dict[str, StoredFile]) -> Iterator[StoredFile]:
        notes = set() if self.config.format == "text" else layout.notes_among(members)
        for path in in_order(members):
            if path not in notes and not layout.is_hidden(path):
                yield members[path]

    def _documents_to_read(
        self, reader: formats.FileReader, is_named: bool
    ) -> Iterator[formats.Document]:
        return reader.documents()


class _Version3Reader(formats.FileReader):
    def _find_format(self) -> str | None:
        if not layout.has_non_text_name(self.file.name):
            is_zip = self.file.head.startswith(b"PK\3\4")
            is_tar = self.file.head[257:263] in (b"ustar\0", b"ustar ")
            if (is_zip or is_tar) and data_suffix(self.file.name) in ZIPPED_DOCUMENTS:
                return None
            if is_zip or is_tar:
                return "zip" if is_zip else "tar"
        if data_suffix(self.file.name) == ".ipynb":
            return self.config.format or "text"
        return super()._find_format()

    def _documents_in(self, record: Any, field: str, line: int) -> list[str | Conversation]:
        if isinstance(record, dict):
            unread = {"chosen", *conversations.MEDIA} - {fields.first_key(record, field)}
            record = {key: value for key, value in record.items() if key not in unread}
        return super()._documents_in(record, field, line)


class _Version2Reader(_Version3Reader):
    def _documents_in(self, record: Any, field: str, line: int) -> list[str | Conversation]:
        if isinstance(record, dict) and not fields.first_key(record, field):
            record = {key: record[key] for key in VERSION_2_FIELDS if key in record}
        found = super()._documents_in(record, field, line)
        return [each if isinstance(each, str) else _roles_and_contents(each) for each in found]


class _Version1Reader(_Version2Reader):
    def _find_format(self) -> str | None:
        name = self.file.name.lower()
        suffix = data_suffix(name)
        if layout.has_non_text_name(name) or {suffix, PurePath(name).suffix} & VERSION_1_UNREAD:
            return None
        if suffix in VERSION_1_RECORDS:
            return formats.RECORD_FORMATS[suffix]
        if layout.has_text_name(name):
            return "text"
        with self.file.open_raw() as raw:
            head = self.file.head if name.endswith((".gz", ".zst", ".zstd")) else raw.read(8192)
        return None if "\0" in head.decode(self.config.encoding, "replace") else "text"

    def _records(self, field: str) -> records.NumberedRecords:
        if self.format not in ("csv", "tsv"):
            yield from super()._records(field)
            return
        header = tables.find_header(self._lines, self.format, {field})
        if header:
            for line, cells in tables.read_rows(self._lines, header, {}):
                yield line, dict(itertools.zip_longest(header.names, cells[: len(header.names)]))


_READERS = {1: _Version1Reader, 2: _Version2Reader, 3: _Version3Reader}


def _roles_and_contents(conversation: Conversation) -> Conversation:
    return Conversation({"role": m["role"], "content": m["content"]} for m in conversation)


def _hub_files(address: str, config: DataConfig, version: int) -> dict[str, hub.HubFile]:
    repo, revision, pattern = hub.parse_address(address)
    wildcards = pattern.replace("**/", "*") or "*"

    def is_wanted(path: str) -> bool:
        if not (fnmatchcase(path, wildcards) or fnmatchcase(path, f"{wildcards}/*")):
            return False
        if version > 1:
            return hub.is_data(path, config)
        is_hidden = PurePath(path).name.startswith(".")
        return not is_hidden and path not in ("README.md", "dataset_infos.json")

    files = [
        dataclasses.replace(file, named_by_user=file.path == pattern)
        for file in _whole_repository(repo, revision)
        if file.path == pattern or is_wanted(file.path)
    ]
    if not files:
        raise InputError(f"No data file matches {address}.")
    return hub.by_relative_path(files)


def _whole_repository(repo: str, revision: str) -> list[hub.HubFile]:
    """Return every file. Earlier releases cached them beside the pinned commit."""
    pin = cache_path("hub", repo, revision)
    cached = json.loads(pin.read_bytes()) if pin.exists() else []
    if len(cached) < 2:
        return hub.find_files(repo, revision, "")
    commit, files = cached
    sizes = files if isinstance(files, dict) else dict.fromkeys(files, 0)
    return [hub.HubFile(repo, commit, path, False, size) for path, size in sizes.items()]

"""Reads one file as documents. A document is a stream of chunks, so a file of any size fits."""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ivme_train.config.data import DataConfig
from ivme_train.data.read import conversations, fields, layout, notebooks, records, tables
from ivme_train.data.read.containers import DAMAGE_ERRORS, StoredFile, data_suffix
from ivme_train.data.read.conversations import Conversation
from ivme_train.data.read.listing import SourceFile
from ivme_train.errors import InputError
from ivme_train.text import command_line

CHUNK_CHARS = 2**20
RECORD_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
ARCHIVE_FORMATS = {".zip": "zip"} | dict.fromkeys((".tar", ".tgz", ".txz", ".tbz2", ".tzst"), "tar")
# Hive and Athena write these formats without an extension.
SIGNATURES = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow"}


class Document(NamedTuple):
    """One document, as it stands in its file."""

    place: str  # the file and line, for messages
    content: Iterable[str] | Conversation
    id: str | int | None = None  # the record's `id` field
    split: str | None = None  # the record's `split` field


def holds_text(file: SourceFile, config: DataConfig) -> bool:
    """Return whether a listed file would be read, from its name and at most its first 8 kB."""
    if file.named_by_user:
        return True
    if not file.is_downloaded():
        return not layout.has_non_text_name(file.name)
    return FileReader(StoredFile.on_disk(file.name, file.fetch()), config).format is not None


class FileReader:
    """Reads the documents of one file. `is_alone` says that the user named this file only."""

    def __init__(self, file: StoredFile, config: DataConfig, is_alone: bool = False) -> None:
        self.file = file
        self.config = config
        self.is_alone = is_alone
        self.dropped_nuls = 0

    @functools.cached_property
    def format(self) -> str | None:
        """A value of data.format, "notebook", "zip" or "tar". None if it holds no text."""
        with self.explaining_errors():
            return self._find_format()

    def documents(self) -> Iterator[Document]:
        """Yield the documents. Each must be read to its end before the next is taken."""
        if self.format == "text":
            yield from self._text_documents()
        elif self.format == "notebook":
            with self.explaining_errors():
                text = notebooks.notebook_text("".join(self._chunks()))
            yield Document(self.file.name, [text])
        else:
            yield from self._record_documents()

    def looks_like_json_lines(self) -> bool:
        """Return whether the file is read as plain text although its first line is a record."""
        if self.format != "text" or self.config.format or b"{" not in self.file.head[:8]:
            return False
        try:
            return isinstance(json.loads(next(self._lines(), "")), dict)
        except (ValueError, RecursionError):
            return False

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn a failure to read into an error that names the file, the cause and the fix."""
        name = self.file.name
        try:
            yield
        except UnicodeError as error:
            problem = f"{name} is not {self.config.encoding} text ({error})."
            raise InputError(f"{problem} {self._encoding_advice()}") from error
        except records.BadRecord as error:
            raise InputError(f"{name}, {error}") from error
        except PermissionError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}.") from error
        except DAMAGE_ERRORS as error:
            raise InputError(f"{name} is damaged: {error}. Replace or remove it.") from error

    def _find_format(self) -> str | None:
        suffix = data_suffix(self.file.name)
        if layout.has_non_text_name(self.file.name):
            return self.config.format if self.is_alone else None
        if suffix in ARCHIVE_FORMATS:
            return ARCHIVE_FORMATS[suffix]
        if suffix == ".ipynb":
            return "notebook"
        record_format = RECORD_FORMATS.get(suffix)
        for signature, signed_format in SIGNATURES.items():
            if self.file.head.startswith(signature):
                record_format = signed_format
        # An Arrow stream has no signature, and a damaged text file should be named, not skipped.
        is_known = (
            record_format or layout.has_text_name(self.file.name) or self.config.format == "arrow"
        )
        if not is_known and self._is_binary():
            return None
        return self.config.format or record_format or "text"

    def _is_binary(self) -> bool:
        """Return whether there is a NUL near the start, which is also how git decides."""
        return "\0" in self.file.head.decode(self.config.encoding, "replace")

    def _text_documents(self) -> Iterator[Document]:
        def chunks() -> Iterator[str]:
            with self.explaining_errors():
                yield from self._chunks()

        separator = self.config.separator
        for content in _split_at(separator, chunks()) if separator else [chunks()]:
            yield Document(self.file.name, content)

    def _record_documents(self) -> Iterator[Document]:
        field = self.config.field_name
        if self.format in ("csv", "tsv"):
            field = field.casefold()  # as a table's headings are
        with self.explaining_errors():
            for line, record in self._records(field):
                place = f"{self.file.name}, line {line}"
                record_id = _field(record, "id", str | int)
                split = _field(record, "split", str)
                for found in self._documents_in(record, field, line):
                    content = [found] if isinstance(found, str) else found
                    yield Document(place, content, record_id, split)

    def _documents_in(self, record: Any, field: str, line: int) -> list[str | Conversation]:
        return fields.documents_in(record, field, line, self.config.prefers_conversations)

    def _records(self, field: str) -> records.NumberedRecords:
        if self.format in ("parquet", "arrow"):
            choose_columns = functools.partial(fields.wanted_columns, field)
            rows = records.columnar_rows(self.file, self.format == "parquet", choose_columns)
            return ((number, conversations.without_filled_nulls(row)) for number, row in rows)
        if self.format in ("csv", "tsv"):
            return tables.table_rows(self._lines, self.format, fields.text_headings(field))
        if self.format == "jsonl":
            return records.json_lines(self._lines, field)
        return records.json_values(self._lines, field)

    def _lines(self) -> Iterator[str]:
        return records.lines_of(self._chunks())

    def _chunks(self) -> Iterator[str]:
        """Yield the decoded text, without NULs and without very long runs of white space."""
        is_utf8 = codecs.lookup(self.config.encoding).name == "utf-8"
        if is_utf8 and b"\0" in self.file.head[:2]:
            raise UnicodeError("it begins as UTF-16 does")
        was_blank = False
        nuls = 0
        with self.file.open() as content:
            text = io.TextIOWrapper(content, "utf-8-sig" if is_utf8 else self.config.encoding)
            while chunk := text.read(CHUNK_CHARS):
                if "\0" in chunk:
                    nuls += chunk.count("\0")
                    self.dropped_nuls = nuls
                    chunk = chunk.replace("\0", "")
                # Megabytes of white space are no text, and would have to wait in memory.
                is_blank = len(chunk) == CHUNK_CHARS and chunk.isspace()
                if not (is_blank and was_blank):
                    yield chunk
                was_blank = is_blank

    def _encoding_advice(self) -> str:
        advice = "Save it as UTF-8, or name its encoding, such as cp1252 or utf-16"
        if self.is_alone:
            return f"{advice}: data.encoding=cp1252"
        rest = ",".join(json.dumps(path, ensure_ascii=False) for path in self.config.path or ())
        own = json.dumps(self.file.name, ensure_ascii=False)
        sources = f"data.sources={{rest:{{path:[{rest}]}},other:{{path:[{own}],encoding:cp1252}}}}"
        return (
            f"{advice}. If only some files have it, list those as a source of their own, in place "
            f"of data.path:\n  {command_line(sources)}\nIf all have it, data.encoding names it."
        )


def _field(record: Any, name: str, kind: Any) -> Any:
    """Return a record's field if it is there and of this kind."""
    value = record.get(name) if isinstance(record, dict) else None
    return value if isinstance(value, kind) else None


def _split_at(separator: str, chunks: Iterator[str]) -> Iterator[Iterable[str]]:
    """Split a stream of chunks into one stream for each document."""

    def numbered_chunks() -> Iterator[tuple[int, str]]:
        number = 0
        tail = ""
        for chunk in chunks:
            *finished, tail = (tail + chunk).split(separator)
            yield from enumerate(finished, number)
            number += len(finished)
            # The end of a chunk may be the start of a separator, so it waits for the next chunk.
            settled = max(0, len(tail) - len(separator))
            if tail[:settled].strip() or len(tail) > CHUNK_CHARS:
                yield number, tail[:settled]
                tail = tail[settled:]
        yield number, tail

    for _, parts in itertools.groupby(numbered_chunks(), key=lambda part: part[0]):
        yield (text for _, text in parts)

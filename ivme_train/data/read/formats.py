"""Reads one file as documents. A document is a stream of text chunks, so any size fits."""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import itertools
import json
import mimetypes
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from ivme_train.config.data import DataConfig
from ivme_train.data.read import fields, records
from ivme_train.data.read.containers import DAMAGE, Packed, data_suffix
from ivme_train.data.read.conversations import PROMPT, TURNS, Conversation, without_filled_nulls
from ivme_train.data.read.tables import table_rows
from ivme_train.errors import InputError
from ivme_train.text import command_line

CHUNK_CHARS = 2**20
FORMATS = {f".{name}": name for name in ("jsonl", "json", "csv", "tsv", "parquet")}
FORMATS |= {".ndjson": "jsonl"}
LATER_FORMATS = {".arrow": "arrow", ".feather": "arrow", ".jsonlines": "jsonl", ".tab": "tsv"}
MAGIC = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow"}
NON_TEXT_SUFFIXES = {".pdf", ".rtf", ".7z", ".epub", ".doc", ".docx", ".xls", ".xlsx", ".bin"}
NON_TEXT_SUFFIXES |= {".pyc", ".safetensors"}
ZIPPED_SUFFIXES = {".odt", ".ods", ".pptx", ".jar", ".whl", ".npz", ".pt", ".pth", ".apk"}
ARCHIVE_SUFFIXES = {".zip", ".tar", ".tgz"}
UNREAD_IN_VERSION_1 = {".zip", ".tar", ".tgz", ".bz2", ".xz", ".arrow"}
_MEDIA_TYPES = mimetypes.MimeTypes().types_map[True]  # Python's own table, not the system's


class Document(NamedTuple):
    place: str
    content: Iterable[str] | Conversation
    id: str | int | None = None  # the record's own


class TextFile:
    def __init__(self, file: Packed, config: DataConfig, is_alone: bool) -> None:
        self.name, self.config, self._file, self._is_alone = file.name, config, file, is_alone
        self.dropped_nuls = 0

    @functools.cached_property
    def format(self) -> str | None:
        """Also "archive". None is a file that holds no text."""
        suffix = data_suffix(self.name)
        media = _MEDIA_TYPES.get(suffix, "")
        if suffix in NON_TEXT_SUFFIXES or media.startswith(("image/", "audio/", "video/")):
            return self.config.format if self._is_alone else None
        is_text = suffix == ".md" or media.startswith("text/")
        if self.config.version == 1:
            if {suffix, PurePath(self.name.lower()).suffix} & UNREAD_IN_VERSION_1:
                return None
            is_compressed = self.name.lower().endswith((".gz", ".zst", ".zstd"))
            with self.explained():
                is_read = suffix in FORMATS or is_text or not self._is_binary(is_compressed)
            return FORMATS.get(suffix, "text") if is_read else None
        with self.explained():
            if self._file.is_archive():
                return None if suffix in ZIPPED_SUFFIXES else "archive"
            if suffix in ARCHIVE_SUFFIXES and self.config.version > 2 and self._is_binary():
                return "archive"  # whose first header may be damaged
            by_content = (
                name for magic, name in MAGIC.items() if self._file.start.startswith(magic)
            )
            known = next(by_content, (FORMATS | LATER_FORMATS).get(suffix))
            if known or is_text or self.config.format == "arrow" or not self._is_binary():
                return self.config.format or known or "text"
        return None

    def looks_like_json_lines(self) -> bool:
        if self.format != "text" or self.config.format:
            return False
        with contextlib.suppress(ValueError, RecursionError):
            first = next(self._lines(), "") if b"{" in self._file.start[:8] else ""
            return isinstance(json.loads(first), dict)
        return False

    def documents(self) -> Iterator[Document]:
        if self.format == "text":
            chunks, separator = self._explained_chunks(), self.config.separator
            for document in _split(chunks, separator) if separator else [chunks]:
                yield Document(self.name, document)
            return
        field = self.config.field_name
        field = field.casefold() if self.format in ("csv", "tsv") else field
        with self.explained():
            for line, record in self._records(field):
                own_id = record.get("id") if isinstance(record, dict) else None
                for found in fields.documents_in(record, field, line, self.config):
                    yield Document(
                        f"{self.name}, line {line}",
                        [found] if isinstance(found, str) else found,
                        own_id if isinstance(own_id, str | int) else None,
                    )

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise InputError(
                f"{self.name} is not {self.config.encoding} text ({error}). "
                + self._encoding_advice()
            ) from error
        except records.BadRecord as error:
            raise InputError(f"{self.name}, {error}") from error
        except PermissionError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror}.") from error
        except DAMAGE as error:
            raise InputError(f"{self.name} is damaged: {error}. Replace or remove it.") from error

    def _records(self, field: str) -> records.NumberedRecords:
        if self.format in ("parquet", "arrow"):
            wanted = functools.partial(fields.wanted_columns, field)
            rows = records.columnar(self._file, self.format == "parquet", wanted)
            return ((number, without_filled_nulls(row)) for number, row in rows)
        if self.format in ("csv", "tsv"):
            headings = {field, *TURNS[:2], *(PROMPT if self.config.version > 2 else PROMPT[:1])}
            delimiters = ",;\t|" if self.format == "csv" else "\t,;"
            return table_rows(self._lines, delimiters, headings.__contains__, self.config.version)
        reader = records.json_lines if self.format == "jsonl" else records.json_values
        return reader(self._lines, field)

    def _encoding_advice(self) -> str:
        advice = "Save it as UTF-8, or name its encoding, such as cp1252 or utf-16"
        if self._is_alone:
            return f"{advice}: data.encoding=cp1252"
        rest = ",".join(json.dumps(path, ensure_ascii=False) for path in self.config.path or ())
        own = json.dumps(self.name, ensure_ascii=False)
        sources = f"data.sources={{rest:{{path:[{rest}]}},other:{{path:[{own}],encoding:cp1252}}}}"
        return (
            f"{advice}. If only some files have it, list those as a source of their own, in place "
            f"of data.path:\n  {command_line(sources)}\nIf all have it, data.encoding names it."
        )

    def _is_binary(self, unpacked: bool = True) -> bool:
        """As git decides it."""
        start = self._file.start if unpacked else self._file.first_bytes
        return "\0" in start.decode(self.config.encoding, "replace")

    def _lines(self) -> Iterator[str]:
        return records.lines_of(self._chunks())

    def _explained_chunks(self) -> Iterator[str]:
        with self.explained():
            yield from self._chunks()

    def _chunks(self) -> Iterator[str]:
        is_utf8 = codecs.lookup(self.config.encoding).name == "utf-8"
        if is_utf8 and b"\0" in self._file.start[:2]:
            raise UnicodeError("it begins as UTF-16 does")
        was_blank, nuls = False, 0
        with self._file.open() as file:
            text = io.TextIOWrapper(file, "utf-8-sig" if is_utf8 else self.config.encoding)
            while chunk := text.read(CHUNK_CHARS):
                if "\0" in chunk:
                    self.dropped_nuls = nuls = nuls + chunk.count("\0")
                    chunk = chunk.replace("\0", "")
                # Megabytes of white space are no text, and would have to wait in memory.
                is_blank = len(chunk) == CHUNK_CHARS and chunk.isspace()
                if not (is_blank and was_blank):
                    yield chunk
                was_blank = is_blank


def _split(chunks: Iterator[str], separator: str) -> Iterator[Iterable[str]]:
    def numbered() -> Iterator[tuple[int, str]]:
        number, tail = 0, ""
        for chunk in chunks:
            *finished, tail = (tail + chunk).split(separator)
            yield from enumerate(finished, number)
            number += len(finished)
            # The end of a chunk may be the start of a separator.
            settled = max(0, len(tail) - len(separator))
            if tail[:settled].strip() or len(tail) > CHUNK_CHARS:
                yield number, tail[:settled]
                tail = tail[settled:]
        yield number, tail

    for _, parts in itertools.groupby(numbered(), key=lambda part: part[0]):
        yield (text for _, text in parts)

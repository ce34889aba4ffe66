"""Reads one file as documents. A document is a stream of text chunks, so any size fits."""

from __future__ import annotations

import codecs
import csv
import functools
import gzip
import io
import itertools
import json
import mimetypes
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import IO, Any

import zstandard

from ivme_train.config.sections import DataConfig
from ivme_train.errors import InputError, import_extra

CHUNK_CHARS = 2**20
MAX_RECORD_CHARS = 2**25  # about ten times War and Peace
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".zst": lambda path: _ZstdFile(path),
    ".zstd": lambda path: _ZstdFile(path),
}
NON_TEXT_SUFFIXES = {".pdf", ".rtf", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".7z", ".epub"}
NON_TEXT_SUFFIXES |= {".doc", ".docx", ".xls", ".xlsx", ".bin", ".pyc", ".arrow", ".safetensors"}
_MEDIA_TYPES = mimetypes.MimeTypes().types_map[True]  # Python's own table, not the system's

Document = Iterable[str]
NumberedRecords = Iterator[tuple[int, Any]]


class _BadRecord(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


class _ZstdFile(io.RawIOBase):
    """zstandard's own reader takes a truncated file for a shorter one, which would lose text."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._frame: Any = None
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            between_frames = self._frame is None or self._frame.eof
            left_over = self._frame.unused_data if self._frame and self._frame.eof else b""
            compressed = left_over or self._file.read(4096)
            if not compressed:
                if between_frames:
                    return 0
                raise EOFError("the file ends in the middle of a frame")
            if between_frames:
                self._frame = zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
            self._ready = memoryview(self._frame.decompress(compressed))
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size

    def close(self) -> None:
        self._file.close()
        super().close()


class TextFile:
    def __init__(self, name: str, path: Path, config: DataConfig) -> None:
        self.name, self.path, self.config = name, path, config
        lowered = PurePath(name.lower())
        self.compression = lowered.suffix if lowered.suffix in DECOMPRESSORS else None
        self.suffix = PurePath(lowered.stem).suffix if self.compression else lowered.suffix

    def holds_text(self) -> bool:
        media = _MEDIA_TYPES.get(self.suffix, "")
        if self.suffix in NON_TEXT_SUFFIXES or media.startswith(("image/", "audio/", "video/")):
            return False
        if self.suffix in (*RECORD_READERS, ".parquet", ".md") or media.startswith("text/"):
            return True
        with self._open(errors="replace") as text:
            return "\0" not in "".join(self._explained(map(text.read, [8192])))

    def documents(self) -> Iterator[Document]:
        if self.suffix == ".parquet":
            yield from self._explained(self._parquet())
            return
        with self._open() as text:
            if self.suffix in RECORD_READERS:
                records = RECORD_READERS[self.suffix](text, self.config.text_field)
                yield from self._explained([self._text_of(*record)] for record in records)
            else:
                chunks = self._explained(_chunks(text))
                separator = self.config.separator
                yield from _split(chunks, separator) if separator else [chunks]

    def _open_bytes(self) -> IO[bytes]:
        stream: IO[bytes] = DECOMPRESSORS.get(self.compression or "", io.FileIO)(self.path)
        return stream

    def _open(self, errors: str = "strict") -> IO[str]:
        is_utf8 = codecs.lookup(self.config.encoding).name == "utf-8"
        encoding = "utf-8-sig" if is_utf8 else self.config.encoding
        return io.TextIOWrapper(self._open_bytes(), encoding, errors)

    def _explained(self, items: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from items
        except UnicodeError as error:
            raise InputError(
                f"{self.name} is not {self.config.encoding} text ({error}). Name its encoding, "
                "such as data.encoding=cp1252 or data.encoding=utf-16, or save it as UTF-8."
            ) from error
        except _BadRecord as error:
            raise InputError(f"{self.name}, {error}") from error
        except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
            raise InputError(f"{self.name} is damaged: {error}. Replace or remove it.") from error

    def _text_of(self, line: int, record: Any) -> str:
        key = self.config.text_field
        if isinstance(record, dict):
            if key not in record:
                raise _BadRecord(line, _no_such_field(key, record))
            record = record[key]
        if not isinstance(record, str | None):
            raise _BadRecord(line, _not_text(key, type(record).__name__))
        return record or ""

    def _parquet(self) -> Iterator[Document]:
        parquet, arrow = (
            import_extra("pyarrow.parquet", "parquet"),
            import_extra("pyarrow", "parquet"),
        )
        key = self.config.text_field
        with self._open_bytes() as stream:
            # Parquet's index is at its end, so a compressed one has to be unpacked whole.
            source = io.BytesIO(stream.read()) if self.compression else stream
            try:
                file = parquet.ParquetFile(source, buffer_size=CHUNK_CHARS, pre_buffer=False)
                if key not in file.schema_arrow.names:
                    raise InputError(f"{self.name}: {_no_such_field(key, file.schema_arrow.names)}")
                for batch in file.iter_batches(256, columns=[key], use_threads=False):
                    for value in batch.column(0).to_pylist():
                        if not isinstance(value, str | None):
                            raise InputError(f"{self.name}: {_not_text(key, type(value).__name__)}")
                        yield [value or ""]
            except arrow.ArrowException as error:
                raise OSError(str(error)) from error


def _no_such_field(key: str, fields: Iterable[str]) -> str:
    names = ", ".join(itertools.islice(fields, 30))[:500]
    return f"no field '{key}'. Leave the file out, or set data.text_field to one of: {names}"


def _not_text(key: str, kind: str) -> str:
    return f"expected text in '{key}' but found a {kind}. Set data.text_field to a field of text."


def _too_long(line: int) -> _BadRecord:
    return _BadRecord(
        line,
        f"the record is broken or over the limit of {MAX_RECORD_CHARS:,} characters. "
        "Split it, or save it as a .txt file, which may be of any size.",
    )


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise UnicodeError("it has NUL characters, as UTF-16 and binary files do")
    return text


def _chunks(text: IO[str]) -> Iterator[str]:
    while chunk := text.read(CHUNK_CHARS):
        yield _without_nul(chunk)


def _lines(text: IO[str]) -> Iterator[str]:
    read_line = functools.partial(text.readline, MAX_RECORD_CHARS + 1)
    for number, line in enumerate(iter(read_line, ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise _too_long(number)
        yield _without_nul(line).lstrip("\ufeff")  # joined files have a mark at each seam


def _split(chunks: Iterator[str], separator: str) -> Iterator[Document]:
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


def _json_lines(text: IO[str], _key: str) -> NumberedRecords:
    for number, line in enumerate(_lines(text), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _broken_json(number, error) from error


def _broken_json(line: int, error: Exception) -> _BadRecord:
    return _BadRecord(line, f"broken JSON ({getattr(error, 'msg', error)}). Fix or remove it.")


class _JsonValues:
    """The elements of a JSON array, or objects one after another, without holding the file."""

    _SPACE = re.compile(r"[\s\ufeff]*")

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._at, self._line = text, "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def __iter__(self) -> NumberedRecords:
        while self._peek():
            if self._take("["):
                while not self._take("]"):
                    yield self._value()
                    if not self._take(",") and self._peek() != "]":
                        raise _broken_json(self._line, ValueError("expected ',' or ']'"))
            else:
                yield self._value()

    def _read_more(self) -> bool:
        rest = self._buffer[self._at :]
        if len(rest) > MAX_RECORD_CHARS:
            raise _too_long(self._line)
        more = self._text.read(min(max(CHUNK_CHARS, len(rest)), MAX_RECORD_CHARS + 1 - len(rest)))
        self._buffer, self._at = rest + _without_nul(more), 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _peek(self) -> str:
        while True:
            space = self._SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _value(self) -> tuple[int, Any]:
        self._peek()
        line = self._line
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                where = line + self._buffer.count("\n", self._at, error.pos)
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not (cut_off and self._read_more()):
                    raise _broken_json(where, error) from error
            except (ValueError, RecursionError) as error:
                raise _broken_json(line, error) from error
            else:
                self._advance(end)
                return line, value


def _table(delimiters: str, text: IO[str], key: str) -> NumberedRecords:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines, before_header = _lines(text), 0
    for first in lines:
        if first.strip(" \n" + delimiters) and not first.startswith("sep="):  # Excel's hint
            break
        before_header += 1
    else:
        return
    # Spreadsheets in much of Europe write ';'. The right delimiter is the one that finds the field.
    headers = [next(csv.reader([first], delimiter=d)) for d in delimiters]
    folded = [[name.strip().casefold() for name in names] for names in headers]
    wanted = key.casefold()
    best = max(range(len(folded)), key=lambda i: (wanted in folded[i], len(folded[i])))
    header, delimiter = folded[best], delimiters[best]
    if wanted not in header:
        raise _BadRecord(before_header + 1, _no_such_field(key, headers[best]))
    if header.count(wanted) > 1:
        raise _BadRecord(before_header + 1, f"two columns are named '{key}'. Rename one.")
    column, named_columns = (
        header.index(wanted),
        max(i for i, name in enumerate(header) if name) + 1,
    )
    rows = csv.reader(lines, delimiter=delimiter, strict=True)
    line = before_header + 2
    try:
        for row in rows:
            if any(row[named_columns:]) or (any(map(str.strip, row)) and len(row) <= column):
                raise csv.Error(f"{len(row)} cells under {len(header)} headings")
            if row:
                yield line, row[column] if column < len(row) else None
            line = before_header + 2 + rows.line_num
    except csv.Error as error:
        advice = "Put text in double quotes, and double the quotes inside it."
        raise _BadRecord(line, f"broken row ({error}). {advice}") from error


RECORD_READERS: dict[str, Callable[[IO[str], str], NumberedRecords]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": lambda text, _key: iter(_JsonValues(text)),
    ".csv": functools.partial(_table, ",;\t|"),
    ".tsv": functools.partial(_table, "\t"),
}

"""Reads JSON, Parquet and Arrow files as records, each with the number of its line or row."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import ijson

from ivme_train.data.read.containers import StoredFile
from ivme_train.errors import import_extra

MAX_RECORD_CHARS = 2**25  # about ten times War and Peace
_FED_CHARS = 2**16  # The JSON parser is given this much at a time.
_BATCH_ROWS = 256
# The C backend would turn half a surrogate pair into a question mark, and say nothing.
_JSON = ijson.get_backend("python")
_STRING_OR_NAN = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?)|NaN|-?Infinity')

NumberedRecords = Iterator[tuple[int, Any]]
Lines = Callable[[], Iterator[str]]  # Each call reads the file from its start.
ChooseColumns = Callable[[list[str]], list[str]]


class BadRecord(Exception):
    """A record that cannot be read. Whoever knows the file's name adds it."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def lines_of(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the lines of a stream of chunks. A line over the limit for a record comes in parts."""
    parts: list[str] = []
    size = 0
    for chunk in chunks:
        *line_ends, rest = chunk.split("\n")
        for line_end in line_ends:
            # Joined files have a byte-order mark at each seam.
            yield "".join([*parts, line_end, "\n"]).lstrip("\ufeff")
            parts, size = [], 0
        parts.append(rest)
        size += len(rest)
        if size > MAX_RECORD_CHARS:
            yield "".join(parts)
            parts, size = [], 0
    if size:
        yield "".join(parts).lstrip("\ufeff")


def whole_lines(lines: Iterable[str]) -> Iterator[str]:
    """Pass the lines on, and refuse one that is over the limit for a record."""
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_RECORD_CHARS:
            raise _too_long(number)
        yield line


def json_lines(lines: Lines, field: str) -> NumberedRecords:
    """Yield the value on each line."""
    first_line = next((line.strip() for line in lines() if line.strip()), "")
    is_array = first_line.startswith("[") and not _is_list_of_turns(first_line, field)
    if is_array or first_line == "{":  # It is plain JSON under the wrong name.
        yield from json_values(lines, field)
        return
    for number, line in enumerate(whole_lines(lines()), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _broken_json(number, error) from error


def json_values(lines: Lines, field: str) -> NumberedRecords:
    """Yield an array's elements, objects in a row, or the elements of a list on `field`'s path."""
    list_path = _path_of_record_list(lines, field)
    prefix = "" if list_path is None else f"{list_path}.item".lstrip(".")
    if list_path == "" and _is_turn(next(_items(lines, prefix), (0, None))[1], field):
        prefix = ""  # Each array is one conversation.
    for line, record in _items(lines, prefix):
        yield line, {list_path: record} if list_path else record


def columnar_rows(file: StoredFile, is_parquet: bool, choose: ChooseColumns) -> NumberedRecords:
    """Yield the rows of a Parquet or Arrow file, with the columns that `choose` picks."""
    arrow = import_extra("pyarrow", "parquet")
    number = 0
    with file.open_seekable() as content:
        try:
            batches = _parquet_batches(content, choose) if is_parquet else _arrow_batches(content)
            for batch in batches:
                columns = batch.select(choose(batch.schema.names))
                for start in range(0, len(batch), _BATCH_ROWS):
                    for row in columns.slice(start, _BATCH_ROWS).to_pylist():
                        number += 1
                        yield number, row
        except arrow.ArrowException as error:
            raise OSError(str(error)) from error


def _is_turn(value: Any, field: str) -> bool:
    """Return whether an array's element is a turn of a conversation, and no record of its own."""
    if not isinstance(value, dict) or field in value:
        return False
    return value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"}


def _is_list_of_turns(line: str, field: str) -> bool:
    try:
        return _is_turn(json.loads(line)[0], field)
    except (ValueError, IndexError, RecursionError):
        return False


def _items(lines: Lines, prefix: str) -> NumberedRecords:
    return _parse_by_line(lines, functools.partial(_JSON.items_coro, prefix=prefix))


def _path_of_record_list(lines: Lines, field: str) -> str | None:
    """Return where the first value keeps its records: "" if it is an array, None if it is one."""
    for _, (path, event, _) in _parse_by_line(lines, _JSON.parse_coro):
        if event == "start_array" and (not path or field.startswith(f"{path}.")):
            return str(path)
        if not path and event not in ("start_map", "map_key"):
            break
    return None


def _parse_by_line(lines: Lines, parser: Callable[..., Any]) -> NumberedRecords:
    """Feed an ijson parser a line at a time, so that what it finds or refuses has a line."""
    found = ijson.sendable_list()
    feed = parser(found, multiple_values=True)
    line = 1
    pending_chars = 0  # since the parser last found something
    starts_line = True
    has_content = False
    try:
        for text in lines():
            if starts_line and ("NaN" in text or "Infinity" in text):  # Python writes these.
                text = _STRING_OR_NAN.sub(lambda match: match[1] or "null", text)
            for start in range(0, len(text), _FED_CHARS):
                part = text[start : start + _FED_CHARS]
                feed.send(part.encode())
                pending_chars = 0 if found else pending_chars + len(part)
                if pending_chars > MAX_RECORD_CHARS:
                    raise _too_long(line)
                yield from ((line, value) for value in found)
                found.clear()
            has_content = has_content or not text.isspace()
            starts_line = text.endswith("\n")
            if starts_line:
                line += 1
        if has_content:
            feed.close()
            yield from ((line, value) for value in found)
    except UnicodeError:
        raise
    except (ijson.JSONError, ValueError) as error:
        raise _broken_json(line, error) from error
    finally:
        with contextlib.suppress(ijson.JSONError, ValueError):  # It may stop inside a value.
            feed.close()


def _parquet_batches(content: IO[bytes], choose: ChooseColumns) -> Any:
    parquet = import_extra("pyarrow.parquet", "parquet")
    file = parquet.ParquetFile(content, buffer_size=2**20, pre_buffer=False)
    columns = choose(file.schema_arrow.names)
    return file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)


def _arrow_batches(content: IO[bytes]) -> Any:
    """Return the batches of either of Arrow's two formats. `datasets` saves the streaming one."""
    ipc = import_extra("pyarrow.ipc", "parquet")
    is_stream = content.read(6) != b"ARROW1"
    content.seek(0)
    if is_stream:
        return ipc.open_stream(content)
    file = ipc.open_file(content)
    return map(file.get_batch, range(file.num_record_batches))


def _too_long(line: int) -> BadRecord:
    return BadRecord(
        line,
        f"the record is broken or over the limit of {MAX_RECORD_CHARS:,} characters. If it wraps a "
        "list of records, name that, as in data.text_field=data.text. Otherwise split it, or save "
        "it as a .txt file, which may be of any size.",
    )


def _broken_json(line: int, error: Exception) -> BadRecord:
    cause = re.sub(r" at \d+$", "", str(getattr(error, "msg", error)))[:100]
    return BadRecord(
        line, f"broken JSON ({cause}). Fix or remove it. To read plain text, add data.format=text."
    )

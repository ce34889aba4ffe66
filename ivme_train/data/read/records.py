"""Records out of JSON, Parquet and Arrow, each with its line or row."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import ijson

from ivme_train.data.read.containers import Packed
from ivme_train.errors import import_extra

MAX_RECORD_CHARS = 2**25  # about ten times War and Peace
# The C backend would turn half a surrogate pair into a question mark, and say nothing.
_JSON = ijson.get_backend("python")
_STRING_OR_NAN = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?)|NaN|-?Infinity')

NumberedRecords = Iterator[tuple[int, Any]]
Lines = Callable[[], Iterator[str]]  # reads the file again each time


class BadRecord(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def too_long(line: int) -> BadRecord:
    return BadRecord(
        line,
        f"the record is broken or over the limit of {MAX_RECORD_CHARS:,} characters. If it wraps a "
        "list of records, name that, as in data.text_field=data.text. Otherwise split it, or save "
        "it as a .txt file, which may be of any size.",
    )


def lines_of(chunks: Iterable[str]) -> Iterator[str]:
    """A line over the limit arrives in parts."""
    parts, size = list[str](), 0
    for chunk in chunks:
        *whole, rest = chunk.split("\n")
        for line in whole:
            # Joined files have a byte-order mark at each seam.
            yield "".join([*parts, line, "\n"]).lstrip("\ufeff")
            parts, size = [], 0
        parts.append(rest)
        if (size := size + len(rest)) > MAX_RECORD_CHARS:
            yield "".join(parts)
            parts, size = [], 0
    if size:
        yield "".join(parts).lstrip("\ufeff")


def whole_lines(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_RECORD_CHARS:
            raise too_long(number)
        yield line


def json_lines(lines: Lines, field: str) -> NumberedRecords:
    first = next(filter(None, map(str.strip, lines())), "")
    if first.startswith("[") or first == "{":  # plain JSON under the wrong name
        yield from json_values(lines, field)
        return
    for number, line in enumerate(whole_lines(lines()), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _broken(number, error) from error


def json_values(lines: Lines, field: str) -> NumberedRecords:
    """An array's elements, objects in a row, or the elements of a list on the way to `field`."""
    wrapper = None
    for _, (path, event, _) in _pushed(lines, _JSON.parse_coro):
        if event == "start_array" and (not path or field.startswith(f"{path}.")):
            wrapper = path
        if wrapper is not None or (not path and event not in ("start_map", "map_key")):
            break
    prefix = "" if wrapper is None else f"{wrapper}.item".lstrip(".")
    for line, record in _pushed(lines, functools.partial(_JSON.items_coro, prefix=prefix)):
        yield line, {wrapper: record} if wrapper else record


def _pushed(lines: Lines, parser: Callable[..., Any]) -> NumberedRecords:
    """Feeds ijson a line at a time, so that what it finds or refuses has a line."""
    found, line, waiting, at_start, has_begun = ijson.sendable_list(), 1, 0, True, False
    feed = parser(found, multiple_values=True)
    try:
        for text in lines():
            if at_start and ("NaN" in text or "Infinity" in text):  # as Python writes them
                text = _STRING_OR_NAN.sub(lambda match: match[1] or "null", text)
            for start in range(0, len(text), 2**16):
                feed.send((part := text[start : start + 2**16]).encode())
                if (waiting := 0 if found else waiting + len(part)) > MAX_RECORD_CHARS:
                    raise too_long(line)
                yield from ((line, value) for value in found)
                found.clear()
            at_start, has_begun = text.endswith("\n"), has_begun or not text.isspace()
            line += at_start
        if has_begun:
            feed.close()
            yield from ((line, value) for value in found)
    except UnicodeError:
        raise
    except (ijson.JSONError, ValueError) as error:
        raise _broken(line, error) from error
    finally:
        with contextlib.suppress(ijson.JSONError, ValueError):  # it was left in the middle
            feed.close()


def _broken(line: int, error: Exception) -> BadRecord:
    cause = re.sub(r" at \d+$", "", str(getattr(error, "msg", error)))[:100]
    return BadRecord(
        line, f"broken JSON ({cause}). Fix or remove it. To read plain text, add data.format=text."
    )


def columnar(
    file: Packed, is_parquet: bool, choose: Callable[[list[str]], list[str]]
) -> NumberedRecords:
    """`choose` says which of the columns to read."""
    arrow = import_extra("pyarrow", "parquet")
    row = 0
    with file.open_to_seek() as stream:
        try:
            for batch in _parquet(stream, choose) if is_parquet else _arrow(stream):
                chosen = batch.select(choose(batch.schema.names))
                for start in range(0, len(batch), 256):
                    for record in chosen.slice(start, 256).to_pylist():
                        yield (row := row + 1), record
        except arrow.ArrowException as error:
            raise OSError(str(error)) from error


def _parquet(stream: IO[bytes], choose: Callable[[list[str]], list[str]]) -> Any:
    parquet = import_extra("pyarrow.parquet", "parquet")
    file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    return file.iter_batches(256, columns=choose(file.schema_arrow.names), use_threads=False)


def _arrow(stream: IO[bytes]) -> Any:
    ipc, has_index = import_extra("pyarrow.ipc", "parquet"), stream.read(6) == b"ARROW1"
    stream.seek(0)
    if not has_index:
        return ipc.open_stream(stream)
    file = ipc.open_file(stream)
    return map(file.get_batch, range(file.num_record_batches))

"""Records out of CSV and TSV, as spreadsheets, databases and scripts write them.

Stored runs were trained on what these rules read, so a change to them needs a new data.version.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ivme_train.data.read import records
from ivme_train.data.read.records import BadRecord, Lines, NumberedRecords, whole_lines

LINES_ABOVE_HEADER = 100
BACKSLASHED: dict[str, Any] = {"escapechar": "\\"}
UNQUOTED: dict[str, Any] = {"quoting": csv.QUOTE_NONE}


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool  # a space follows each delimiter


def table_rows(
    lines: Lines, delimiters: str, is_wanted: Callable[[str], bool], version: int
) -> NumberedRecords:
    """Each row by its headings, in lower case."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD_CHARS))
    if header := _find_header(lines, delimiters, is_wanted):
        if twice := [n for n in header.names if is_wanted(n) and header.names.count(n) > 1]:
            raise BadRecord(header.line, f"two columns are named '{twice[0]}'. Rename one.")
        needed = max((i for i, name in enumerate(header.names) if is_wanted(name)), default=0)
        dialect = _dialect(lines, header, needed) if version > 1 else {}
        for line, row in _rows(lines, header, needed, dialect):
            # Files that were joined repeat the header.
            if not (version > 1 and len(row) > 1 and _folded(row) == header.names):
                yield line, dict(itertools.zip_longest(header.names, row[: len(header.names)]))


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _find_header(lines: Lines, delimiters: str, is_wanted: Callable[[str], bool]) -> _Header | None:
    """The first line that names the field. Failing that, the widest, for the error to list."""
    candidates = []
    for number, line in enumerate(itertools.islice(whole_lines(lines()), LINES_ABOVE_HEADER), 1):
        if line.strip(" \n" + delimiters) and not line.startswith("sep="):  # Excel's hint
            for mark in delimiters:
                names = _folded(next(csv.reader([line], delimiter=mark, skipinitialspace=True)))
                is_spaced = len(names) > 1 and not re.search(rf"{re.escape(mark)}(?! )", line)
                candidates.append(_Header(number, mark, names, is_spaced))
            if found := [c for c in candidates[-len(delimiters) :] if any(map(is_wanted, c.names))]:
                return max(found, key=lambda header: len(header.names))
    return max(candidates, key=lambda header: sum(map(bool, header.names)), default=None)


def _dialect(lines: Lines, header: _Header, needed: int) -> dict[str, Any]:
    """The first way of quoting that reads the whole file."""
    spaced = {"skipinitialspace": header.is_spaced}

    def reads(dialect: dict[str, Any]) -> bool:
        try:
            return all(_rows(lines, header, needed, spaced | dialect))
        except BadRecord:
            return False

    if header.delimiter not in "\t|":
        return spaced | (BACKSLASHED if not reads({}) and reads(BACKSLASHED) else {})
    # Scripts join cells with tabs and quote nothing. A quotation mark is then part of the prose.
    cell = rf'(?:"(?:[^"]|"")*+"|[^"{header.delimiter}\n]*+)'
    as_a_writer_quotes = re.compile(rf"{cell}(?:[{header.delimiter}]{cell})*+\n?")
    has_bare_quotes = has_uneven_lines = False
    for line in filter(str.strip, itertools.islice(lines(), header.line, None)):
        has_uneven_lines |= line.count(header.delimiter) != len(header.names) - 1
        has_bare_quotes |= '"' in line and not as_a_writer_quotes.fullmatch(line)
    if has_bare_quotes and not has_uneven_lines and len(header.names) > 1:
        return spaced | UNQUOTED
    return spaced | (UNQUOTED if not reads({}) and reads(UNQUOTED) else {})


def _rows(lines: Lines, header: _Header, needed: int, dialect: dict[str, Any]) -> NumberedRecords:
    below = itertools.islice(whole_lines(lines()), header.line, None)
    rows, line = (
        csv.reader(below, delimiter=header.delimiter, strict=True, **dialect),
        header.line + 1,
    )
    named = max((i for i, name in enumerate(header.names) if name), default=0) + 1
    try:
        for row in rows:
            if any(row[named:]) or (any(map(str.strip, row)) and len(row) <= needed):
                raise csv.Error(f"{len(row)} cells under {len(header.names)} headings")
            if len(row) > 1 or "".join(row).strip():  # or else the line is blank
                yield line, row
            line = header.line + 1 + rows.line_num
    except csv.Error as error:
        advice = "Put text in double quotes, and double the quotes inside it."
        raise BadRecord(line, f"broken row ({error}). {advice}") from error

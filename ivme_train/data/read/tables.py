"""Records out of CSV and TSV."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ivme_train.data.read import records
from ivme_train.data.read.records import BadRecord, Lines, NumberedRecords, whole_lines

DELIMITERS = ",;\t|"
LINES_ABOVE_HEADER = 100  # spreadsheets often have a title there


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool = False  # a space follows each delimiter


def table_rows(lines: Lines, is_wanted: Callable[[str], bool], default: str) -> NumberedRecords:
    """Each row by its headings, in lower case. A single column has the `default` delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD_CHARS))
    header = _find_header(lines, default + DELIMITERS, is_wanted)
    if twice := [n for n in header.names if is_wanted(n) and header.names.count(n) > 1]:
        raise BadRecord(header.line, f"two columns are named '{twice[0]}'. Rename one.")
    needed = max((i for i, name in enumerate(header.names) if is_wanted(name)), default=0)
    named = max((i for i, name in enumerate(header.names) if name), default=0) + 1
    for line, row in _rows(lines, header, _quoting(lines, header)):
        if any(row[named:]) or (any(map(str.strip, row)) and len(row) <= needed):
            raise _broken(line, f"{len(row)} cells under {len(header.names)} headings")
        if len(row) == 1 or _folded(row) != header.names:  # joined files repeat the header
            yield line, dict(itertools.zip_longest(header.names, row[: len(header.names)]))


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _find_header(lines: Lines, delimiters: str, is_wanted: Callable[[str], bool]) -> _Header:
    """The first line that names the field. Failing that, the widest, for the error to list."""
    widest = _Header(0, ",", [])
    for number, line in enumerate(itertools.islice(whole_lines(lines()), LINES_ABOVE_HEADER), 1):
        readings = []
        for mark in delimiters:
            names = _folded(next(csv.reader([line], delimiter=mark, skipinitialspace=True)))
            is_spaced = 0 < line.count(mark) == line.count(f"{mark} ")
            readings.append(_Header(number, mark, names, is_spaced))
        if found := [header for header in readings if any(map(is_wanted, header.names))]:
            return max(found, key=lambda header: len(header.names))
        widest = max(widest, *readings, key=lambda header: sum(map(bool, header.names)))
    return widest


def _quoting(lines: Lines, header: _Header) -> Any:
    """Scripts often join cells with tabs and quote nothing, so quotation marks are prose.

    Such a file has every cell on every line, and reading it as quoted fails or joins lines.
    """
    if header.delimiter not in "\t|":
        return csv.QUOTE_MINIMAL
    sizes = (len(row) for _, row in _rows(lines, header, csv.QUOTE_NONE))
    is_even = len(header.names) > 1 and all(size == len(header.names) for size in sizes)
    try:
        joins = any("\n" in "".join(row) for _, row in _rows(lines, header, csv.QUOTE_MINIMAL))
    except BadRecord:
        return csv.QUOTE_NONE
    return csv.QUOTE_NONE if is_even and joins else csv.QUOTE_MINIMAL


def _rows(lines: Lines, header: _Header, quoting: Any) -> NumberedRecords:
    below = itertools.islice(whole_lines(lines()), header.line, None)
    dialect = {"quoting": quoting, "skipinitialspace": header.is_spaced}
    rows = csv.reader(below, delimiter=header.delimiter, strict=True, **dialect)
    line = header.line + 1
    try:
        for row in rows:
            if len(row) > 1 or "".join(row).strip():  # or else the line is blank
                yield line, row
            line = header.line + 1 + rows.line_num
    except csv.Error as error:
        raise _broken(line, str(error)) from error


def _broken(line: int, cause: str) -> BadRecord:
    advice = "Put text in double quotes, and double the quotes inside it."
    return BadRecord(line, f"broken row ({cause}). {advice}")

"""Reads CSV and TSV tables as records, with the `csv` module.

The header gives the delimiter. `csv.Sniffer` is no help here: cells of prose are full of commas,
quotes and line ends, and it misreads most such tables without an error.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ivme_train.data.read import records
from ivme_train.data.read.records import BadRecord, Lines, NumberedRecords, whole_lines

DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;"}
LINES_ABOVE_HEADER = 100  # Reports begin with a title.
BACKSLASHED: dict[str, Any] = {"escapechar": "\\"}  # as Spark and MySQL write quotes
UNQUOTED: dict[str, Any] = {"quoting": csv.QUOTE_NONE}  # as a script joins cells with tabs


@dataclass(frozen=True)
class Header:
    """A table's header line."""

    line: int
    delimiter: str
    names: list[str]  # in lower case
    is_spaced: bool  # A space follows each delimiter.
    wanted: list[int]  # the columns that can hold the text


def table_rows(lines: Lines, table_format: str, headings: Collection[str]) -> NumberedRecords:
    """Yield each row by its column names. The header is the first line with one of `headings`."""
    header = find_header(lines, table_format, headings)
    if header is None:
        return
    options = {"skipinitialspace": header.is_spaced} | _quoting(lines, header)
    for line, cells in read_rows(lines, header, options):
        repeats_header = len(cells) > 1 and _folded(cells) == header.names  # as joined files do
        if not repeats_header:
            yield line, dict(itertools.zip_longest(header.names, cells[: len(header.names)]))


def find_header(lines: Lines, table_format: str, headings: Collection[str]) -> Header | None:
    """Return the first line with one of `headings`, or else the widest, for an error to list."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD_CHARS))
    delimiters = DELIMITERS[table_format]
    others: list[Header] = []
    for number, line in enumerate(itertools.islice(whole_lines(lines()), LINES_ABOVE_HEADER), 1):
        if not line.strip(" \n" + delimiters) or line.startswith("sep="):  # Excel writes "sep=;".
            continue
        readings = [_as_header(line, number, delimiter, headings) for delimiter in delimiters]
        matches = [reading for reading in readings if reading.wanted]
        if matches:
            header = max(matches, key=lambda match: len(match.names))
            for name in (header.names[column] for column in header.wanted):
                if header.names.count(name) > 1:
                    raise BadRecord(number, f"two columns are named '{name}'. Rename one.")
            return header
        others += readings
    return max(others, key=lambda header: sum(map(bool, header.names)), default=None)


def read_rows(lines: Lines, header: Header, options: dict[str, Any]) -> NumberedRecords:
    """Yield the cells of each row that is not blank. `options` are those of `csv.reader`."""
    body = itertools.islice(whole_lines(lines()), header.line, None)
    reader = csv.reader(body, delimiter=header.delimiter, strict=True, **options)
    fewest_cells = max(header.wanted, default=0) + 1
    most_cells = max((column for column, name in enumerate(header.names) if name), default=0) + 1
    line = header.line + 1
    try:
        for cells in reader:
            has_text = any(cell.strip() for cell in cells)
            if any(cells[most_cells:]) or (has_text and len(cells) < fewest_cells):
                raise csv.Error(f"{len(cells)} cells under {len(header.names)} headings")
            if has_text or len(cells) > 1:
                yield line, cells
            line = header.line + 1 + reader.line_num
    except csv.Error as error:
        advice = "Put text in double quotes, and double the quotes inside it."
        raise BadRecord(line, f"broken row ({error}). {advice}") from error


def _as_header(line: str, number: int, delimiter: str, headings: Collection[str]) -> Header:
    names = _folded(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
    is_spaced = len(names) > 1 and line.count(delimiter) == line.count(f"{delimiter} ")
    wanted = [column for column, name in enumerate(names) if name in headings]
    return Header(number, delimiter, names, is_spaced, wanted)


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _quoting(lines: Lines, header: Header) -> dict[str, Any]:
    """Return the options for the table's quotes, which are none if it follows the standard."""
    may_be_unquoted = header.delimiter in "\t|"
    if may_be_unquoted and _quotes_are_prose(lines, header):
        return UNQUOTED
    for quoting in ({}, UNQUOTED if may_be_unquoted else BACKSLASHED):
        try:
            for _ in read_rows(lines, header, {"skipinitialspace": header.is_spaced} | quoting):
                pass
        except BadRecord:
            continue
        return quoting
    return {}  # The table is broken, and the error is given in the standard's terms.


def _quotes_are_prose(lines: Lines, header: Header) -> bool:
    """Return whether each line is a whole row, and some have quotes that no CSV writer makes.

    Read by the standard, a speech that runs over several rows would merge them without an error.
    """
    cell = rf'(?:"(?:[^"]|"")*+"|[^"{header.delimiter}\n]*+)'
    standard_row = re.compile(rf"{cell}(?:[{header.delimiter}]{cell})*+\n?")
    has_bare_quotes = False
    for line in filter(str.strip, itertools.islice(lines(), header.line, None)):
        if line.count(header.delimiter) != len(header.names) - 1:
            return False
        if '"' in line and not standard_row.fullmatch(line):
            has_bare_quotes = True
    return has_bare_quotes and len(header.names) > 1

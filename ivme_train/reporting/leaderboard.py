"""Shows the ranking as a table on the terminal, and writes it as a CSV file."""

from __future__ import annotations

import csv
import functools
import io
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ivme_train.migrations.reports import RETIRED_COLUMNS
from ivme_train.outputs import replacing
from ivme_train.reporting.findings import best_rates, findings, saw_unequal_text
from ivme_train.reporting.terminal import Terminal, literal, number, plain_table
from ivme_train.runs.entries import Entry
from ivme_train.runs.ranking import Row, best_first, by_validation_text, rank
from ivme_train.text import printable

SHOWN_KEYS = 4
APART = (
    "These runs were scored on different validation texts, so each text has its own ranking. "
    "To compare them, give all the same data.val_path."
)


@dataclass(frozen=True)
class Board:
    """The ranking of the runs that were scored on one text."""

    title: str  # empty if it is the only one
    rows: list[Row]

    def table(self, keys: list[str]) -> tuple[list[str], list[str], list[list[str]]]:
        """Return the headings of the text columns, those of the number columns, and the cells."""
        costs = self._costs_differ()
        errors = any(row.standard_error for row in self.rows)
        errors = errors and not self.rows[0].entries[0].in_search
        sources = list(self.rows[0].entries[0].summary.get("sources", {}))
        cells = [
            [
                "" if row.mean is None else str(place),
                *(str(row.values[key]) for key in keys),
                row.status,
                *(_cost_cells(row.entries[0]) if costs else ()),
                *(_source_cell(row, name) for name in sources),
                _score_text(row),
                *([number(row.standard_error, ".4f")] if errors else ()),
            ]
            for place, row in enumerate(self.rows, 1)
        ]
        numbers = ["tokens", "seconds"] if costs else []
        numbers += [*(f"{name} (epochs)" for name in sources), "bits per byte"]
        if errors:
            numbers.append("std. error")
        return ["rank", *keys, "status"], numbers, cells

    def _costs_differ(self) -> bool:
        specs = [row.entries[0].spec for row in self.rows]
        shapes = {(spec.model, spec.batch_size, spec.seq_len) for spec in specs if spec}
        return len(shapes) > 1 or saw_unequal_text(self.rows)


def boards(entries: list[Entry]) -> list[Board]:
    """Return a ranking for each validation text."""
    groups = by_validation_text(entries)

    def title(place: int, group: list[Entry]) -> str:
        size = next(entry.summary["data"] for entry in group if entry.summary).get("val_bytes", 0)
        return f"Validation text {place}, of {size:,} bytes"

    return [
        Board(title(place, group) if len(groups) > 1 else "", rank(group))
        for place, group in enumerate(groups, 1)
    ]


def _score_text(row: Row) -> str:
    spread = f" ± {statistics.stdev(row.scores):.4f}" if len(row.scores) > 1 else ""
    return number(row.mean, ".4f") + spread


def _source_cell(row: Row, name: str) -> str:
    own = [entry.summary.get("sources", {}).get(name, {}) for entry in row.entries]
    scores = [source["val_bpb"] for source in own if source.get("val_bpb")]
    return f"{statistics.fmean(scores):.4f} ({own[0].get('epochs', 0):.2g})" if scores else "-"


def _cost_cells(entry: Entry) -> list[str]:
    return [number(entry.tokens, ","), number(entry.summary.get("train_seconds"), ",.1f")]


def show_leaderboard(terminal: Terminal, entries: list[Entry], most: int | None = None) -> None:
    """Print each ranking with its findings. `most` limits the rows."""
    every = boards(entries)
    for board in every:
        keys = list(board.rows[0].values)
        shown = keys[:SHOWN_KEYS] if "run" in keys else keys
        if board.rows[0].entries[0].in_search:  # Its many keys must fit the screen.
            shown = [key for key in shown if key != "steps"]
        left, right, cells = board.table(shown)
        table = plain_table(_wrapped(left), right)
        for row in cells[:most]:
            style = "bold green" if row[0] == "1" else None if row[0] else "yellow"
            table.add_row(*map(literal, row), style=style)
        title = f"\n{board.title}" if board.title else ""
        terminal.console.print(literal(title, "bold"), table, "")
        _show_best_rates(terminal, board)
        if "run" in keys and shown != keys:
            terminal.notice(f"The report lists {len(keys) - len(shown)} more settings that differ.")
        for finding in findings(board.rows):
            terminal.notice(finding, "yellow")
    if len(every) > 1:
        terminal.notice(APART, "yellow")


def _show_best_rates(terminal: Terminal, board: Board) -> None:
    headings, cells = best_rates(board.rows)
    table = plain_table(headings, [])
    for row in cells:
        table.add_row(*map(literal, row))
    if cells:
        terminal.console.print(table, "")


def _wrapped(headings: list[str]) -> list[str]:
    """Break long headings over several lines, so that many keys fit the screen."""
    if sum(map(len, headings)) < 50:
        return headings
    return [
        heading.removeprefix("optim.").replace(".", "\n").replace("_", "\n") for heading in headings
    ]


def write_csv(path: Path, entries: list[Entry]) -> None:
    """Write a line for each job, best first."""
    text = io.StringIO()
    writer = csv.writer(text)
    results = ["val_bpb", "val_loss", "status", "dir", "val_text", "tokens_seen", "train_seconds"]
    writer.writerow(map(_inert, ["rank", *entries[0].values, *results, "val_bpb_stderr"]))
    for val_text, group in enumerate(by_validation_text(entries), 1):
        for place, entry in enumerate(best_first(group), 1):
            row = [
                entry.val_bpb and place,
                *entry.values.values(),
                *(entry.val_bpb, entry.summary.get("val_loss"), entry.status),
                entry.folder.path.relative_to(path.parent).as_posix(),
                *(val_text, entry.tokens, entry.summary.get("train_seconds")),
                entry.standard_error,
            ]
            writer.writerow(map(_inert, row))
    content = text.getvalue()
    is_ours = functools.partial(_has_only_our_columns, content)
    with replacing(path, is_ours, "a leaderboard") as partial:
        partial.write_bytes(content.encode(errors="backslashreplace"))


def _has_only_our_columns(new: str, path: Path) -> bool:
    """Return whether a leaderboard has no column that the user has added to it."""
    ours = {*next(csv.reader(io.StringIO(new))), *RETIRED_COLUMNS}
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        header, *rows = [*csv.reader(file)] or [[]]
    return set(header) <= ours and all(len(row) <= len(header) for row in rows)


def _inert(cell: Any) -> Any:
    """Return a cell that a spreadsheet shows as text, even if it starts like a formula."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{printable(cell)}" if is_formula else printable(cell)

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
from ivme_train.runs.ranking import Row, by_validation_text, rank
from ivme_train.sweeps.comparison import Difference, compare, difference_fields
from ivme_train.text import printable

SHOWN_KEYS = 4
BEHIND = "behind, 95%"  # the heading of the difference from rank 1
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
        best = self.rows[0].entries[0]
        has_clean = any(row.entries[0].summary.get("clean_val_bpb") for row in self.rows)
        has_gaps = len(self.rows) > 1 and bool(self.rows[1].scores) and not best.in_search
        sources = list(best.summary.get("sources", {}))
        cells = [
            [
                "" if row.mean is None else str(place),
                *(str(row.values[key]) for key in keys),
                row.status,
                *(_cost_cells(row.entries[0]) if costs else ()),
                *(_source_cell(row, name) for name in sources),
                _score_text(row),
                *([_clean_cell(row)] if has_clean else ()),
                *([str(self.behind_best(row) or "")] if has_gaps else ()),
            ]
            for place, row in enumerate(self.rows, 1)
        ]
        numbers = ["tokens", "seconds"] if costs else []
        numbers += [*(f"{name} (epochs)" for name in sources), "bits per byte"]
        if has_clean:
            numbers.append("clean")
        if has_gaps:
            numbers.append(BEHIND)
        return ["rank", *keys, "status"], numbers, cells

    def behind_best(self, row: Row) -> Difference | None:
        """Return how a row differs from the best one. That one itself has no difference."""
        return None if row is self.rows[0] else compare(row, self.rows[0])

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


def _clean_cell(row: Row) -> str:
    scores = [entry.summary.get("clean_val_bpb") for entry in row.entries if entry.val_bpb]
    known = [score for score in scores if isinstance(score, float)]
    return f"{statistics.fmean(known):.4f}" if known else "-"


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


def ranking_as_dicts(entries: list[Entry]) -> list[dict[str, Any]]:
    """Return the leaderboard's rows as `report --json` prints them."""
    return [
        {
            "rank": place if row.scores else None,
            "val_text": val_text,
            "values": row.values,
            "status": row.status,
            "val_bpb": row.mean,
            **difference_fields(board.behind_best(row)),
        }
        for val_text, board in enumerate(boards(entries), 1)
        for place, row in enumerate(board.rows, 1)
    ]


def write_csv(path: Path, entries: list[Entry]) -> None:
    """Write a line for each job, in the leaderboard's order.

    The seeds of a setting share its rank, and its difference from rank 1.
    """
    lines = []
    for val_text, board in enumerate(boards(entries), 1):
        for place, row in enumerate(board.rows, 1):
            behind = difference_fields(board.behind_best(row))
            for entry in row.entries:
                results = {
                    "val_bpb": entry.val_bpb,
                    "val_loss": entry.summary.get("val_loss"),
                    "status": entry.status,
                    "dir": entry.folder.path.relative_to(path.parent).as_posix(),
                    "val_text": val_text,
                    "tokens_seen": entry.tokens,
                    "train_seconds": entry.summary.get("train_seconds"),
                    "params": entry.params,
                    "tokens": entry.tokens,
                    "flops": entry.flops,
                    **behind,
                }
                swept = {
                    f"{key}_requested" if key in results else key: value
                    for key, value in entry.values.items()
                }
                lines.append({"rank": entry.val_bpb and place} | swept | results)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_inert, lines[0]))
    writer.writerows(map(_inert, line.values()) for line in lines)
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

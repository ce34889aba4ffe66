"""report.html: one file with no scripts and nothing to fetch."""

from __future__ import annotations

import base64
from html import escape
from pathlib import Path

from ivme_train.errors import InputError
from ivme_train.files import write_text
from ivme_train.reporting.findings import findings
from ivme_train.reporting.leaderboard import APART, Board, boards
from ivme_train.runs.entries import Entry
from ivme_train.text import printable

LEAD = "Ranked by validation bits per byte. Lower is better."
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 960px; margin: 2.5em auto; padding: 0 1em; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; }
h2 { margin-top: 2em; font-size: 1.2em; }
.scroll { max-height: 32em; overflow: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25em 1.6em .25em .4em; text-align: left; border-bottom: 1px solid #e4e4e4; }
th { position: sticky; top: 0; background: #fff; border-color: #222; }
.best { font-weight: 600; background: #eef6fb; }
.warning { color: #9a5b00; margin: .3em 0; }
.lead, figcaption { color: #666; }
figure { margin: 0; }
svg { max-width: 100%; height: auto; }
"""


def _text(value: object) -> str:
    return escape(printable(str(value)))


def refuse_foreign_file(path: Path) -> None:
    """A report replaces nothing but a report."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(2**14)
        if not start or (start.startswith(b"<!doctype html>") and LEAD.encode() in start):
            return
    raise InputError(f"{path} exists, and is not one of our reports. Name a new file with --out.")


def write_report(path: Path, entries: list[Entry], title: str) -> None:
    refuse_foreign_file(path)
    from ivme_train.reporting.figures import figures  # matplotlib is slow to import

    every = boards(entries)
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{_text(title)}</title><style>{STYLE}</style></head><body><h1>{_text(title)}</h1>",
        f'<p class="lead">{_lead(entries)}</p>',
        f'<p class="warning">{APART}</p>' * (len(every) > 1),
        *map(_board, every),
    ]
    for name, caption, svg in figures(entries):
        link = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
        parts.append(
            f"<h2>{name}</h2><figure>{svg}<figcaption>{caption} "
            f'<a download="{name}.svg" href="{link}">Save as SVG</a></figcaption></figure>'
        )
    try:
        write_text(path.resolve(), "\n".join([*parts, "</body></html>\n"]))
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose another file with --out."
        ) from error


def _board(board: Board) -> str:
    left, right, cells = board.table(list(board.rows[0].values))
    headings = "".join(f"<th>{_text(name)}</th>" for name in left + right)
    lines = (
        ('<tr class="best">' if row[0] == "1" else "<tr>")
        + "".join(f"<td>{_text(cell)}</td>" for cell in row)
        + "</tr>"
        for row in cells
    )
    return (
        f"<h2>{_text(board.title)}</h2>" * bool(board.title)
        + f'<div class="scroll"><table><tr>{headings}</tr>{"".join(lines)}</table></div>'
        + "".join(f'<p class="warning">{_text(text)}</p>' for text in findings(board.rows))
    )


def _lead(entries: list[Entry]) -> str:
    lead = LEAD
    steps = sum(entry.summary.get("steps", 0) for entry in entries)
    if shared := sum(entry.summary.get("inherited_steps", 0) for entry in entries):
        lead += f" Sharing trunks saved {shared:,} of {steps:,} steps."
    return lead

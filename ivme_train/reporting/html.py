"""Writes report.html, which is one file with no scripts and nothing to fetch."""

from __future__ import annotations

import base64
import hashlib
import html
from collections import defaultdict
from pathlib import Path

from ivme_train.migrations.reports import is_unsealed_report
from ivme_train.outputs import check_replaceable, replacing
from ivme_train.reporting.findings import best_rates, findings
from ivme_train.reporting.leaderboard import APART, BEHIND, SHOWN_KEYS, Board, boards
from ivme_train.reporting.setup import common_setup, setup
from ivme_train.reporting.verdicts import Verdicts
from ivme_train.runs.entries import Entry
from ivme_train.runs.ranking import Row
from ivme_train.text import printable

# The samples section shows at most this many runs, and this many steps of each.
MOST_RUNS, MOST_STEPS = 6, 6
DOCTYPE = b"<!doctype html>"
LEAD = "Ranked by validation bits per byte. Lower is better."
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 960px; margin: 2.5em auto; padding: 0 1em; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; }
h2 { margin-top: 2em; font-size: 1.2em; }
.scroll { max-height: 32em; overflow: auto; }
table { border-collapse: collapse; font-size: .9em; font-variant-numeric: tabular-nums; }
th, td { padding: .25em .7em .25em .4em; text-align: left; white-space: nowrap;
         border-bottom: 1px solid #e4e4e4; }
th { position: sticky; top: 0; background: #fff; border-color: #222; }
.best { font-weight: 600; background: #eef6fb; }
.warning { color: #9a5b00; margin: .3em 0; }
.note { margin: .3em 0; }
.lead, .note, figcaption, dt, small, summary { color: #666; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1em 1.2em; }
dd { margin: 0; overflow-wrap: anywhere; }
h3 { font-size: 1em; margin: 1.4em 0 .5em; }
.cards { display: grid; grid-template-columns: repeat(auto-fit, minmax(16em, 1fr)); gap: .7em; }
.cards > div { padding: .6em .8em; background: #f6f7f8; overflow-wrap: anywhere; }
.cards b, small { display: block; }
.cards p { margin: .2em 0 .5em; max-height: 20em; overflow: auto; }
.text { white-space: pre-wrap; overflow-wrap: anywhere; font-family: ui-monospace, monospace;
        font-size: .9em; }
figure { margin: 0; }
svg { max-width: 100%; height: auto; }
"""


def refuse_foreign_file(path: Path) -> None:
    """Raise unless `path` is free or holds one of our reports, unedited."""
    check_replaceable(path, _is_our_report, "a report")


def _sealed(page: bytes) -> bytes:
    """Return a page with a first line that holds its checksum, by which we know it again."""
    digest = hashlib.sha256(page).hexdigest().encode()
    return DOCTYPE + b"<!-- ivme-train " + digest + b" -->\n" + page


def _is_our_report(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(len(DOCTYPE)) != DOCTYPE:  # Another file may be very large.
            return False
    content = path.read_bytes()
    return content == _sealed(content.partition(b"\n")[2]) or is_unsealed_report(content)


def write_report(path: Path, entries: list[Entry], title: str, verdicts: Verdicts) -> None:
    """Write the page that compares these runs."""
    refuse_foreign_file(path)
    from ivme_train.reporting.figures import figures  # matplotlib is slow to import

    every = boards(entries)
    parts = [
        '<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escaped(title)}</title><style>{STYLE}</style></head><body><h1>{escaped(title)}</h1>",
        f'<p class="lead">{_lead(entries)}</p>',
    ]
    if len(every) > 1:
        parts.append(f'<p class="warning">{APART}</p>')
    parts += _verdicts(verdicts)
    parts += map(_board, every)
    parts += (_figure(*figure) for figure in figures(entries))
    parts.append(samples_section([row for board in every for row in board.rows]))
    page = "\n".join([*parts, "</body></html>\n"]).encode(errors="backslashreplace")
    with replacing(path, _is_our_report, "a report") as partial:
        partial.write_bytes(_sealed(page))


def _figure(name: str, caption: str, svg: str) -> str:
    link = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    return (
        f"<h2>{name}</h2><figure>{svg}<figcaption>{caption} "
        f'<a download="{name}.svg" href="{link}">Save as SVG</a></figcaption></figure>'
    )


def _verdicts(verdicts: Verdicts) -> list[str]:
    """Return the figures and the tables of the comparisons and the scaling laws, as HTML."""
    if not (verdicts.comparisons or verdicts.scalings):
        return []
    from ivme_train.reporting.verdict_figures import verdict_figures

    parts = [_figure(*figure) for figure in verdict_figures(verdicts)]
    for section in verdicts.sections():
        if section.cells:
            headings = [*section.text_headings, *section.number_headings]
            parts += [f"<h3>{escaped(section.title)}</h3>", table(headings, section.cells)]
        parts += [f'<p class="note">{escaped(note)}</p>' for note in section.notes]
    return parts


def _board(board: Board) -> str:
    """Return the setup, the leaderboard and the findings of one validation text, as HTML."""
    parts = [f"<h2>{escaped(board.title or 'Leaderboard')}</h2>"]
    setups = [setup(row.entries[0]) for row in board.rows]
    common = common_setup(setups)
    facts = (f"<dt>{name}</dt><dd>{escaped(value)}</dd>" for name, value in common.items())
    parts += ["<dl>", *facts, "</dl>"]

    # The score must be in view, so all but the first few settings come after it.
    keys = list(board.rows[0].values)
    left, right, cells = board.table(keys[:SHOWN_KEYS])
    names = dict.fromkeys(name for own in setups for name in own)
    differing = [name for name in names if name not in (*common, "Model")]
    for line, row, own in zip(cells, board.rows, setups, strict=True):
        line += [str(row.values[key]) for key in keys[SHOWN_KEYS:]]
        line += [own.get(name, "-") for name in differing]
    parts.append(table([*left, *right, *keys[SHOWN_KEYS:], *map(str.lower, differing)], cells))
    if any(len(row.scores) > 1 for row in board.rows):
        parts.append("<small>A score is the mean ± the standard deviation over seeds.</small>")
    if BEHIND in right:
        parts.append(
            "<small>Behind is the paired difference from rank 1, with its 95% interval.</small>"
        )
    parts += [f'<p class="warning">{escaped(text)}</p>' for text in findings(board.rows)]
    headings, rates = best_rates(board.rows)
    if rates:
        parts += ["<h3>The best learning rate for each width</h3>", table(headings, rates)]
    return "".join(parts)


def _lead(entries: list[Entry]) -> str:
    """Return the sentences under the page's title."""
    lead = LEAD
    steps = sum(entry.summary.get("steps", 0) for entry in entries)
    if shared := sum(entry.summary.get("inherited_steps", 0) for entry in entries):
        lead += f" Sharing trunks saved {shared:,} of {steps:,} steps."
    return lead


def samples_section(rows: list[Row]) -> str:
    """Return what the best runs wrote for each of watch.prompts, as HTML.

    One run's steps stand side by side. Of several runs, the latest samples do.
    """
    # Every setting is shown once before any shows a second seed.
    entries = [row.entries[0] for row in rows] + [e for row in rows for e in row.entries[1:]]
    texts: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    shown = set[str]()
    for entry in entries:
        for record in entry.folder.log.watched() if len(shown) < MOST_RUNS else ():
            for sample in record["samples"]:
                texts[sample["prompt"]][entry.label][record["step"]] = sample["text"]
                shown.add(entry.label)
    parts = ["<h2>Samples</h2>"] if texts else []
    for prompt, runs in texts.items():
        cards = [card for run in runs.items() for card in _cards(*run, alone=len(shown) == 1)]
        parts.append(f'<h3 class="text">{escaped(prompt)}</h3><div class="cards">')
        parts += [*(f"<div>{card}</div>" for card in cards), "</div>"]
    return "".join(parts)


def _cards(label: str, texts: dict[int, str], alone: bool) -> list[str]:
    """Return a card for each step of a run that is alone, or else one card for the run."""
    steps = list(texts)
    spaced = {steps[(len(steps) - 1) * i // (MOST_STEPS - 1)] for i in range(MOST_STEPS)}
    samples = [
        f'<small>step {step:,}</small><p class="text">{escaped(texts[step])}</p>'
        for step in sorted(spaced)
    ]
    if alone:
        return samples
    card = f"<b>{escaped(label)}</b>{samples.pop()}"
    if samples:
        card += f"<details><summary>Earlier steps</summary>{''.join(samples)}</details>"
    return [card]


def escaped(value: object) -> str:
    """Return a value as HTML in which it stays text."""
    return html.escape(printable(str(value)))


def table(headings: list[str], cells: list[list[str]]) -> str:
    """Return an HTML table, in which a row whose rank is 1 stands out."""
    lines = ["<tr>", *(f"<th>{escaped(heading)}</th>" for heading in headings), "</tr>"]
    for row in cells:
        lines.append('<tr class="best">' if (headings[0], row[0]) == ("rank", "1") else "<tr>")
        lines += [*(f"<td>{escaped(cell)}</td>" for cell in row), "</tr>"]
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'

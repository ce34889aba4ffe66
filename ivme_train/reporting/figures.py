"""Chooses which figures a report has, and gives each its title and caption."""

from __future__ import annotations

from collections.abc import Iterator

from ivme_train.reporting.curves import (
    Curve,
    group_figure,
    layer_figure,
    loss_figure,
    read_curves,
    score_figure,
)
from ivme_train.reporting.drawing import Titled, drawn
from ivme_train.reporting.findings import scans
from ivme_train.reporting.grids import heat_map, rates_by_width, responses
from ivme_train.reporting.leaderboard import Board, boards
from ivme_train.runs.entries import Entry

MOST_BENCHMARKS = 12


def figures(entries: list[Entry]) -> list[tuple[str, str, str]]:
    """Return each figure's title, caption and SVG."""
    return drawn(lambda: _figures(entries))


def _figures(entries: list[Entry]) -> Iterator[Titled]:
    if curves := read_curves(entries):
        caption = (
            "Training loss is smoothed. In bits per byte, it takes the validation text's bytes "
            "per token. "
            "The warm-up is dotted, the stable phase thin and the decay thick. "
            "A ring marks a branch."
        )
        if any(len(curve.entries) > 1 for curve in curves):
            caption += " For several seeds, the line is their mean and the band spans them all."
        yield "Loss", caption, loss_figure(curves)
    sound = [curve for curve in curves if not curve.diverged]
    records = (record for curve in sound for run in curve.validation for record in run)
    names = dict.fromkeys(name for record in records for name in record.get("sources", ()))
    if names:
        panels = [(name, "bits per byte", ("sources", name, "val_bpb")) for name in names]
        figure = score_figure(sound, lambda curve: curve.validation, panels)
        yield "Sources", "Each source's own validation text.", figure
    yield from _benchmarks(sound)
    for board in boards(entries):
        yield from _grids(board)
    if curves:
        caption = "Gradient norms are before clipping. The ratio is of the real change."
        yield "Parameter groups", caption, group_figure(curves)
    best = next((c for c in curves if any(r.get("layers") for r in c.training[0])), None)
    if best:
        yield (
            "Layers",
            "A heat map of every parameter, in the best run that logged them.",
            layer_figure(best),
        )


def _benchmarks(curves: list[Curve]) -> Iterator[Titled]:
    """Yield the figure of the scores of watch.tasks, if any run has them."""
    records = (record for curve in curves for run in curve.watched for record in run)
    scored = dict.fromkeys(
        (task, metric)
        for record in records
        for task, metrics in record["tasks"].items()
        for metric in metrics
    )
    # lm-eval names the parts of a group after it, as in blimp_wh_island. The groups come first.
    tasks = {task for task, _ in scored}
    ordered = sorted(scored, key=lambda pair: any(pair[0].startswith(f"{t}_") for t in tasks))
    panels = [(task, metric, ("tasks", task, metric)) for task, metric in ordered]
    if panels:
        caption = "Each task is scored on at most watch.limit examples, so small gaps are noise."
        if more := panels[MOST_BENCHMARKS:]:
            caption += f" Each run's metrics.jsonl has {len(more):,} more scores."
        figure = score_figure(curves, lambda curve: curve.watched, panels[:MOST_BENCHMARKS])
        yield "Benchmarks", caption, figure


def _grids(board: Board) -> Iterator[Titled]:
    """Yield the figures of the score against the swept values."""
    rows = board.rows
    where = f" ({board.title.lower()})" if board.title else ""
    ended = [row for row in rows if row.scores or row.diverged]
    keys = [k for k in rows[0].values if k != "run" and len({r.values[k] for r in ended}) > 1]
    if rows[0].mean is None or not keys:
        return
    title = f"Loss against each swept value{where}"
    if rows[0].entries[0].in_search and "steps" in keys and len(keys) > 1:
        caption = "One line for each length of trial, through the best that had each value."
        yield title, caption, responses(rows, [k for k in keys if k != "steps"][:6], "steps")
        return
    if found := scans(rows):
        caption = "A star marks the best rate at each width. Bars span the seeds."
        yield f"Learning rate and width{where}", caption, rates_by_width(found)
    if len(keys) >= 2:
        caption = "Validation bits per byte, the best over any other swept keys."
        yield f"Heat map{where}", caption, heat_map(rows, *keys[:2])
    yield title, "Bars span the seeds, where there are several.", responses(rows, keys[:4])

"""Figures of the score against the swept values."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ivme_train.reporting.drawing import COLOURS, WIDTH, label
from ivme_train.reporting.findings import Scan
from ivme_train.runs.ranking import Row
from ivme_train.sweeps.axes import is_number


def _ordered(rows: list[Row], key: str) -> list[Any]:
    """Return the distinct values of a key, in the order in which an axis shows them."""
    values = {row.values[key] for row in rows}
    return sorted(values) if all(map(is_number, values)) else sorted(values, key=str)


def heat_map(rows: list[Row], across: str, down: str) -> Figure:
    """Draw the best score for each pair of values of two keys."""
    xs, ys = _ordered(rows, across), _ordered(rows, down)
    grid = np.full((len(ys), len(xs)), np.nan)
    notes = {}
    for row in reversed(rows):  # so that the best is written last
        cell = ys.index(row.values[down]), xs.index(row.values[across])
        grid[cell] = np.nan if row.mean is None else row.mean
        notes[cell] = label(row.status) if row.mean is None else f"{row.mean:.4f}"
    figure = Figure((min(WIDTH, 3 + 1.1 * len(xs)), min(8, 1.3 + 0.55 * len(ys))))
    axes = figure.subplots()
    mesh = axes.pcolormesh(
        np.arange(len(xs)), np.arange(len(ys)), grid, cmap="viridis_r", edgecolor="white"
    )
    figure.colorbar(mesh, label="bits per byte")
    if max(len(xs), len(ys)) <= 12:
        middle = (np.nanmin(grid) + np.nanmax(grid)) / 2
        for (y, x), note in notes.items():
            weight = "bold" if grid[y, x] == np.nanmin(grid) else "normal"
            axes.text(
                x,
                y,
                note,
                ha="center",
                va="center",
                weight=weight,
                color="white" if grid[y, x] > middle else "black",
            )
    axes.set_xticks(range(len(xs)), [label(x, 20) for x in xs], rotation=45 if len(xs) > 8 else 0)
    axes.set_yticks(range(len(ys)), [label(y, 20) for y in ys])
    axes.set(xlabel=label(across), ylabel=label(down))
    axes.grid(False)
    return figure


def rates_by_width(scans: list[Scan]) -> Figure:
    """Draw the score against the rate, with a line for each width and a star on its best."""
    keys = list(dict.fromkeys(scan.key for scan in scans))
    figure = Figure((min(WIDTH, 7 * len(keys)), 3.8))
    panels = figure.subplots(1, len(keys), sharey=True, squeeze=False)[0]
    for axes, key in zip(panels, keys, strict=True):
        own = [scan for scan in scans if scan.key == key]
        for scan, colour in zip(own, itertools.cycle(COLOURS)):
            rates = sorted(rate for rate, row in scan.rows.items() if row.scores)
            name = label(f"width {scan.width} {scan.optimizer}".strip(), 40)
            _plot_seeds(axes, rates, [scan.rows[r].scores for r in rates], "o-", colour, name)
            if scan.best:
                axes.plot([scan.best], [scan.rows[scan.best].mean or 0], "*", ms=15, color=colour)
        tried = sorted({rate for scan in own for rate in scan.rows})
        ticked = tried[:: -(-len(tried) // 8)]
        axes.set(xscale="log", xlabel=key)
        axes.set_xticks(ticked, [f"{rate:g}" for rate in ticked])
        axes.minorticks_off()
        axes.legend(fontsize=8.5, loc="upper center")
    panels[0].set_ylabel("validation bits per byte")
    return figure


def _plot_seeds(
    axes: Axes, xs: list[Any], scores: list[list[float]], form: str, colour: str, name: str
) -> None:
    """Draw the seeds' mean at each x, with a bar that spans them."""
    axes.plot(xs, list(map(statistics.fmean, scores)), form, color=colour, label=name)
    axes.vlines(xs, list(map(min, scores)), list(map(max, scores)), color=colour)


def responses(rows: list[Row], keys: list[str], lines: str | None = None) -> Figure:
    """Draw the score against each key, in a panel of its own.

    Each value of the key `lines`, or else of another of the keys, gets a line.
    """
    figure = Figure((min(WIDTH, 5 * len(keys)), 3.4))
    for axes, key in zip(
        figure.subplots(1, len(keys), sharey=True, squeeze=False)[0], keys, strict=True
    ):
        _response(axes, rows, key, lines or next((other for other in keys if other != key), None))
    figure.axes[0].set_ylabel("validation bits per byte")
    return figure


def _response(axes: Axes, rows: list[Row], key: str, other: str | None) -> None:
    """Draw a line for each value of the key `other`, through the best of any further keys."""
    values = _ordered(rows, key)
    numeric = all(map(is_number, values))
    lines: dict[Any, dict[Any, list[float]]] = defaultdict(dict)
    for row in rows:
        if row.scores:
            lines[row.values[other] if other else None].setdefault(row.values[key], row.scores)
    names = [name for name in _ordered(rows, other) if name in lines] if other else [None]
    for name, colour in zip(names, itertools.cycle(COLOURS)):
        shown = [value for value in values if value in lines[name]]
        xs = shown if numeric else [values.index(value) for value in shown]
        scores = [lines[name][value] for value in shown]
        legend = f"{label(other, 30)}={label(name, 20)}"
        _plot_seeds(axes, xs, scores, "o-" if numeric else "o", colour, legend)
    if numeric and values[0] > 0 and values[-1] >= 4 * values[0]:
        axes.set_xscale("log")
        axes.minorticks_off()
    ticked = values[:: -(-len(values) // 8)] if numeric else values
    axes.set_xticks(ticked if numeric else range(len(values)), [label(v, 16) for v in ticked])
    axes.set_xlabel(label(key))
    if other and len(names) <= len(COLOURS):
        axes.legend(fontsize=8.5)

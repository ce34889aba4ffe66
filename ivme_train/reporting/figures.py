"""The report's figures, drawn with matplotlib."""

from __future__ import annotations

import io
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ivme_train.reporting.leaderboard import is_number
from ivme_train.runs.entries import Entry
from ivme_train.runs.ranking import Row, best_first, rank
from ivme_train.runs.records import Record
from ivme_train.text import printable

POINTS = 400
GREY_POINTS = 40
SMOOTHING = 5
WIDTH = 10
COLOURS = [
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#6a3d9a",
    "#8c564b",
    "#999933",
    "#222222",
]
GREY = "#c8c8c8"
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a dollar sign in a name is a dollar sign
    "font.family": "sans-serif",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.grid": True,
    "grid.color": "#ececec",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
GROUP_PANELS = {"lr": "rate", "grad_norm": "gradient norm", "update_ratio": "update / weight"}


@dataclass(frozen=True)
class Curve:
    entry: Entry
    colour: str
    training: list[Record]
    validation: list[Record]

    @property
    def line(self) -> dict[str, Any]:
        grey = self.colour == GREY
        return {"color": self.colour, "linewidth": 0.6 if grey else 1.3, "zorder": 1 if grey else 2}

    def series(self, *keys: str) -> tuple[Any, Any]:
        """The steps, and the value under these nested keys at each."""
        values: list[Any] = self.training
        for key in keys:
            values = [value and value.get(key) for value in values]
        return np.array([record["step"] for record in self.training]), np.array(values, float)


def figures(entries: list[Entry]) -> Iterator[tuple[str, str, str]]:
    """Each figure's title, caption and SVG."""
    colours = itertools.chain(COLOURS, itertools.repeat(GREY))
    curves = [
        Curve(entry, colour, *entry.folder.log.thinned(GREY_POINTS if colour == GREY else POINTS))
        for entry, colour in zip(best_first(entries), colours, strict=False)
    ]
    curves = [curve for curve in curves if curve.training]
    rows = rank(entries)
    keys = [
        key for key in rows[0].values if key != "run" and len({r.values[key] for r in rows}) > 1
    ]
    with matplotlib.rc_context(STYLE):
        if curves:
            yield (
                "Loss",
                (
                    f"Training loss as a trailing mean of {SMOOTHING} logged steps. The warm-up "
                    "is dotted, the stable phase thin and the decay thick. A ring marks a branch."
                ),
                _svg(_loss(curves)),
            )
        if rows[0].mean is not None and len(keys) >= 2:
            yield (
                "Heat map",
                "Validation bits per byte, the best over any other swept keys.",
                _svg(_heat_map(rows, *keys[:2])),
            )
        if rows[0].mean is not None and keys:
            yield (
                "Loss against each swept value",
                "Bars span the seeds, where there are several.",
                _svg(_responses(rows, keys[:4])),
            )
        if curves:
            yield (
                "Parameter groups",
                "Gradient norms are before clipping. The ratio is of the real change.",
                _svg(_groups(curves)),
            )


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return "<svg" + text.getvalue().partition("<svg")[2]


def _label(value: Any, limit: int = 60) -> str:
    text = printable(str(value))
    return text if len(text) <= limit else "…" + text[1 - limit :]


def _legend(figure: Figure, curves: list[Curve]) -> None:
    named = {_label(c.entry.label): c.colour for c in curves if c.colour != GREY}
    if others := sum(curve.colour == GREY for curve in curves):
        named[f"{others} more"] = GREY
    handles = [Line2D([], [], color=colour, linewidth=2) for colour in named.values()]
    columns = max(1, min(4, 130 // (max(map(len, named)) + 8)))
    figure.legend(handles, list(named), loc="outside lower center", ncols=columns)


def _loss(curves: list[Curve]) -> Figure:
    figure = Figure((WIDTH, 4.4))
    training, validation = figure.subplots(1, 2, width_ratios=[3, 2])
    late = []
    for curve in reversed(curves):
        steps, raw = curve.series("loss")
        loss = np.array([raw[max(0, i + 1 - SMOOTHING) : i + 1].mean() for i in range(len(raw))])
        branch = curve.entry.summary.get("inherited_steps", 0)
        own = steps >= max(steps[steps <= branch], default=0)
        phases = np.array([record.get("phase") for record in curve.training])
        for phase, weight, dashes in (
            ("warmup", 1, ":"),
            ("stable", 0.8, "-"),
            ("decay", 1.7, "-"),
        ):
            inside = phases == phase
            drawn = own & (inside | np.append(inside[1:], False))
            style = curve.line | {"linewidth": curve.line["linewidth"] * weight}
            training.plot(steps[drawn], loss[drawn], dashes, **style)
        if branch and curve.colour != GREY:
            training.plot(
                steps[own][0], loss[own][0], "o", mfc="white", color=curve.colour, zorder=3
            )
        if curve.entry.status != "diverged":
            late += loss[(steps >= steps[-1] / 5) & np.isfinite(loss)].tolist()
            points = [(record["step"], record["val_bpb"] or np.nan) for record in curve.validation]
            validation.plot(*np.reshape(points, (-1, 2)).T, "o-", markersize=3.5, **curve.line)
    if late and (span := max(late) - min(late)):  # the first steps would flatten all the rest
        training.set_ylim(min(late) - 0.05 * span, max(late) + 0.5 * span)
    training.set(title="Training", xlabel="step", ylabel="loss (nats per token)")
    validation.set(title="Validation", xlabel="step", ylabel="bits per byte")
    _legend(figure, curves)
    return figure


def _ordered(rows: list[Row], key: str) -> list[Any]:
    values = {row.values[key] for row in rows}
    return sorted(values) if all(map(is_number, values)) else sorted(values, key=str)


def _heat_map(rows: list[Row], across: str, down: str) -> Figure:
    xs, ys = _ordered(rows, across), _ordered(rows, down)
    grid = np.full((len(ys), len(xs)), np.nan)
    notes = {}
    for row in reversed(rows):  # so that the best is written last
        cell = ys.index(row.values[down]), xs.index(row.values[across])
        grid[cell] = np.nan if row.mean is None else row.mean
        notes[cell] = _label(row.status) if row.mean is None else f"{row.mean:.4f}"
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
    axes.set_xticks(range(len(xs)), [_label(x, 20) for x in xs], rotation=45 * (len(xs) > 8))
    axes.set_yticks(range(len(ys)), [_label(y, 20) for y in ys])
    axes.set(xlabel=_label(across), ylabel=_label(down))
    axes.grid(False)
    return figure


def _responses(rows: list[Row], keys: list[str]) -> Figure:
    figure = Figure((min(WIDTH, 5 * len(keys)), 3.4))
    for axes, key in zip(
        figure.subplots(1, len(keys), sharey=True, squeeze=False)[0], keys, strict=True
    ):
        _response(axes, rows, key, next((other for other in keys if other != key), None))
    figure.axes[0].set_ylabel("validation bits per byte")
    return figure


def _response(axes: Axes, rows: list[Row], key: str, other: str | None) -> None:
    """One line for each value of the other key, through the best of any further ones."""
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
        label = f"{_label(other, 30)}={_label(name, 20)}"
        axes.plot(
            xs,
            list(map(statistics.fmean, scores)),
            "o-" if numeric else "o",
            color=colour,
            label=label,
        )
        axes.vlines(xs, list(map(min, scores)), list(map(max, scores)), color=colour)
    if numeric and values[0] > 0 and values[-1] >= 4 * values[0]:
        axes.set_xscale("log")
        axes.minorticks_off()
    ticked = values[:: -(-len(values) // 8)] if numeric else values
    axes.set_xticks(ticked if numeric else range(len(values)), [_label(v, 16) for v in ticked])
    axes.set_xlabel(_label(key))
    if other and len(names) <= len(COLOURS):
        axes.legend(fontsize=8.5)


def _groups(curves: list[Curve]) -> Figure:
    names = list(
        dict.fromkeys(name for curve in curves for name in curve.training[0].get("groups", {}))
    ) or [""]
    figure = Figure((WIDTH, 1 + 1.7 * len(names)))
    grid = figure.subplots(len(names), len(GROUP_PANELS), sharex=True, squeeze=False)
    for row, name in zip(grid, names, strict=True):
        row[0].set_ylabel(_label(name, 24), weight="bold")
        for axes, key in zip(row, GROUP_PANELS, strict=True):
            for curve in reversed(curves):
                steps, values = curve.series("groups", name, key)
                if key != "lr":
                    values[values <= 0] = np.nan
                axes.plot(steps, values, **curve.line | {"linewidth": 0.9})
            if key != "lr" and np.isfinite(axes.dataLim.intervaly).all():
                axes.set_yscale("log")
                narrow = axes.dataLim.ymax < 30 * axes.dataLim.ymin
                axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if narrow else (1,)))
                axes.minorticks_off()
            axes.yaxis.set_major_formatter("{x:g}")
    for top, bottom, title in zip(grid[0], grid[-1], GROUP_PANELS.values(), strict=True):
        top.set_title(title)
        bottom.set_xlabel("step")
    _legend(figure, curves)
    return figure

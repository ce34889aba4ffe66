"""Figures of runs over their steps."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ivme_train.reporting.drawing import COLOURS, GREY, WIDTH, label
from ivme_train.runs.entries import Entry
from ivme_train.runs.history import schedule_of
from ivme_train.runs.ranking import best_first
from ivme_train.runs.records import Record

POINTS = 400
GREY_POINTS = 40
PHASE_LINES = {"warmup": (1, ":"), "stable": (0.8, "-"), "decay": (1.7, "-")}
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


def read_curves(entries: list[Entry]) -> list[Curve]:
    colours = itertools.chain(COLOURS, itertools.repeat(GREY))
    curves = (
        Curve(entry, colour, *entry.folder.log.thinned(GREY_POINTS if colour == GREY else POINTS))
        for entry, colour in zip(best_first(entries), colours, strict=False)
    )
    return [curve for curve in curves if curve.training]


def smoothed(values: Any) -> Any:
    """A centred mean, which neither lags nor moves the ends. A short curve is left as it is."""
    count = len(values)
    reach = (min(count // 25, 4, i, count - 1 - i) for i in range(count))
    return np.array([values[i - r : i + r + 1].mean() for i, r in enumerate(reach)])


def _legend(figure: Figure, curves: list[Curve]) -> None:
    named = {label(c.entry.label): c.colour for c in curves if c.colour != GREY}
    if others := sum(curve.colour == GREY for curve in curves):
        named[f"{others} more"] = GREY
    handles = [Line2D([], [], color=colour, linewidth=2) for colour in named.values()]
    columns = max(1, min(4, 130 // (max(map(len, named)) + 8)))
    figure.legend(handles, list(named), loc="outside lower center", ncols=columns)


def loss_figure(curves: list[Curve]) -> Figure:
    """Both panels have one scale, so that the gap between them can be read."""
    figure = Figure((WIDTH, 4.4))
    training, validation = figure.subplots(1, 2, width_ratios=[3, 2], sharey=True)
    scored = [[record for record in curve.validation if record["val_loss"]] for curve in curves]
    in_bits = all(
        own or c.entry.status == "diverged" for own, c in zip(scored, curves, strict=True)
    )
    late = []
    for curve, records in zip(curves[::-1], scored[::-1], strict=True):
        if in_bits and not records:
            continue
        unit = (records[0]["val_bpb"] or 0) / records[0]["val_loss"] if in_bits else 1
        steps, raw = curve.series("loss")
        loss = unit * smoothed(raw)
        _training_line(training, curve, steps, loss)
        if curve.entry.status != "diverged":
            points = [(record["step"], unit * record["val_loss"]) for record in records]
            validation.plot(*np.reshape(points, (-1, 2)).T, "o-", markersize=3.5, **curve.line)
            late += [y for x, y in [*zip(steps, loss, strict=True), *points] if x >= steps[-1] / 5]
    late = [y for y in late if np.isfinite(y)]
    if late and (span := max(late) - min(late)):  # the first steps would flatten all the rest
        training.set_ylim(min(late) - 0.05 * span, max(late) + 0.5 * span)
    name = "bits per byte" if in_bits else "nats per token"
    training.set(title="Training", xlabel="step", ylabel=name)
    validation.set(title="Validation", xlabel="step")
    validation.tick_params(labelleft=True)
    _legend(figure, curves)
    return figure


def layer_figure(curve: Curve) -> Figure:
    logged = [record for record in curve.training if record.get("layers")]
    names, steps = list(logged[-1]["layers"]), [record["step"] for record in logged]
    figure = Figure((WIDTH, 1.2 + 0.15 * len(names)))
    panels = figure.subplots(1, 2, sharey=True)
    for axes, key in zip(panels, ("grad_norm", "update_ratio"), strict=True):
        cells = [
            [record["layers"].get(name, {}).get(key) or np.nan for record in logged]
            for name in names
        ]
        if np.isfinite(values := np.array(cells, float)).any():
            mesh = axes.pcolormesh(steps, range(len(names)), values, norm="log", rasterized=True)
            figure.colorbar(mesh, aspect=40, format="{x:g}").minorticks_off()
        axes.set(title=GROUP_PANELS[key], xlabel="step")
        axes.grid(False)
    panels[0].set_yticks(
        range(len(names)), [label(n.removesuffix(".weight")) for n in names], size=7.5
    )
    panels[0].invert_yaxis()
    return figure


def source_figure(curves: list[Curve], names: list[str]) -> Figure:
    columns = min(4, len(names))
    rows = -(-len(names) // columns)
    figure = Figure((WIDTH, 0.6 + 2.8 * rows))
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place)
        for curve in reversed(curves):
            own = ((r["step"], r.get("sources", {}).get(name, {})) for r in curve.validation)
            points = [(step, scores["val_bpb"]) for step, scores in own if scores.get("val_bpb")]
            axes.plot(*np.reshape(points, (-1, 2)).T, "o-", markersize=3.5, **curve.line)
        axes.set(title=label(name, 24), xlabel="step", ylabel="bits per byte")
    _legend(figure, curves)
    return figure


def _training_line(axes: Axes, curve: Curve, steps: Any, loss: Any) -> None:
    """Phases and branches begin at their own steps, which need not be logged ones."""
    branch, spec = curve.entry.summary.get("inherited_steps", 0), curve.entry.spec
    turns = [spec.warmup, schedule_of(spec).decay_start] if spec else [0, steps[-1]]
    bounds = np.clip([0, *turns, steps[-1]], max(branch, steps[0]), steps[-1])
    for (first, last), (weight, dashes) in zip(
        itertools.pairwise(bounds), PHASE_LINES.values(), strict=True
    ):
        if first < last:
            drawn = [first, *steps[(first < steps) & (steps < last)], last]
            style = curve.line | {"linewidth": curve.line["linewidth"] * weight}
            axes.plot(drawn, np.interp(drawn, steps, loss), dashes, **style)
    if branch and curve.colour != GREY:
        height = np.interp(branch, steps, loss)
        axes.plot(branch, height, "o", mfc="white", color=curve.colour, zorder=3)


def group_figure(curves: list[Curve]) -> Figure:
    names = list(
        dict.fromkeys(name for curve in curves for name in curve.training[0].get("groups", {}))
    ) or [""]
    figure = Figure((WIDTH, 1 + 1.7 * len(names)))
    grid = figure.subplots(len(names), len(GROUP_PANELS), sharex=True, squeeze=False)
    for row, name in zip(grid, names, strict=True):
        row[0].set_ylabel(label(name, 24), weight="bold")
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

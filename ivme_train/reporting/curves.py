"""Figures of runs over their steps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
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
from ivme_train.runs.ranking import rank
from ivme_train.runs.records import Record

# The most points that a curve has. The grey curves of the lower ranks get fewer.
POINTS = 400
GREY_POINTS = 40
# Each phase's line width, as a multiple of the curve's, and its dashes.
PHASE_LINES = {"warmup": (1, ":"), "stable": (0.8, "-"), "decay": (1.7, "-")}
GROUP_PANELS = {"lr": "rate", "grad_norm": "gradient norm", "update_ratio": "update / weight"}


Runs = list[list[Record]]  # the records of each seed


@dataclass(frozen=True)
class Curve:
    """The logs of one setting's seeds, thinned for drawing."""

    label: str
    colour: str
    entries: list[Entry]
    training: Runs
    validation: Runs
    watched: Runs

    @property
    def line(self) -> dict[str, Any]:
        """The style of the curve's line, as arguments for matplotlib."""
        grey = self.colour == GREY
        return {"color": self.colour, "linewidth": 0.6 if grey else 1.3, "zorder": 1 if grey else 2}

    @property
    def diverged(self) -> bool:
        return self.entries[0].status == "diverged"


def read_curves(entries: list[Entry]) -> list[Curve]:
    """Return a curve for each setting, best first.

    Seeds that diverged get a curve of their own, or they would swamp the mean.
    """
    curves = []
    colours = itertools.chain(COLOURS, itertools.repeat(GREY))
    for row, colour in zip(rank(entries), colours, strict=False):
        points = GREY_POINTS if colour == GREY else POINTS
        for diverged in (False, True):
            seeds = [entry for entry in row.entries if (entry.status == "diverged") == diverged]
            logs = [(entry, *entry.folder.log.thinned(points)) for entry in seeds]
            logs = [(entry, training, scores) for entry, training, scores in logs if training]
            if logs:
                begun, training, validation = map(list, zip(*logs, strict=True))
                watched = [entry.folder.log.watched() for entry in begun]
                curves.append(Curve(row.label, colour, begun, training, validation, watched))
    return curves


def series(runs: Runs, keys: Sequence[str]) -> tuple[Any, Any]:
    """Return the steps [S], and each seed's value under these nested keys [seeds, S].

    Seeds may have logged different steps. Each is interpolated, and is NaN beyond its own ends.
    """
    found = []
    for records in runs:
        values: list[Any] = records
        for key in keys:
            values = [value.get(key) if value else None for value in values]
        pairs = zip(records, values, strict=True)
        points = [(record["step"], value) for record, value in pairs if value is not None]
        if points:
            found.append(np.array(points, float).T)
    steps = np.unique(np.concatenate([[], *(own[0] for own in found)]))
    seeds = [np.interp(steps, own[0], own[1], left=np.nan, right=np.nan) for own in found]
    return steps, np.reshape(seeds, (len(found), len(steps)))


def _band(axes: Axes, curve: Curve, steps: Any, seeds: Any) -> Any:
    """Shade the range of the seeds, and return their mean."""
    if len(seeds) > 1:
        low, high = np.nanmin(seeds, 0), np.nanmax(seeds, 0)
        axes.fill_between(steps, low, high, color=curve.colour, alpha=0.18, linewidth=0)
    return np.nanmean(seeds, 0) if len(seeds) else steps


def _points(axes: Axes, curve: Curve, steps: Any, seeds: Any) -> None:
    axes.plot(steps, _band(axes, curve, steps, seeds), "o-", markersize=3.5, **curve.line)


def smoothed(values: Any) -> Any:
    """Return a centred mean, which neither lags nor moves the ends. A short curve is unchanged."""
    result = values.copy()
    known = values[np.isfinite(values)]
    reach = (min(len(known) // 25, 4, i, len(known) - 1 - i) for i in range(len(known)))
    result[np.isfinite(values)] = [known[i - r : i + r + 1].mean() for i, r in enumerate(reach)]
    return result


def _legend(figure: Figure, curves: list[Curve]) -> None:
    names = {curve.colour: label(curve.label) for curve in curves if curve.colour != GREY}
    if others := {curve.label for curve in curves if curve.colour == GREY}:
        names[GREY] = f"{len(others)} more"
    handles = [Line2D([], [], color=colour, linewidth=2) for colour in names]
    columns = max(1, min(4, 130 // (max(map(len, names.values()), default=0) + 8)))
    figure.legend(handles, list(names.values()), loc="outside lower center", ncols=columns)


def loss_figure(curves: list[Curve]) -> Figure:
    """Draw the training and the validation loss on one scale, so that their gap can be read."""
    figure = Figure((WIDTH, 4.4))
    training, validation = figure.subplots(1, 2, width_ratios=[3, 2], sharey=True)
    units = list(map(_bits_per_nat, curves))
    in_bits = all(unit or curve.diverged for unit, curve in zip(units, curves, strict=True))
    late = []
    for curve, own_unit in zip(curves[::-1], units[::-1], strict=True):
        unit = own_unit if in_bits else 1
        steps, losses = series(curve.training, ["loss"])
        if not (unit and len(steps)):
            continue
        loss = _band(training, curve, steps, unit * np.array(list(map(smoothed, losses))))
        _training_line(training, curve, steps, loss)
        if not curve.diverged:
            scored, scores = series(curve.validation, ["val_loss"])
            _points(validation, curve, scored, unit * scores)
            late += [
                *loss[steps >= steps[-1] / 5],
                *unit * scores[:, scored >= steps[-1] / 5].ravel(),
            ]
    late = [y for y in late if np.isfinite(y)]
    span = max(late, default=0) - min(late, default=0)
    if span:  # The scale leaves out the first fifth of the steps, which would flatten the rest.
        training.set_ylim(min(late) - 0.05 * span, max(late) + 0.5 * span)
    name = "bits per byte" if in_bits else "nats per token"
    training.set(title="Training", xlabel="step", ylabel=name)
    validation.set(title="Validation", xlabel="step")
    validation.tick_params(labelleft=True)
    _legend(figure, curves)
    return figure


def _bits_per_nat(curve: Curve) -> float | None:
    """Return the factor from nats per token to bits per byte, or None before any validation."""
    records = (record for run in curve.validation for record in run)
    return next(
        (r["val_bpb"] / r["val_loss"] for r in records if r["val_loss"] and r["val_bpb"]), None
    )


def layer_figure(curve: Curve) -> Figure:
    """Draw heat maps of each parameter's gradient norm and update size over the steps."""
    logged = [record for record in curve.training[0] if record.get("layers")]
    names = list(logged[-1]["layers"])
    steps = [record["step"] for record in logged]
    figure = Figure((WIDTH, 1.2 + 0.15 * len(names)))
    panels = figure.subplots(1, 2, sharey=True)
    for axes, key in zip(panels, ("grad_norm", "update_ratio"), strict=True):
        cells = [
            [record["layers"].get(name, {}).get(key) or np.nan for record in logged]
            for name in names
        ]
        values = np.array(cells, float)
        if np.isfinite(values).any():
            mesh = axes.pcolormesh(steps, range(len(names)), values, norm="log", rasterized=True)
            figure.colorbar(mesh, aspect=40, format="{x:g}").minorticks_off()
        axes.set(title=GROUP_PANELS[key], xlabel="step")
        axes.grid(False)
    panels[0].set_yticks(
        range(len(names)), [label(n.removesuffix(".weight")) for n in names], size=7.5
    )
    panels[0].invert_yaxis()
    return figure


def score_figure(
    curves: list[Curve],
    records: Callable[[Curve], Runs],
    panels: Sequence[tuple[str, str, Sequence[str]]],
) -> Figure:
    """Draw scores over the steps, from the records that `records` picks from each curve.

    A panel is given as its title, its unit, and the nested keys of its score in a record.
    """
    curves = [c for c in curves if any(len(series(records(c), keys)[0]) for *_, keys in panels)]
    columns = len(panels) if len(panels) <= 4 else 3
    rows = -(-len(panels) // columns)
    figure = Figure((WIDTH, 0.6 + 2.8 * rows))
    for place, (title, unit, keys) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        for curve in reversed(curves):
            _points(axes, curve, *series(records(curve), keys))
        axes.set(title=label(title, 24), xlabel="step", ylabel=label(unit, 24))
    _legend(figure, curves)
    return figure


def _training_line(axes: Axes, curve: Curve, steps: Any, loss: Any) -> None:
    """Draw a training loss with a line for each phase, and a ring where the run branched.

    Phases and branches begin at their own steps, which need not be logged ones.
    """
    branch = curve.entries[0].summary.get("inherited_steps", 0)
    spec = curve.entries[0].spec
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
    """Draw each parameter group's rate, gradient norm and update size over the steps."""
    names = list(
        dict.fromkeys(name for curve in curves for name in curve.training[0][0].get("groups", {}))
    ) or [""]
    figure = Figure((WIDTH, 1 + 1.7 * len(names)))
    grid = figure.subplots(len(names), len(GROUP_PANELS), sharex=True, squeeze=False)
    for row, name in zip(grid, names, strict=True):
        row[0].set_ylabel(label(name, 24), weight="bold")
        for axes, key in zip(row, GROUP_PANELS, strict=True):
            for curve in reversed(curves):
                steps, seeds = series(curve.training, ["groups", name, key])
                values = _band(axes, curve, steps, seeds)
                if key != "lr":  # The scale is logarithmic.
                    values = np.where(values > 0, values, np.nan)
                axes.plot(steps, values, **curve.line | {"linewidth": 0.9})
            if key != "lr" and 0 < axes.dataLim.ymax < np.inf:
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

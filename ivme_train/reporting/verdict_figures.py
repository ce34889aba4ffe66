"""Draws the comparisons against a baseline, and the loss against FLOPs."""

from __future__ import annotations

import itertools
from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ivme_train.reporting.drawing import COLOURS, WIDTH, Titled, drawn, label
from ivme_train.reporting.verdicts import Verdicts, scaling_name
from ivme_train.sweeps.scaling import Scaling

VERDICT_COLOURS = {"better": "#00805a", "worse": "#c24e00", "tie": "#6b6b6b"}
MOST_COMPARISONS = 40
MOST_SCALINGS = 4


def verdict_figures(verdicts: Verdicts) -> list[tuple[str, str, str]]:
    """Return each figure's title, caption and SVG."""

    def figures() -> list[Titled]:
        found = []
        if any(comparison.difference for comparison in verdicts.comparisons):
            caption = "A setting wins where its whole interval lies left of the baseline."
            found.append(("Verdicts", caption, comparison_figure(verdicts)))
        if verdicts.scalings:
            caption = "A point is one size and length, at its best rate."
            if any(scaling.law for scaling in verdicts.scalings):
                caption += " The dashed line is the law's best loss, with its 95% interval."
            found.append(("Loss against FLOPs", caption, scaling_figure(verdicts.scalings)))
        return found

    return drawn(figures)


def comparison_figure(verdicts: Verdicts) -> Figure:
    """Draw each difference with its interval, in a figure that needs no page around it."""
    by_condition = defaultdict(list)
    for comparison in verdicts.comparisons[:MOST_COMPARISONS]:
        if comparison.difference:
            by_condition[verdicts.condition(comparison)].append(comparison)
    lines = sum(len(own) + bool(condition) for condition, own in by_condition.items())
    figure = Figure((WIDTH, 1.4 + 0.32 * lines))
    axes = figure.subplots()
    names: list[str] = []
    headings = []
    for condition, own in by_condition.items():
        if condition:
            headings.append(len(names))
            names.append(label(condition, 44))
        for comparison in own:
            difference = comparison.difference
            assert difference
            height = len(names)
            colour = VERDICT_COLOURS[comparison.verdict]
            axes.errorbar(
                difference.mean, height, xerr=difference.margin, fmt="o", capsize=3, color=colour
            )
            text = f"{difference}  {comparison.verdict}"
            if comparison.tokens_saved is not None and comparison.verdict != "tie":
                more_or_fewer = "fewer" if comparison.tokens_saved > 0 else "more"
                text += f", {abs(comparison.tokens_saved):.0%} {more_or_fewer} tokens"
            beside = axes.get_yaxis_transform()
            axes.text(1.02, height, text, transform=beside, va="center", color=colour)
            names.append(label(verdicts.setting(comparison), 44))
    axes.axvline(0, color="#222222", linewidth=1)
    axes.set_yticks(range(len(names)), names)
    for place in headings:
        axes.get_yticklabels()[place].set_fontweight("bold")
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.set_xlabel(
        "difference in validation bits per byte, with its 95% interval (lower is better)"
    )
    axes.set_title(label(f"Against {verdicts.baseline_name}", 90))
    axes.tick_params(left=False)
    axes.spines["left"].set_visible(False)
    axes.grid(False, axis="y")
    return figure


def scaling_figure(scalings: list[Scaling]) -> Figure:
    """Draw the loss against FLOPs, with a panel for each setting and a line for each size."""
    shown = scalings[:MOST_SCALINGS]
    figure = Figure((min(WIDTH, 7 * len(shown)), 4))
    panels = figure.subplots(1, len(shown), sharex=True, sharey=True, squeeze=False)[0]
    for axes, scaling in zip(panels, shown, strict=True):
        sizes = sorted({point.params for point in scaling.points})
        for size, colour in zip(sizes, itertools.cycle(COLOURS)):
            points = sorted((p.flops, p.loss) for p in scaling.points if p.params == size)
            axes.plot(*np.transpose(points), "o-", ms=4, color=colour, label=f"{size:,} parameters")
        _draw_law(axes, scaling)
        axes.set(xscale="log", xlabel="training FLOPs", title=label(scaling_name(scaling), 40))
        axes.xaxis.set_major_formatter("{x:.0e}")
        axes.xaxis.set_minor_formatter("")
        axes.legend(fontsize=8.5)
    panels[0].set_ylabel("validation bits per byte")
    return figure


def _draw_law(axes: Axes, scaling: Scaling) -> None:
    if not (scaling.law and scaling.plan):
        return
    least = min(point.flops for point in scaling.points)
    budgets = np.geomspace(least, scaling.plan.flops, 16)
    best, low, high = np.transpose([scaling.law.plan(flops).loss for flops in budgets])
    axes.fill_between(budgets, low, high, color="#222222", alpha=0.1, linewidth=0)
    axes.plot(budgets, best, "--", color="#222222", linewidth=1)
    name = f"predicted, with {scaling.plan.params.value:,.0f} parameters"
    axes.plot(budgets[-1], best[-1], "*", ms=12, color="#222222", label=name)

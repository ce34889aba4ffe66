"""The size, colours and style that the report's figures share."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from ivme_train.text import printable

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
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


Titled = tuple[str, str, Figure]  # a figure with its title and its caption


def drawn(make: Callable[[], Iterable[Titled]]) -> list[tuple[str, str, str]]:
    """Make some figures in the report's style, and return each one's title, caption and SVG."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        return [(title, caption, svg(figure)) for title, caption, figure in make()]


def svg(figure: Figure) -> str:
    """Return a figure as an SVG element that can stand inside a page."""
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return "<svg" + text.getvalue().partition("<svg")[2]


def label(value: Any, limit: int = 60) -> str:
    """Return a value as printable text of at most `limit` characters, cut at its start."""
    text = printable(str(value))
    return text if len(text) <= limit else "…" + text[1 - limit :]

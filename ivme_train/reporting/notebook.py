"""Output for Jupyter, which cannot move a cursor but can replace an output that it has shown."""

from __future__ import annotations

import html
import io
import sys
import time
from collections.abc import Callable
from typing import Any

from rich.console import Console, RenderableType

WIDTH = 100  # characters
SECONDS_BETWEEN_UPDATES = 0.5
_PRE = '<pre style="font-family: var(--jp-code-font-family, monospace); margin: 0">{code}</pre>'


def in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel, as in JupyterLab, Colab or VS Code."""
    ipython = sys.modules.get("IPython")  # A kernel has imported it, and nobody else should wait.
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class NotebookLive:
    """An output of the current cell that is replaced in place, as rich's Live is in a terminal."""

    def __init__(self, render: Callable[[], RenderableType], transient: bool) -> None:
        """`render` returns what to show now. A `transient` output is emptied when it stops."""
        self._render = render
        self._transient = transient
        self._handle: Any = None
        self._shown_at = 0.0

    def start(self) -> None:
        """Add the output to the cell."""
        from IPython.display import display

        self._handle = display(_bundle(self._render()), raw=True, display_id=True)

    def changed(self) -> None:
        """Show the present state, unless the last update was only a moment ago."""
        if self._handle and time.monotonic() - self._shown_at >= SECONDS_BETWEEN_UPDATES:
            self._handle.update(_bundle(self._render()), raw=True)
            self._shown_at = time.monotonic()

    def stop(self) -> None:
        """Show the final state, or nothing if the output is transient."""
        if self._handle:
            final = {"text/plain": ""} if self._transient else _bundle(self._render())
            self._handle.update(final, raw=True)


def _bundle(renderable: RenderableType) -> dict[str, str]:
    """Return a renderable as HTML and as plain text, by their MIME types."""
    console = Console(
        file=io.StringIO(),
        width=WIDTH,
        record=True,
        highlight=False,
        force_jupyter=False,
        color_system="truecolor",
    )
    console.print(renderable)
    return {
        "text/plain": console.export_text(clear=False),
        "text/html": console.export_html(inline_styles=True, code_format=_PRE),
    }


def framed(page: str) -> str:
    """Return a whole HTML page as a frame, so that its styles do not reach the notebook's."""
    return (
        f'<iframe sandbox="allow-downloads" srcdoc="{html.escape(page)}" title="Report" '
        'style="width: 100%; height: 48em; border: 0; resize: vertical"></iframe>'
    )

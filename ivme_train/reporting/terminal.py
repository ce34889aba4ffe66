"""Prints messages and progress bars: live on a terminal or in Jupyter, and as lines in a pipe."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

from rich import box, progress
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ivme_train.reporting.notebook import NotebookLive, in_notebook
from ivme_train.text import printable
from ivme_train.training.listener import RunListener

PLAIN_PROGRESS_SECONDS = 20  # between two lines of progress in a pipe
UNWRAPPED_WIDTH = 10_000  # so that a table in a pipe never splits a word
REFRESHES_PER_SECOND = 2


class _SafeStream:
    """A stream that ignores its errors, so that a lost terminal or reader cannot end a run."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = getattr(stream, "rich_proxied_file", stream)

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.flush()

    def isatty(self) -> bool:
        return not getattr(self._stream, "closed", False) and bool(self._stream.isatty())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _console(stream: Any, interactive: bool | None = None) -> Console:
    """Return a console for a stream. Only on a terminal does it wrap lines or use escapes."""
    # A Jupyter kernel sets FORCE_COLOR, which rich takes for a terminal.
    is_terminal = False if in_notebook() else None
    console = Console(
        file=stream,
        highlight=False,
        force_terminal=is_terminal,
        force_interactive=interactive,
        force_jupyter=False,
    )
    if not console.is_terminal:
        console.width = UNWRAPPED_WIDTH
    return console


def print_result(*parts: RenderableType) -> None:
    """Print what a command was asked for. Unlike a message, it is an error to lose this."""
    _console(sys.stdout).print(Group(*parts))


def literal(value: object, style: str = "") -> Text:
    """Return a value as text that is never read as markup, emoji or terminal codes."""
    return Text(printable(str(value)), style)


def number(value: float | None, spec: str = ".3g") -> str:
    """Format a number, with a dash for None."""
    return "-" if value is None else format(value, spec)


def duration(seconds: float) -> str:
    """Format a time as hours:minutes:seconds."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


def plain_table(left: list[str], right: list[str]) -> Table:
    """Return a table with columns of text and then of numbers. Long cells wrap and are not cut."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in left:
        table.add_column(literal(heading), overflow="fold")
    for heading in right:
        table.add_column(literal(heading), justify="right", overflow="fold")
    return table


class _TerminalLive(Live):
    def changed(self) -> None:
        """Do nothing, because rich redraws the output from a thread of its own."""


# Its owner calls changed() whenever there is news, and stop() at the end.
LiveOutput = _TerminalLive | NotebookLive


class Terminal(RunListener):
    """A listener that prints notices, warnings and the progress of long tasks."""

    def __init__(self, stderr: bool = False, prefix: str = "", once: bool = False) -> None:
        """`prefix` marks the lines of one of several jobs that share the terminal.

        With `once`, a message that many jobs give rise to is shown only the first time.
        """
        self._once = once
        self._said: set[str] = set()
        stream = _SafeStream(sys.stderr if stderr else sys.stdout)
        self.console = _console(stream, interactive=False if prefix else None)
        self._errors = _console(_SafeStream(sys.stderr))
        self._prefix = prefix

    def silence(self) -> None:
        """Print nothing from now on."""
        self.console = self._errors = Console(
            quiet=True, force_interactive=False, force_jupyter=False
        )

    def live(self, render: Callable[[], RenderableType], transient: bool) -> LiveOutput | None:
        """Start an output that shows `render()` in place, or return None in a pipe."""
        output: LiveOutput
        if self.console.is_interactive:
            output = _TerminalLive(
                console=self.console,
                get_renderable=render,
                refresh_per_second=REFRESHES_PER_SECOND,
                transient=transient,
            )
        elif in_notebook() and not self.console.quiet:
            output = NotebookLive(render, transient)
        else:
            return None
        output.start()
        return output

    def notice(self, message: str, style: str = "") -> None:
        self._say(self.console, message, style)

    def warning(self, message: str) -> None:
        console = self.console if self.console.is_interactive else self._errors
        self._say(console, f"warning: {message}", "yellow")

    def _say(self, console: Console, message: str, style: str) -> None:
        if message not in self._said:
            console.print(literal(self._prefix + message, style), soft_wrap=True)
        if self._once:
            self._said.add(message)

    @contextlib.contextmanager
    def task(self, description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        done = 0
        shown_at = time.monotonic()
        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[amount]}"),
            progress.TimeRemainingColumn() if total else progress.TimeElapsedColumn(),
            console=self.console,
        )
        task = bar.add_task(description, total=total, amount="")
        live = self.live(bar.get_renderable, transient=True)

        def advance(amount: int) -> None:
            nonlocal done, shown_at
            done += amount
            if time.monotonic() - shown_at > (0.1 if live else PLAIN_PROGRESS_SECONDS):
                shown_at = time.monotonic()
                text = f"{done / total:.0%}" if total else f"{done / 1e6:,.0f} MB"
                bar.update(task, completed=done, amount=text)
                if live:
                    live.changed()
                else:
                    self.notice(f"{description}: {text}")

        if not live:
            self.notice(f"{description}...")
        try:
            yield advance
        finally:
            if live:
                live.stop()

"""How long-running code tells the user what it is doing, without knowing who displays it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator


class Listener:
    """Receives messages and progress. This base shows nothing; subclasses override its methods."""

    def notice(self, message: str) -> None:
        """Tell the user something that needs no action."""

    def warning(self, message: str) -> None:
        """Tell the user that something is probably wrong."""

    @contextlib.contextmanager
    def task(self, description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        """Show the progress of long work. Call the yielded function with each amount done."""
        yield lambda amount: None

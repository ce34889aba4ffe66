"""Turns a signal into a request to stop after the current step."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, Self

STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")


def exit_code(signal_name: str | None) -> int:
    """Return the exit code of a command that this signal stopped, as shells give it."""
    return 130 if signal_name == "SIGINT" else 143


class StopRequest:
    """Inside this context, a signal is only noted. A second Ctrl-C still interrupts at once."""

    def __init__(
        self,
        names: Iterable[str] = STOP_SIGNALS,
        from_outside: Callable[[], int] = lambda: 0,
        on_signal: Callable[[int], None] = lambda number: None,
        save_on: Iterable[str] = (),
    ) -> None:
        """The signals of `save_on` ask for a checkpoint, after which the run goes on."""
        self._save_on = [getattr(signal, name) for name in save_on]
        self._wants_save = False
        self._received = 0
        self._from_outside = from_outside
        self._on_signal = on_signal
        self._numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
        self._previous: dict[int, Any] = {}

    @property
    def signal(self) -> int:
        """The number of the first signal that asked to stop, or 0."""
        return self._received or self._from_outside()

    def take_save_request(self) -> bool:
        """Return whether a signal has asked for a checkpoint since the last call."""
        wanted = self._wants_save
        if wanted:
            self._wants_save = False
        return wanted

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in self._numbers + self._save_on:
                under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        if number in self._save_on:
            self._wants_save = True
            return
        if self._received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = self._received or number
        self._on_signal(self._received)

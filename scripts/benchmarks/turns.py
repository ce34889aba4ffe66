"""Times us beside a peer. Each has its own process and settings, and they take turns.

Taking turns cancels the drift in a machine's speed.
"""

from __future__ import annotations

import multiprocessing
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from statistics import median

import torch

from benchmarks.common import peak_megabytes
from ivme_train.cli.main import OPENMP_SETTINGS
from ivme_train.config.run import RunSpec

Pause = Callable[[], None]
Work = Callable[[RunSpec, Pause], None]  # takes steps for ever, and calls Pause after each


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    peak_mb: int


def take_turns(ours: Work, peer: Work, config: RunSpec, turn: int, rounds: int) -> list[Timing]:
    """The median over `rounds` turns of `turn` steps, for ours and for the peer."""
    sides = [_Side(ours, config, turn, OPENMP_SETTINGS), _Side(peer, config, turn, {})]
    results = [[side.take_turn() for side in sides] for _ in range(rounds)]
    for side in sides:
        side.process.kill()
        side.process.join()
    return [
        Timing(median(seconds for seconds, _ in own) / turn, own[-1][1])
        for own in zip(*results, strict=True)
    ]


class _Side:
    def __init__(self, work: Work, config: RunSpec, turn: int, environment: dict[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(work, config, turn, far_end))
        added = {key: value for key, value in environment.items() if key not in os.environ}
        os.environ.update(added)
        self.process.start()
        for key in added:
            del os.environ[key]
        far_end.close()
        self._pipe.recv()  # the first turn compiles

    def take_turn(self) -> tuple[float, int]:
        self._pipe.send(None)
        result: tuple[float, int] = self._pipe.recv()
        return result


def _serve(work: Work, config: RunSpec, turn: int, pipe: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    steps, started = 0, 0.0

    def after_step() -> None:
        nonlocal steps, started
        steps += 1
        if steps % turn == 0:
            getattr(torch, config.device).synchronize()
            pipe.send((time.perf_counter() - started, peak_megabytes(config.device)))
            pipe.recv()
            started = time.perf_counter()

    work(config, after_step)

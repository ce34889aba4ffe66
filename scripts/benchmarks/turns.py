"""Times us beside a peer. Each has its own process and settings, and they take turns.

Taking turns cancels the drift in a machine's speed.
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from statistics import median
from unittest import mock

import torch

from benchmarks.common import peak_megabytes
from ivme_train.cli.main import OPENMP_SETTINGS
from ivme_train.config.run import RunSpec
from ivme_train.launching.launch import Options, launch
from ivme_train.reporting.display import Display
from ivme_train.runs.checkpoint import Progress
from ivme_train.runtime.cores import fastest_dtype

Pause = Callable[[], None]
Work = Callable[[RunSpec, Pause], object]  # takes steps for ever, and calls Pause after each


@dataclass(frozen=True)
class Entrant:
    work: Work
    spec: RunSpec
    is_ours: bool  # a peer keeps OpenMP's defaults, which suit it


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    peak_mb: int
    set_up_seconds: float  # importing and compiling


def train_ours(spec: RunSpec, after_step: Pause) -> None:
    class Timed(Display):
        def stepped(self, progress: Progress, loss: float) -> None:
            super().stepped(progress, loss)
            after_step()

    if spec.precision == "fp32":  # as on a CPU without bf16, which Muon would otherwise use
        mock.patch("torch.cpu._is_avx512_bf16_supported", return_value=False).start()
        fastest_dtype.cache_clear()
    with tempfile.TemporaryDirectory() as folder:
        launch(RunSpec.of(spec, out=folder), Timed(), Options())


def take_turns(entrants: list[Entrant], turn: int, rounds: int) -> list[Timing]:
    """For each, the median over `rounds` turns of `turn` steps."""
    sides = [_Side(entrant, turn) for entrant in entrants]
    results = [[side.take_turn() for side in sides] for _ in range(rounds)]
    for side in sides:
        side.stop()
    timings = []
    for side, own in zip(sides, zip(*results, strict=True), strict=True):
        a_turn = median(seconds for seconds, _ in own)
        timings.append(Timing(a_turn / turn, own[-1][1], side.first_turn_seconds - a_turn))
    return timings


class _Side:
    def __init__(self, entrant: Entrant, turn: int) -> None:
        environment, started = OPENMP_SETTINGS if entrant.is_ours else {}, time.perf_counter()
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self.process = context.Process(
            target=_serve, args=(entrant.work, entrant.spec, turn, far_end)
        )
        added = {key: value for key, value in environment.items() if key not in os.environ}
        os.environ.update(added)
        self.process.start()
        for key in added:
            del os.environ[key]
        far_end.close()
        self._pipe.recv()  # the first turn compiles
        self.first_turn_seconds = time.perf_counter() - started

    def stop(self) -> None:
        self._pipe.send(True)
        self.process.join(3)
        self.process.kill()  # in case it hangs as it exits
        self.process.join()

    def take_turn(self) -> tuple[float, int]:
        self._pipe.send(False)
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
            if pipe.recv():
                raise SystemExit
            started = time.perf_counter()

    work(config, after_step)

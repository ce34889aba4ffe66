"""What a run pays besides its plain steps. All but the start is read from one run's step times."""

from __future__ import annotations

import contextlib
import io
import itertools
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from statistics import median

from rich.console import Console
from rich.live import Live

from benchmarks.common import COMMAND, Row, peak_megabytes, seconds, timed_config
from ivme_train.config.run import RunSpec
from ivme_train.launching.launch import Options, launch
from ivme_train.reporting.display import Display
from ivme_train.reporting.terminal import REFRESHES_PER_SECOND
from ivme_train.runs.checkpoint import Progress

SAVE_EVERY = 15  # so the step that follows a save is not a logged one
BUSY_STEPS = 10


def measure(arguments: Namespace) -> list[Row]:
    return [_row(name, arguments) for name in (arguments.models or "tiny").split(",")]


def _row(name: str, arguments: Namespace) -> Row:
    steps = arguments.size or 300
    with tempfile.TemporaryDirectory() as scratch:
        overrides = [f"model={name}", f"save_every={SAVE_EVERY}", "eval_every=null"]
        overrides += ["steps=1e6", *arguments.overrides]
        config = timed_config(*overrides, f"out={scratch}/run")
        watch = _Watch(config, steps)
        with contextlib.suppress(KeyboardInterrupt):
            launch(config, watch, Options())
        start = _first_step_seconds(
            *overrides, f"batch_size={config.batch_size}", f"out={scratch}/2"
        )
    took = dict(enumerate((b - a for a, b in itertools.pairwise(watch.times)), start=2))

    def extra(chosen: range) -> float:
        """Over the step before, which cancels drift."""
        return median(took[step] - took[step - 1] for step in chosen)

    step = median(took[step] for step in range(2, steps))
    logging = extra(range(config.log_every, steps, config.log_every)) / config.log_every / step
    saving = extra(range(SAVE_EVERY + 1, steps, SAVE_EVERY))
    return {
        "model": name,
        "step_s": step,
        "warm_first_step_s": start,
        "logging_percent": 100 * logging,
        "display_percent": 100 * median(watch.refreshes) * REFRESHES_PER_SECOND,
        "save_s": saving,
        "saving_percent": 100 * saving / (60 * (config.save_minutes or float("inf"))),
        "slowdown_with_a_core_taken": median(list(took.values())[-BUSY_STEPS:]) / step,
        "peak_mb_after_two_saves": watch.peaks[2 * SAVE_EVERY],
        "peak_mb_at_the_end": watch.peaks[-1],
    }


class _Watch(Display):
    """The live display. After `steps` another program takes a core, and soon the run is ended."""

    def __init__(self, config: RunSpec, steps: int) -> None:
        super().__init__()
        self.console = Console(file=io.StringIO(), force_terminal=True, force_interactive=True)
        self._device, self._steps = config.device, steps
        self.times: list[float] = []
        self.refreshes: list[float] = []
        self.peaks: list[int] = []

    def stepped(self, progress: Progress, loss: float) -> None:
        super().stepped(progress, loss)
        self.times.append(time.perf_counter())
        self.peaks.append(peak_megabytes(self._device))
        if progress.step == self._steps and self._live:
            assert isinstance(self._live, Live)
            self.refreshes = [seconds(self._live.refresh, "cpu") for _ in range(20)]
            self._rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        if progress.step == self._steps + BUSY_STEPS:
            self._rival.kill()
            raise KeyboardInterrupt


def _first_step_seconds(*arguments: str) -> float:
    started = time.perf_counter()
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout or () if line.startswith("step 1/"))
        took = time.perf_counter() - started
        process.kill()
    return took

"""Shows a run as it trains: a live panel on a terminal or in Jupyter, and lines in a pipe."""

from __future__ import annotations

import copy
import math
import time
from collections import deque
from collections.abc import Callable

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ivme_train.config.run import RunSpec
from ivme_train.model.size import flops_per_token
from ivme_train.reporting.group_stats import COLUMNS, group_table, unhealthy
from ivme_train.reporting.overview import show_overview
from ivme_train.reporting.terminal import LiveOutput, Terminal, duration, number
from ivme_train.reporting.trackers import Tracker, open_trackers
from ivme_train.runs.checkpoint import Progress
from ivme_train.runs.history import schedule_of
from ivme_train.runs.records import Record, Summary, is_validation, is_watched
from ivme_train.runs.run import Run
from ivme_train.runtime.machine import peak_flops
from ivme_train.text import printable

CURVE_WIDTH = 40
VALIDATION_WIDTH = 16
PHASE_STYLES = {"warmup": "yellow", "stable": "green", "decay": "cyan"}


def sparkline(values: list[float], blocks: str) -> str:
    """Return a curve drawn with the characters of `blocks`, which go from low to high.

    It shows the logarithm of the height above the lowest point, so that late progress is visible.
    """
    count = min(CURVE_WIDTH, len(values))
    parts = [
        values[len(values) * i // count : len(values) * (i + 1) // count] for i in range(count)
    ]
    means = [sum(part) / len(part) for part in parts]
    if not means or max(means) == min(means):
        return blocks[0] * count
    heights = (
        math.log10(1 + 9 * (mean - min(means)) / (max(means) - min(means))) for mean in means
    )
    return "".join(blocks[round(height * (len(blocks) - 1))] for height in heights)


class Display(Terminal):
    """Shows one run, and passes its records on to the trackers and to a callback."""

    def __init__(
        self,
        prefix: str = "",
        brief: bool = False,
        callback: Callable[[Record], object] | None = None,
    ) -> None:
        """`brief` leaves out the overview, which a sweep has shown already."""
        super().__init__(prefix=prefix)
        self.run: Run | None = None
        self.steps_after_this_run = 0  # a sweep's, for its time left
        self._brief = brief
        self._callback = callback
        self._live: LiveOutput | None = None
        self._trackers: list[Tracker] = []
        self._losses: list[float] = []
        self._losses_seen = 0
        self._loss_stride = 1  # Only every so many losses are kept.
        self._training: Record = {}
        self._validation: Record = {}
        self._best: Record = {}
        self._scores: deque[float] = deque(maxlen=VALIDATION_WIDTH)
        self._progress = Progress()
        self._loss = math.nan
        self._first_stepped = (0, 0.0)  # the first step of this command, and when it ended

    def started(self, run: Run) -> None:
        self.run = run
        self._progress = Progress(step=run.start_step)
        self._schedule = schedule_of(run.spec)
        self._is_open = run.spec.steps is None
        if not self._brief:
            show_overview(self, run)
        self._trackers = open_trackers(run, self)
        for record in run.folder.log:
            self._remember(record)
        self._live = self.live(self._panel, transient=self._brief)
        if not self._live and run.spec.uses_torch_compile and not self._brief:
            self.notice("Compiling. The first time takes up to a minute.")

    def scored_parent(self, scores: Record) -> None:
        if not self._brief:
            self.notice(f"Before training: {validation_text(scores)}")

    def stepped(self, progress: Progress, loss: float) -> None:
        self._progress, self._loss = progress, loss
        if not self._first_stepped[0]:
            self._first_stepped = (progress.step, time.monotonic())
        if self._live:
            self._live.changed()

    def length_fixed(self, spec: RunSpec) -> None:
        self._schedule, self._is_open = schedule_of(spec), False
        if self._schedule.decay_frac:
            self.notice(f"Chose steps={spec.steps} warmup={spec.warmup}. The decay begins.")
        if self.run and self._schedule.end >= (self.run.most_steps or math.inf):
            self.notice(f"The run will finish early, after most_epochs={spec.most_epochs:g}.")
        elif self._progress.step < max(3, spec.warmup):
            fix = (
                "Raise minutes, or add compile=false."
                if spec.uses_torch_compile
                else "Raise minutes."
            )
            self.warning(f"Set-up and validation leave almost no time to train. {fix}")

    def logged(self, record: Record) -> None:
        self._remember(record)
        if self._callback:
            self._callback(copy.deepcopy(record))
        if is_watched(record):
            self._show_watched(record)
        elif record.get("skipped"):
            self.warning(
                f"Step {record['step']:,} was skipped: its loss or gradient is not finite."
            )
        elif not self._live:
            self.notice(self._line(record))

    def ended(self, summary: Summary) -> None:
        if self._live:
            self._live.stop()
            self._live = None  # it refers back to us, and the cycle would keep the weights alive
        for tracker in self._trackers:
            tracker.close()

    def _show_watched(self, record: Record) -> None:
        if self._brief:
            return
        step = f"step {self._position(record['step'])}"
        for task, metrics in record["tasks"].items():
            self.notice(f"{step}  {task}: " + "  ".join(f"{k} {v:.4f}" for k, v in metrics.items()))
        for sample in record["samples"]:
            self.notice(f"{step}  {sample['prompt']!r} -> {sample['text']!r}", "italic")

    def _remember(self, record: Record) -> None:
        """Send a record to the trackers, and keep what the panel shows of it."""
        for tracker in self._trackers:
            tracker.log(record)
        if is_watched(record):
            return
        if is_validation(record):
            self._validation = record
            if score := record["val_bpb"]:
                self._scores.append(score)
                if score < self._best.get("val_bpb", math.inf):
                    self._best = record
            return
        self._training = record
        self._losses_seen += 1
        if record["loss"] is not None and self._losses_seen % self._loss_stride == 0:
            self._losses.append(record["loss"])
        if len(self._losses) > 16 * CURVE_WIDTH:  # memory must not grow with the run
            self._losses, self._loss_stride = self._losses[::2], 2 * self._loss_stride

    def _length(self) -> int:
        """Return the run's steps, which are an estimate while its length is in minutes."""
        if self.run and self._is_open:
            return max(self.run.expected_steps, self._progress.step + 1)
        return int(self._schedule.end)

    def _position(self, step: int, form: str = "") -> str:
        return f"{step:{form}}/{'~' if self._is_open else ''}{self._length():{form}}"

    def _time_left(self) -> str:
        first_step, since = self._first_stepped
        step = self._progress.step
        if not first_step or step == first_step:
            return ""
        pace = (time.monotonic() - since) / (step - first_step)
        left = self._length() - step
        text = f"{duration(pace * left)} left"
        if self.steps_after_this_run:
            text += f", {duration(pace * (left + self.steps_after_this_run))} in all"
        return text

    def _speed(self) -> str:
        if not (self.run and self._training):
            return ""
        speed, spec = self._training["tokens_per_s"], self.run.spec
        text = f"{speed:,.0f} tok/s"
        if peak := peak_flops(self.run.hardware["name"]):
            used = speed * flops_per_token(spec.model, spec.seq_len)
            text += f"  MFU {used / peak / self.run.hardware['processes']:.0%}"
        return text

    def _line(self, record: Record) -> str:
        """Return a record as it is printed where there is no live panel."""
        step = f"step {self._position(record['step'])}"
        if is_validation(record):
            return f"{step}  {validation_text(record)}"
        lines = [
            f"{step}  {record['phase']}  loss {number(record['loss'], '.4f')}  "
            f"{self._speed()}  {self._time_left()}".rstrip()
        ]
        if record["step"] == self._schedule.steps and not self._brief:
            lines += [
                f"  {name} ({group['optimizer']}): "
                + "  ".join(f"{key} {number(group[key])}" for key in COLUMNS if key in group)
                for name, group in record["groups"].items()
            ]
        return "\n".join(lines)

    def _panel(self) -> RenderableType:
        step, steps = self._progress.step, self._length()
        if not self._first_stepped[0]:
            compiling = self.run and self.run.spec.uses_torch_compile
            return Text(
                "Compiling. The first time takes up to a minute." if compiling else "", "dim"
            )
        phase = self._schedule.phase(step - 1)
        top = Table.grid(padding=(0, 2))
        top.add_row(
            Text(f"{phase:6}", f"bold {PHASE_STYLES[phase]}"),
            ProgressBar(steps, step, width=24 if self.steps_after_this_run else 40),
            self._position(step, ","),
            self._time_left(),
        )
        blocks = "_.-=*#" if self.console.options.ascii_only else "▁▂▃▄▅▆▇█"
        curve = sparkline(list(self._losses), blocks)
        loss = Text.assemble(
            "loss    ", (f"{self._loss:<7.4f} ", "bold"), (curve, "magenta"), f"  {self._speed()}"
        )
        parts: list[RenderableType] = [top, loss]
        if self._validation:
            parts.append(
                Text(validation_text(self._validation, f" at step {self._validation['step']:,}"))
            )
        if self._best:
            worse = self._best is not self._validation
            best = f"  best {self._best['val_bpb']:.4f} at step {self._best['step']:,}"
            trend = sparkline(list(self._scores), blocks)
            parts.append(
                Text.assemble("trend   ", (trend, "cyan"), (best, "yellow" if worse else ""))
            )
        if self._progress.skipped_steps:
            parts.append(Text(f"skipped steps: {self._progress.skipped_steps:,}", "yellow"))
        table = group_table(self._training.get("groups", {}), unhealthy(self._training))
        return Group(*parts, "", table)


def validation_text(record: Record, when: str = "") -> str:
    """Return a validation's scores in words, with a line for each named source."""
    loss = number(record["val_loss"], ".4f")
    bits = number(record["val_bpb"], ".4f")
    if stderr := record.get("val_bpb_stderr"):
        bits += f" ± {stderr:.4f}"
    return f"validation loss {loss}, {bits} bits per byte{when}" + "".join(
        f"\n  {printable(name)}: {number(own['val_bpb'], '.4f')} after {own['epochs']:,.2f} epochs"
        for name, own in record.get("sources", {}).items()
    )

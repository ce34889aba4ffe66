"""What a launcher runs for each job: in this process, a joblib worker or a Slurm job."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import filelock
import torch

from ivme_train.config.run import Config
from ivme_train.errors import IvmeError
from ivme_train.launching.launch import Options, launch
from ivme_train.planning.sources import Sources
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.records import Summary
from ivme_train.runs.run import Run
from ivme_train.runtime.signals import STOP_SIGNALS
from ivme_train.sweeps.jobs import Request
from ivme_train.training.listener import RunListener
from ivme_train.training.trainer import Controls

STOP_FILE = ".stop"
Launch = Literal["here", "joblib", "submitit"]


@dataclass(frozen=True)
class Work:
    """All that a worker needs to train one job."""

    request: Request
    config: Config
    run: Run | None  # None if the job goes to another machine, which settles its own runtime
    trunks: list[Path]  # runs that may have trained its first steps
    branch_points: frozenset[int]  # steps that later jobs start from
    steps_after: int  # that the sweep has left when this job ends


@dataclass(frozen=True)
class JobInfo:
    """What a job's listener is told about the job's place in the sweep."""

    label: str
    number: int
    jobs: int
    steps_after: int  # that each worker has left when this job ends
    in_worker: bool
    has_own_log: bool


class JobListener(RunListener):
    """Hears the events of one job's run."""

    def job_ended(self, summary: Summary) -> None:
        """The job is over. This is also called for one that failed before it started."""


ListenerFactory = Callable[[JobInfo], JobListener]


def ask_to_stop(sweep: Path, number: int) -> None:
    """Ask every job to stop for this signal, through a file that reaches them wherever they run."""
    (sweep / STOP_FILE).write_bytes(b"%d" % number)


def stop_signal(sweep: Path) -> int:
    """Return the signal for which the sweep was asked to stop, or 0."""
    try:
        return int((sweep / STOP_FILE).read_bytes())
    except (OSError, ValueError):
        return 0


@contextlib.contextmanager
def own_slot(sweep: Path, slots: int) -> Iterator[int]:
    """Hold and yield a number below `slots` that no other running job holds."""
    while True:
        for slot in range(slots):
            lock = filelock.FileLock(sweep / f".slot-{slot}")
            try:
                lock.acquire(timeout=0.05)
            except filelock.Timeout:
                continue
            try:
                yield slot
            finally:
                lock.release()
            return


_until_exit = contextlib.ExitStack()


@functools.cache
def _lasting_slot(sweep: Path, slots: int) -> int:
    """Return a slot that this worker holds until it exits.

    A worker never changes its GPU, because it would keep its memory on the old one.
    """
    return _until_exit.enter_context(own_slot(sweep, slots))


@dataclass(frozen=True)
class Task:
    """The jobs that one command trains. A launcher copies it to each worker, and calls `run`."""

    sweep: Path
    waves: list[list[Work]]
    sources: Sources
    make_listener: ListenerFactory
    launch: Launch
    workers: int
    sweeper_pid: int

    @property
    def works(self) -> list[Work]:
        """The jobs in the order in which they are launched."""
        return [work for wave in self.waves for work in wave]

    @property
    def resume_command(self) -> str:
        return RunFolder(self.sweep).resume_command

    def run(self, number: int) -> str | None:
        """Train the job with this number, and return what went wrong, if anything did."""
        work = self.works[number]
        in_worker = os.getpid() != self.sweeper_pid
        if self.must_stop():
            return None
        if in_worker and self.launch == "joblib":  # the stop file does Ctrl-C's work here
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        info = JobInfo(
            label=work.request.label,
            number=number,
            jobs=len(self.works),
            steps_after=work.steps_after // self.workers,
            in_worker=in_worker,
            has_own_log=self.launch == "submitit",
        )
        listener = self.make_listener(info)
        controls = Controls(work.branch_points, STOP_SIGNALS, self.must_stop)
        if self.launch == "submitit":
            # submitit turns SIGUSR2 into a requeue. Slurm pre-empts with SIGTERM, and then kills
            # and requeues by itself, but only a job that has not exited.
            controls = Controls(work.branch_points, ["SIGUSR2"], self.must_stop, ["SIGTERM"])
        trunks = [RunFolder(path) for path in work.trunks]
        resuming = bool(work.request.dir)
        try:
            if self.launch == "joblib" and torch.cuda.device_count() > 1:
                torch.cuda.set_device(
                    _lasting_slot(self.sweep, self.workers) % torch.cuda.device_count()
                )
            options = Options(resuming, trunks, self.sources, controls, time.monotonic(), work.run)
            summary = launch(work.config, listener, options)
        except Exception as error:
            if not isinstance(error, IvmeError):
                traceback.print_exc()
            message = str(error) or type(error).__name__
            listener.job_ended({"status": "failed", "error": message})
            return message

        listener.job_ended(summary)
        if summary.get("signal") == "SIGUSR2":
            signal.raise_signal(signal.SIGUSR2)
        elif summary.get("signal"):
            ask_to_stop(self.sweep, signal.Signals[summary["signal"]])
        return None

    def must_stop(self) -> int:
        """Return the signal that stops this job, or 0. A worker also stops if its sweep dies."""
        orphaned = self.launch == "joblib" and self.sweeper_pid not in (os.getpid(), os.getppid())
        return signal.SIGTERM if orphaned else stop_signal(self.sweep)

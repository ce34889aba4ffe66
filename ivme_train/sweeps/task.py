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
from ivme_train.runtime.signals import STOP_SIGNALS
from ivme_train.sweeps.jobs import Request
from ivme_train.training.listener import RunListener
from ivme_train.training.trainer import Controls

STOP_FILE = ".stop"
Launch = Literal["here", "joblib", "submitit"]


@dataclass(frozen=True)
class Work:
    request: Request
    config: Config
    trunks: list[Path]  # runs that may have trained its first steps
    branch_points: frozenset[int]
    steps_after: int


@dataclass(frozen=True)
class JobInfo:
    label: str
    number: int
    jobs: int
    steps_after: int  # that each worker has left when this job ends
    in_worker: bool
    has_own_log: bool


class JobListener(RunListener):
    def job_ended(self, summary: Summary) -> None:
        """Also for a job that failed before it started."""


ListenerFactory = Callable[[JobInfo], JobListener]


def ask_to_stop(sweep: Path, number: int) -> None:
    """A file reaches every job, wherever it runs."""
    (sweep / STOP_FILE).write_bytes(b"%d" % number)


def stop_signal(sweep: Path) -> int:
    try:
        return int((sweep / STOP_FILE).read_bytes())
    except (OSError, ValueError):
        return 0


@contextlib.contextmanager
def own_slot(sweep: Path, slots: int) -> Iterator[int]:
    """A number below `slots` that no other running job holds."""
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
    """A worker never changes GPU, because it would keep its memory on the old one."""
    return _until_exit.enter_context(own_slot(sweep, slots))


@dataclass(frozen=True)
class Task:
    sweep: Path
    waves: list[list[Work]]
    sources: Sources
    make_listener: ListenerFactory
    launch: Launch
    workers: int
    sweeper_pid: int

    @property
    def works(self) -> list[Work]:
        return [work for wave in self.waves for work in wave]

    @property
    def resume_command(self) -> str:
        return RunFolder(self.sweep).resume_command

    def run(self, number: int) -> str | None:
        """Returns what went wrong, if anything did."""
        work, in_worker = self.works[number], os.getpid() != self.sweeper_pid
        if self.must_stop():
            return None
        if in_worker and self.launch == "joblib":  # the stop file does Ctrl-C's work here
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        label, steps_after = work.request.label, work.steps_after // self.workers
        has_own_log = self.launch == "submitit"
        listener = self.make_listener(
            JobInfo(label, number, len(self.works), steps_after, in_worker, has_own_log)
        )
        controls = Controls(work.branch_points, STOP_SIGNALS, self.must_stop)
        if self.launch == "submitit":
            # It turns SIGUSR2 into a requeue. Slurm pre-empts with SIGTERM, and then kills and
            # requeues by itself, but only a job that has not exited.
            controls = Controls(work.branch_points, ["SIGUSR2"], self.must_stop, ["SIGTERM"])
        trunks, resuming = [RunFolder(path) for path in work.trunks], bool(work.request.dir)
        try:
            if self.launch == "joblib" and torch.cuda.device_count() > 1:
                torch.cuda.set_device(
                    _lasting_slot(self.sweep, self.workers) % torch.cuda.device_count()
                )
            options = Options(resuming, trunks, self.sources, controls, time.monotonic())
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
        orphaned = self.launch == "joblib" and self.sweeper_pid not in (os.getpid(), os.getppid())
        return signal.SIGTERM if orphaned else stop_signal(self.sweep)

"""A search on the terminal: its plan, a line for each trial, and the winner."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from rich import filesize

from ivme_train.events import Listener
from ivme_train.planning.resolve import Resolved
from ivme_train.reporting.sweeps import JobLine, JobLog, SweepTerminal, job_display
from ivme_train.runs.sweep_index import read_jobs
from ivme_train.sweeps.jobs import Job
from ivme_train.sweeps.sweep import CHECKING
from ivme_train.sweeps.task import JobInfo, ListenerFactory
from ivme_train.sweeps.trunks import Assignment
from ivme_train.tuning.search_plan import Search, SearchListener
from ivme_train.tuning.search_space import Hyperparameter


class TrialLine(JobLine):
    def title(self, job: JobInfo) -> str:
        return re.sub(r"optim\.(muon|adamw)\.", "", job.label)


class SearchTerminal(SweepTerminal, SearchListener):
    has_planned = has_chosen = False

    def job_listener(self) -> ListenerFactory:
        return JobLog if self.has_chosen else functools.partial(job_display, TrialLine)

    def prepared(self, longest: Resolved) -> None:
        if not self.has_planned:
            super().prepared(longest)

    def planned(self, jobs: list[Job], waves: list[list[Assignment]], finished: int) -> None:
        if finished:
            self.notice("The winner is finished already.")

    @contextlib.contextmanager
    def task(self, description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        shown = Listener().task if description == CHECKING else super().task
        with shown(description, total) as advance:
            yield advance

    def needs_disk(self, needed: int, free: int) -> None:
        need = f"This search needs up to {filesize.decimal(needed)} of disk"
        if needed > free:
            self.warning(
                f"{need}, and only {filesize.decimal(free)} is free. Make room, or choose "
                "another out=."
            )
        else:
            self.notice(f"{need}. In the end, only the winner keeps its checkpoints.")

    def searching(self, search: Search, space: list[Hyperparameter], shares: list[float]) -> None:
        self.has_planned = True
        lengths = " and then ".join(f"{max(1, int(share * search.steps)):,}" for share in shares)
        steps = f"about {search.steps:,.0f}" if search.config.minutes else f"{search.steps:,.0f}"
        self.notice("Starting from " + " ".join(f"{each.key}={each.start}" for each in space))
        self.notice(
            f"Trials of {lengths} steps will cost at most {search.cost:g} runs of {steps}.\n"
        )

    def chose(self, cost: float) -> None:
        self.has_chosen = True
        self.notice(f"\nThe trials cost {cost:.2f} runs. Now the winner, at full length.", "bold")

    def concluded(self, path: Path) -> None:
        if self.has_chosen and read_jobs(path):
            super().concluded(path)

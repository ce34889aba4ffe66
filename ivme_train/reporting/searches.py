"""A search on the terminal: its plan, a line for each trial, and the winner."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ivme_train.events import Listener
from ivme_train.planning.dials import Dial
from ivme_train.planning.jobs import Job
from ivme_train.planning.resolve import Resolved
from ivme_train.planning.search import Values
from ivme_train.planning.sweep import CHECKING
from ivme_train.planning.task import JobListener, Place, Watcher
from ivme_train.planning.trunks import Assignment
from ivme_train.planning.tune import Search, SearchListener
from ivme_train.reporting.display import Display
from ivme_train.reporting.sweeps import JobDisplay, SweepTerminal
from ivme_train.runs.records import Record, Summary
from ivme_train.runs.sweep_index import read_jobs


class TrialDisplay(Display, JobListener):
    def __init__(self, place: Place) -> None:
        super().__init__(prefix="  " * place.in_worker, brief=True)
        self._label = re.sub(r"optim\.(muon|adamw)\.", "", place.label)

    def notice(self, message: str, style: str = "") -> None:
        if style:
            super().notice(message, style)

    def logged(self, record: Record) -> None:
        self._remember(record)

    def job_ended(self, summary: Summary) -> None:
        if summary["status"] == "done":
            self.notice(f"{summary['val_bpb']:.4f}  {self._label}", "none")
        else:
            cause = f": {summary['error']}" if summary["status"] == "failed" else ""
            self.notice(f"{summary['status']}  {self._label}{cause}", "yellow")


class SearchTerminal(SweepTerminal, SearchListener):
    has_planned = has_chosen = False

    def watcher(self) -> Watcher:
        return JobDisplay if self.has_chosen else TrialDisplay

    def prepared(self, longest: Resolved) -> None:
        if not self.has_planned:
            super().prepared(longest)

    def planned(self, jobs: list[Job], waves: list[list[Assignment]], finished: int) -> None:
        if finished:
            self.notice("Passing over what is finished already.")

    @contextlib.contextmanager
    def task(self, description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        shown = Listener().task if description == CHECKING else super().task
        with shown(description, total) as advance:
            yield advance

    def searching(self, search: Search, dials: list[Dial], shares: list[float]) -> None:
        self.has_planned = True
        lengths = " and then ".join(f"{max(1, int(share * search.steps)):,}" for share in shares)
        self.notice("Starting from " + " ".join(f"{dial.key}={dial.start}" for dial in dials))
        self.notice(
            f"Trials of {lengths} steps will cost at most {search.cost:g} runs of "
            f"{'about ' * bool(search.config.minutes)}{search.steps:,.0f}. Their scores are in "
            "bits per byte.\n"
        )

    def chose(self, values: Values, cost: float) -> None:
        self.has_chosen = True
        self.notice(
            f"\nThe trials cost {cost:.2f} runs. Training the winner at full length.", "bold"
        )

    def concluded(self, path: Path) -> None:
        if self.has_chosen and read_jobs(path):
            super().concluded(path)

"""Shows a sweep or a search on the terminal: its plan, each job as it runs, and the ranking."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from rich import filesize
from rich.console import Group, RenderableType

from ivme_train.config.ignored import key_of
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.reporting.data_overview import show_data
from ivme_train.reporting.display import Display, validation_text
from ivme_train.reporting.html import write_report
from ivme_train.reporting.leaderboard import show_leaderboard, write_csv
from ivme_train.reporting.overview import rate_warnings, show_exports
from ivme_train.reporting.terminal import Terminal, literal, plain_table
from ivme_train.reporting.verdicts import Verdicts, show_verdicts
from ivme_train.runs.entries import Entry, read_entries
from ivme_train.runs.folder import CONFIG
from ivme_train.runs.history import schedule_of
from ivme_train.runs.ranking import winners
from ivme_train.runs.records import Record, Summary
from ivme_train.runs.run import Run
from ivme_train.runs.sweep_index import read_jobs
from ivme_train.runtime.machine import ANY_MACHINE
from ivme_train.sweeps.jobs import Job
from ivme_train.sweeps.sweep import CHECKING, SweepListener
from ivme_train.sweeps.task import JobInfo, JobListener, ListenerFactory
from ivme_train.sweeps.trunks import Assignment
from ivme_train.tuning.search_plan import Search, SearchListener
from ivme_train.tuning.search_space import Hyperparameter, values_at

SHOWN_JOBS = 40  # in a dry run
SHOWN_TRIALS = 10  # in a search's leaderboard


class JobLog(Display, JobListener):
    """Shows a job's progress in full, where no other job shares its output."""

    def __init__(self, job: JobInfo) -> None:
        super().__init__(brief=True)
        self.notice(f"{job.label} (pid {os.getpid()})" if job.in_worker else job.label, "bold")

    def job_ended(self, summary: Summary) -> None:
        if summary["status"] == "done":
            self.notice(f"done: {validation_text(summary)}", "green")
        else:
            self.notice(*_ending(summary))


class JobLine(Display, JobListener):
    """Prints one line when the job ends. Until then, a terminal shows the live panel."""

    def __init__(self, job: JobInfo) -> None:
        # A prefix turns the live panel off, which workers that share a terminal need.
        super().__init__(prefix=" " if job.in_worker else "", brief=True)
        self.steps_after_this_run = job.steps_after
        self._title = self.title(job)

    def title(self, job: JobInfo) -> str:
        """Return the words that name the job in its line."""
        return f"[{job.number + 1}/{job.jobs}] {job.label}"

    def notice(self, message: str, style: str = "") -> None:
        pass

    def warning(self, message: str) -> None:
        super().warning(f"{self._title}: {message}")

    def logged(self, record: Record) -> None:
        self._remember(record)

    def job_ended(self, summary: Summary) -> None:
        text, style = _ending(summary)
        super().notice(f"{self._title}  {text}", style)

    def _panel(self) -> RenderableType:
        return Group(literal(self._title, "bold"), super()._panel())


class QuietJob(JobLine):
    """Prints nothing, and only passes the job's records on to the trackers."""

    def __init__(self, job: JobInfo) -> None:
        super().__init__(job)
        self.silence()


def job_display(line: type[JobLine], job: JobInfo) -> JobListener:
    """Return a full log for a job that has a file of its own, and else a `line`."""
    return JobLog(job) if job.has_own_log else line(job)


def _ending(summary: Summary) -> tuple[str, str]:
    """Return how a job ended, and the style to say it in."""
    if summary["status"] == "done":
        return f"done: {summary['val_bpb']:.4f} bits per byte", ""
    detail = summary.get("error") or f"saved at step {summary['steps']:,}"
    return f"{summary['status']}: {detail}", "red" if summary["status"] == "failed" else "yellow"


class SweepTerminal(Terminal, SweepListener):
    """Shows a sweep, and ends it by writing leaderboard.csv and report.html."""

    def __init__(self, command: Callable[[list[str]], str]) -> None:
        """`command` gives the command line for a job's overrides."""
        super().__init__(once=True)
        self._command = command

    def job_listener(self) -> ListenerFactory:
        return QuietJob if self.console.quiet else functools.partial(job_display, JobLine)

    def prepared(self, longest: Run) -> None:
        show_data(self, longest.data, longest.spec, longest.expected_steps)

    def planned(self, jobs: list[Job], waves: list[list[Assignment]], finished: int) -> None:
        if finished:
            self.notice(f"Jobs that are finished already: {finished:,}")
        if jobs:
            for spec in (job.spec for job in jobs if job.run.machine != ANY_MACHINE):
                mode = "compiled" if spec.compile else "eager"
                self.notice(
                    f"Device: {spec.device}, {spec.precision}, {mode}, threads: {spec.threads}"
                )
            for job in {job.spec.model: job for job in jobs}.values():
                show_exports(self, job.spec, job.run.data)
            for warning in rate_warnings(min((job.spec for job in jobs), key=lambda s: s.lr)):
                self.warning(warning)
            self._show_schedule_notes(jobs)
            requested = sum(job.run.expected_steps for job in jobs)
            shared = sum(assignment.start for wave in waves for assignment in wave)
            self.notice(
                f"\n{len(jobs):,} jobs: training {requested - shared:,} of {requested:,} steps, "
                f"{shared:,} saved by sharing ({shared / requested:.0%}).",
                "bold",
            )

    def previewed(self, jobs: list[Job], waves: list[list[Assignment]]) -> None:
        order = [assignment for wave in waves for assignment in wave]
        if not order:
            return
        numbers = {assignment.job: number for number, assignment in enumerate(order, 1)}
        table = plain_table(["job", *jobs[0].request.values, "starts from"], ["steps to train"])
        for assignment in order[:SHOWN_JOBS]:
            job, parent, start = jobs[assignment.job], assignment.parent, assignment.start
            steps = job.run.expected_steps - start
            table.add_row(
                str(numbers[assignment.job]),
                *map(literal, job.request.values.values()),
                f"job {numbers[parent.job]} at step {start:,}" if parent else "the start",
                f"about {steps:,}" if job.spec.minutes else f"{steps:,}",
            )
        self.console.print("", table)
        if len(order) > SHOWN_JOBS:
            self.notice(f"... and {len(order) - SHOWN_JOBS:,} more")

    def concluded(self, path: Path) -> None:
        entries = read_entries([path])
        show_leaderboard(self, entries, SHOWN_TRIALS if entries[0].in_search else None)
        verdicts = Verdicts.of(entries)
        show_verdicts(self, verdicts)
        try:
            write_csv(path / "leaderboard.csv", entries)
        except InputError as error:
            self.warning(f"The leaderboard was not saved: {error}")
        for best in winners(entries):
            self._show_command("To repeat the winner:", best)
        for entry in entries:
            if entry.in_search and not entry.is_trial and entry.status == "diverged":
                self._show_command("The settings that diverged:", entry)
        try:
            write_report(path / "report.html", entries, path.name, verdicts)
            self.notice(f"Report: {path / 'report.html'}")
        except InputError as error:
            self.warning(f"There is no report: {error}")

    def _show_command(self, heading: str, entry: Entry) -> None:
        """Print the command that trains a job alone."""
        assert entry.job
        overrides = [o for o in entry.job.overrides if key_of(o) not in ("out", "threads")]
        if entry.job.defaults_changed:  # Its overrides would give another run today.
            self.notice(f"{heading} see {entry.folder.path / CONFIG}")
        elif overrides:
            threads = f"threads={entry.summary['hardware']['threads']}"
            self.notice(heading)
            self.notice(f"  {self._command([*overrides, threads])}", "bold")

    def _show_schedule_notes(self, jobs: list[Job]) -> None:
        wsd = (job.spec for job in jobs if job.spec.schedule.name == "wsd")
        if any(schedule_of(spec).decay_is_delayed for spec in wsd):
            self.notice("Where decay_frac reaches into the warm-up, the decay starts after it.")
        warmups = defaultdict(set)
        for job in jobs:
            if job.request.config.warmup is None:
                warmups[job.family()].add(job.spec.warmup)
        mixed = [values for values in warmups.values() if len(values) > 1]
        if mixed:
            self.notice(
                "The default warm-up depends on steps, which keeps some jobs from sharing. "
                f"Set warmup={min(map(min, mixed))} to let them.",
                "yellow",
            )


def _typed(values: dict[str, float]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


class TrialLine(JobLine):
    """A trial's line. It has no number, since a search does not know how many will come."""

    def title(self, job: JobInfo) -> str:
        return re.sub(r"optim\.(muon|adamw)\.", "", job.label)


class SearchTerminal(SweepTerminal, SearchListener):
    """Shows a search: its plan, a line for each trial, and the full-length runs in full."""

    has_planned = False
    has_chosen = False  # whether the trials are over

    def job_listener(self) -> ListenerFactory:
        if self.console.quiet:
            return QuietJob
        return JobLog if self.has_chosen else functools.partial(job_display, TrialLine)

    def prepared(self, longest: Run) -> None:
        if not self.has_planned:
            super().prepared(longest)

    def planned(self, jobs: list[Job], waves: list[list[Assignment]], finished: int) -> None:
        if finished:
            self.notice("This run is finished already.")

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
            self.notice(f"{need}. In the end, only full-length runs keep checkpoints.")

    def searching(self, search: Search, space: list[Hyperparameter], shares: list[float]) -> None:
        self.has_planned = True
        lengths = " and then ".join(f"{max(1, int(share * search.steps)):,}" for share in shares)
        steps = f"about {search.steps:,.0f}" if search.config.minutes else f"{search.steps:,.0f}"
        start = {each.key: each.start for each in space}
        first = values_at(space, [0] * len(space), shares[0])
        self.notice(f"Starting from {_typed(start)}")
        self.notice(f"Trials of {lengths} steps will cost at most {search.cost:g} runs of {steps}.")
        scaled = {key: value for key, value in first.items() if value != start[key]}
        if scaled:
            self.notice(f"Shorter runs need other values, so the first trial has {_typed(scaled)}")
        self.notice("")

    def chose(self, cost: float) -> None:
        self.has_chosen = True
        self.notice(f"\nThe trials cost {cost:.2f} runs. Now the winner, at full length.", "bold")

    def checking_start(self) -> None:
        self.notice("\nNow the starting settings, at full length. The better run counts.", "bold")

    def concluded(self, path: Path) -> None:
        if self.has_chosen and read_jobs(path):
            super().concluded(path)

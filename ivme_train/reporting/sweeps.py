"""A sweep on the terminal: its plan, each job as it runs, and the ranking at the end."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from ivme_train.config.ignored import key_of
from ivme_train.errors import InputError
from ivme_train.planning.jobs import Job
from ivme_train.planning.resolve import Resolved
from ivme_train.planning.sweep import SweepListener
from ivme_train.planning.task import JobListener, Place, Watcher
from ivme_train.planning.trunks import Assignment
from ivme_train.reporting.advice import rate_warnings
from ivme_train.reporting.data_overview import show_data
from ivme_train.reporting.display import Display, validation_text
from ivme_train.reporting.html import write_report
from ivme_train.reporting.leaderboard import show_leaderboard, write_csv
from ivme_train.reporting.overview import show_exports
from ivme_train.reporting.terminal import Terminal, literal, plain_table
from ivme_train.runs.entries import Entry, read_entries
from ivme_train.runs.history import schedule_of
from ivme_train.runs.ranking import winners
from ivme_train.runs.records import Summary

SHOWN_JOBS, SHOWN_TRIALS = 40, 10


class JobDisplay(Display, JobListener):
    def __init__(self, place: Place) -> None:
        position = f"[{place.number + 1}/{place.jobs}] "
        super().__init__(prefix=position if place.in_worker else "", brief=True)
        self.steps_after_this_run = place.steps_after
        if place.in_worker:
            self.notice(f"{place.label} (pid {os.getpid()})", "bold")
        else:
            self.notice(f"\n{position}{place.label}", "bold")

    def job_ended(self, summary: Summary) -> None:
        if summary["status"] == "done":
            self.notice(f"done: {validation_text(summary)}", "green")
        else:
            detail = summary.get("error") or f"saved at step {summary['steps']:,}"
            style = "red" if summary["status"] == "failed" else "yellow"
            self.notice(f"{summary['status']}: {detail}", style)


class SweepTerminal(Terminal, SweepListener):
    def __init__(self, command: Callable[[list[str]], str]) -> None:
        """`command` spells out the command line for a job's overrides."""
        super().__init__(once=True)
        self._command = command

    def watcher(self) -> Watcher:
        return JobDisplay

    def prepared(self, longest: Resolved) -> None:
        show_data(self, longest.data(), longest.spec, longest.expected_steps())

    def planned(self, jobs: list[Job], waves: list[list[Assignment]], finished: int) -> None:
        if finished:
            self.notice(f"Jobs that are finished already: {finished:,}")
        if jobs:
            for spec in (job.spec for job in jobs if job.run.on_this_machine):
                mode = "compiled" if spec.compile else "eager"
                self.notice(
                    f"Device: {spec.device}, {spec.precision}, {mode}, threads: {spec.threads}"
                )
            for job in {job.spec.model: job for job in jobs}.values():
                show_exports(self, job.spec, job.run.data())
            for warning in rate_warnings(min((job.spec for job in jobs), key=lambda s: s.lr)):
                self.warning(warning)
            self._show_plan(jobs, [assignment for wave in waves for assignment in wave])
            self._show_schedule_notes(jobs)

    def concluded(self, path: Path) -> None:
        entries = read_entries([path])
        show_leaderboard(self, entries, SHOWN_TRIALS if entries[0].is_trial else None)
        write_csv(path / "leaderboard.csv", entries)
        for best in winners(entries):
            self._show_winner(best)
        try:
            write_report(path / "report.html", entries, path.name)
            self.notice(f"Report: {path / 'report.html'}")
        except InputError as error:
            self.warning(f"There is no report: {error}")

    def _show_winner(self, best: Entry) -> None:
        assert best.job
        if overrides := [o for o in best.job.overrides if key_of(o) not in ("out", "threads")]:
            threads = f"threads={best.summary['hardware']['threads']}"
            self.notice("To repeat the winner:")
            self.notice(f"  {self._command([*overrides, threads])}", "bold")

    def _show_plan(self, jobs: list[Job], order: list[Assignment]) -> None:
        numbers = {assignment.job: number for number, assignment in enumerate(order, 1)}
        table = plain_table(["job", *jobs[0].request.values, "starts from"], ["steps to train"])
        for assignment in order[:SHOWN_JOBS]:
            job, parent, start = jobs[assignment.job], assignment.parent, assignment.start
            table.add_row(
                str(numbers[assignment.job]),
                *map(literal, job.request.values.values()),
                f"job {numbers[parent.job]} at step {start:,}" if parent else "the start",
                f"{'about ' * bool(job.spec.minutes)}{job.run.expected_steps() - start:,}",
            )
        self.console.print("", table)
        if len(order) > SHOWN_JOBS:
            self.notice(f"... and {len(order) - SHOWN_JOBS:,} more")
        requested = sum(job.run.expected_steps() for job in jobs)
        saved = sum(assignment.start for assignment in order)
        self.notice(
            f"\n{len(order):,} jobs: training {requested - saved:,} of {requested:,} steps, "
            f"{saved:,} saved by sharing ({saved / requested:.0%}).",
            "bold",
        )

    def _show_schedule_notes(self, jobs: list[Job]) -> None:
        wsd = (job.spec for job in jobs if job.spec.schedule.name == "wsd")
        if any(schedule_of(spec).decay_is_delayed for spec in wsd):
            self.notice("Where decay_frac reaches into the warm-up, the decay starts after it.")
        warmups = defaultdict(set)
        for job in jobs:
            if job.request.config.warmup is None:
                warmups[job.family()].add(job.spec.warmup)
        if mixed := [values for values in warmups.values() if len(values) > 1]:
            self.notice(
                "The default warm-up depends on steps, which keeps some jobs from sharing. "
                f"Set warmup={min(map(min, mixed))} to let them.",
                "yellow",
            )

"""Runs a sweep from start to end: lock, check, plan, launch and record. It shows nothing itself."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ivme_train import targets
from ivme_train.config.identity import digest
from ivme_train.config.roles import Role
from ivme_train.config.run import Config
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import remove_partials
from ivme_train.planning.resolve import Earlier, resolve
from ivme_train.planning.sources import Sources
from ivme_train.runs.claim import claim, refuse_foreign
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import schedule_of
from ivme_train.runs.log import is_due
from ivme_train.runs.run import Run
from ivme_train.runs.sweep_index import SavedJob, is_search, is_sweep, read_jobs, write_index
from ivme_train.runtime.launch import default_threads
from ivme_train.runtime.machine import Machine
from ivme_train.runtime.signals import StopRequest
from ivme_train.sweeps import additions
from ivme_train.sweeps.jobs import Job, Request, with_folders
from ivme_train.sweeps.resuming import with_saved_settings
from ivme_train.sweeps.task import (
    STOP_FILE,
    Launch,
    ListenerFactory,
    Task,
    Work,
    ask_to_stop,
    stop_signal,
)
from ivme_train.sweeps.trunks import Assignment, plan

CHECKING = "Checking the jobs"


class Launcher(Protocol):
    """Runs jobs somewhere. launcher.py implements it with Hydra's launchers."""

    kind: Launch
    workers: int
    shares_trunks: bool
    reserves_gpu: bool

    def machine(self, config: Config, listener: Listener) -> Machine | None:
        """Return the machine to plan a job for, or None for this one."""

    def launch(self, task: Task) -> list[str | None]:
        """Run the task's jobs, a wave at a time, and return each job's error or None."""


class SweepListener(Listener):
    """Hears the events of a sweep as a whole."""

    def job_listener(self) -> ListenerFactory:
        """Return what makes each job's listener, in whichever process runs the job."""
        raise NotImplementedError

    def prepared(self, longest: Run) -> None:
        """A text has been prepared, and this is the longest run on it."""

    def planned(self, jobs: list[Job], waves: list[list[Assignment]], finished: int) -> None:
        """These jobs are about to be trained, and so many others are finished already."""

    def previewed(self, jobs: list[Job], waves: list[list[Assignment]]) -> None:
        """A dry run has ended."""

    def concluded(self, path: Path) -> None:
        """The sweep has ended, and its folder is still locked."""


@dataclass(frozen=True)
class Outcome:
    """How a command ended: the number of jobs that are left, and any signal that stopped it."""

    unfinished: int = 0
    stopped_by: int = 0  # the number of a signal


def run_sweep(
    path: Path, requests: list[Request], launcher: Launcher, listener: SweepListener, dry_run: bool
) -> Outcome:
    """Lock the sweep's folder, train the jobs that it lacks, and tell the listener how it ended."""
    if not is_sweep(path):
        refuse_foreign(path, "sweep")
    if is_search(path):
        raise InputError(f"{path} holds a search by ivme-train tune. Choose another out=.")
    with contextlib.nullcontext() if dry_run else claim(path):
        requests = with_saved_settings(path, requests, listener)
        sources = Sources(siblings=[job.folder for job in read_jobs(path)])
        outcome = run_jobs(path, requests, sources, launcher, listener, dry_run)
        if not dry_run:
            listener.concluded(path)
        return outcome


def run_jobs(
    path: Path,
    requests: list[Request],
    sources: Sources,
    launcher: Launcher,
    listener: SweepListener,
    dry_run: bool = False,
) -> Outcome:
    """Check every job and train the unfinished ones, in a folder that the caller has locked."""
    targets.allow(target for request in requests for target in request.config.targets)
    saved = read_jobs(path)
    jobs = _checked_jobs(path, requests, saved, sources, launcher, listener)
    distinct = {job.folder.path: job for job in jobs}
    finished = {place: job for place, job in distinct.items() if job.folder.is_finished()}
    changes = additions.runtime_changes(list(finished.values()))
    if changes:
        listener.warning(
            f"Finished jobs are kept as they were trained ({changes}). "
            "To train them again, choose another out=."
        )
    to_run = [job for place, job in distinct.items() if place not in finished]
    keys = [_trunk_key(job) if launcher.shares_trunks else job.folder.path for job in to_run]
    waves = plan([(key, schedule_of(job.spec)) for key, job in zip(keys, to_run, strict=True)])
    listener.planned(to_run, waves, len(finished))
    if dry_run:
        listener.previewed(to_run, waves)
        return Outcome()

    works = _works(to_run, waves, saved, launcher)
    make_listener = listener.job_listener()
    task = Task(path, works, sources, make_listener, launcher.kind, launcher.workers, os.getpid())
    stopped_by = _launch(task, jobs, launcher)
    unfinished = sum(not job.folder.is_finished() for job in to_run)
    if not unfinished:
        _remove_branch_points(list(distinct.values()))
    return Outcome(unfinished, stopped_by)


def _trunk_key(job: Job) -> Hashable:
    """Return a key that is equal for jobs that can share their first steps."""
    if job.spec.minutes:  # It must spend its own time, so it shares nothing.
        return job.folder.path
    warmup = None if job.spec.schedule.custom else job.spec.warmup
    return job.family(), schedule_of(job.spec).mixture, warmup


def _checked_jobs(
    path: Path,
    requests: list[Request],
    saved: Sequence[SavedJob],
    sources: Sources,
    launcher: Launcher,
    listener: SweepListener,
) -> list[Job]:
    """Resolve every request and give it its folder, or refuse the whole command."""
    jobs = []
    with listener.task(CHECKING, len(requests)) as advance:
        for request in requests:
            try:
                jobs.append(_resolved(path, request, saved, sources, launcher, listener))
            except InputError as error:
                where = f"In the job {request.label}: " if request.values else ""
                raise InputError(f"{where}{error}") from error
            advance(1)
    if not jobs:
        return []
    jobs = with_folders(jobs, saved, path)
    new = [job for job in jobs if not job.request.dir]
    if new:
        additions.refuse_other_settings(path, new, saved)
    by_data = defaultdict(list)
    for job in jobs:
        by_data[job.run.data.facts.fingerprint].append(job)
    for members in by_data.values():
        longest = max(members, key=lambda job: job.run.expected_steps * job.spec.step_tokens)
        listener.prepared(longest.run)
    additions.refuse_other_inputs(path, jobs, saved)
    return jobs


def _resolved(
    path: Path,
    request: Request,
    saved: Sequence[SavedJob],
    sources: Sources,
    launcher: Launcher,
    listener: Listener,
) -> Job:
    """Resolve one request, with the inputs that the sweep's other jobs have learned from."""
    config = request.config
    earlier = Earlier.read(RunFolder(path / request.dir)) if request.dir else None
    if launcher.kind == "joblib" and not (config.threads or earlier):
        config = Config.of(config, threads=max(1, default_threads() // launcher.workers))
    if request.dir and config.init_from and not (earlier and earlier.checkpoint):
        # The parent may have been trained further since the other jobs started from it.
        same = (old for old in saved if old.config and old.config.init_from == config.init_from)
        pinned = next(filter(None, (old.inputs.parent_sha256 for old in same if old.inputs)), None)
        sources.parent(config.init_from, listener, pinned)
    machine = launcher.machine(config, listener)
    run = resolve(config, sources, listener, earlier, machine=machine, resuming=bool(request.dir))
    if not run.data.facts.val_tokens:
        raise InputError(
            "All the held-out text is also in the training text, so the jobs would have no scores "
            "to compare. Give other text as data.val_path."
        )
    return Job(request, run)


def _works(
    jobs: list[Job], waves: list[list[Assignment]], saved: Sequence[SavedJob], launcher: Launcher
) -> list[list[Work]]:
    """Return what the workers need for each job, wave by wave."""
    # A job may also branch from the jobs of earlier commands that differ only in their rates.
    relatives = defaultdict(list)
    for old in saved if launcher.shares_trunks else ():
        if old.config and old.inputs:
            relatives[digest(old.config, roles=[Role.DEFINES])].append(old.folder.path)
    steps_left = sum(jobs[a.job].run.expected_steps - a.start for wave in waves for a in wave)

    def work(assignment: Assignment) -> Work:
        nonlocal steps_left
        job = jobs[assignment.job]
        steps_left -= job.run.expected_steps - assignment.start
        config = job.config
        trunks = [jobs[ancestor.job].folder.path for ancestor in assignment.ancestors]
        if not config.minutes:
            older = relatives[digest(job.spec, roles=[Role.DEFINES])]
            trunks += [path for path in older if path != job.folder.path]
        if launcher.kind == "joblib":
            config = Config.of(config, threads=job.spec.threads)
        if launcher.reserves_gpu and config.device == "auto":  # or it might train on the CPU
            config = Config.of(config, device="cuda")
        run = None if launcher.kind == "submitit" else job.run
        branch_points = frozenset(assignment.branch_points)
        return Work(job.request, config, run, trunks, branch_points, steps_left)

    return [[work(assignment) for assignment in wave] for wave in waves]


def _launch(task: Task, jobs: list[Job], launcher: Launcher) -> int:
    """Run the task, with sweep.json written before and after. Return any signal that stopped it."""
    path = task.sweep
    errors: dict[Path, str] = {}
    remove_partials(path)
    (path / STOP_FILE).unlink(missing_ok=True)
    write_index(path, [_to_save(path, job, errors) for job in jobs])
    try:
        with StopRequest(on_signal=functools.partial(ask_to_stop, path)):
            results = zip(task.works, launcher.launch(task), strict=False)
            errors = {Path(str(work.config.out)): error for work, error in results if error}
    finally:
        stopped_by = stop_signal(path)
        write_index(path, [_to_save(path, job, errors) for job in jobs])
    for leftover in [path / STOP_FILE, *path.glob(".slot-*")]:
        with contextlib.suppress(OSError):  # Windows keeps a file that a worker still has open
            leftover.unlink()
    return stopped_by


def _to_save(path: Path, job: Job, errors: Mapping[Path, str]) -> SavedJob:
    return SavedJob(
        job.folder,
        job.folder.path.relative_to(path).as_posix(),
        job.request.overrides,
        job.request.values,
        errors.get(job.folder.path),
        None if job.spec.minutes else job.spec.steps,
        job.config.to_dict(),
        job.request.defaults_changed,
    )


def _remove_branch_points(jobs: list[Job]) -> None:
    """Remove the checkpoints that served only for branching."""
    for job in jobs:
        spec = job.folder.spec()
        older = job.folder.checkpoint_steps()[1:]
        kept = schedule_of(spec).decay_start, job.folder.best_validation().get("step")
        job.folder.prune([s for s in older if s not in kept and not is_due(s, spec.save_every)])

"""Reads and writes sweep.json, the list of a sweep's jobs.

Results are read from the jobs' folders, and only copied into sweep.json. The file is read back for
what a folder cannot tell: the overrides as they were typed, and the jobs that have not begun.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ivme_train.config.identity import role, varying_keys
from ivme_train.config.roles import Role
from ivme_train.config.run import Config
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import read_json, write_json
from ivme_train.migrations import migrate, versioned
from ivme_train.runs.checkpoint import Inputs
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.moving import relocated
from ivme_train.runs.records import Form

SWEEP_FILE, SEARCH_FILE = "sweep.json", "search.json"
# The names of a search's jobs begin with these: a short trial, the trials' winner at full length,
# and the starting settings at full length.
TRIAL, WINNER, UNTUNED = "trial_", "winner", "untuned"
FINAL = ("done", "diverged")  # A job with any other status is still to be trained.
_DIGEST = "[0-9a-f]" * 8


class _JobForm(Form):
    """The fields of a job in sweep.json that are read back."""

    dir: str
    overrides: list[str] = []  # noqa: RUF012
    values: dict[str, str | bool | int | float | None] = {}  # noqa: RUF012
    error: str | None = None
    steps_requested: int | None = None
    config: dict[str, Any] | None = None
    defaults_changed: bool = False


@dataclass
class SavedJob:
    """A job that a sweep's folder holds or lists."""

    folder: RunFolder
    dir: str  # relative to the sweep
    overrides: list[str] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)  # of the keys that are swept
    error: str | None = None
    steps_requested: int | None = None
    requested_config: dict[str, Any] | None = None
    defaults_changed: bool = False  # since its overrides were typed

    @cached_property
    def config(self) -> Config | None:
        """The settings of the job's run, or else those it asked for. None if both are lost."""
        if spec := self.folder.saved_spec():
            return spec
        try:
            return relocated(Config.from_dict(self.requested_config), self.folder.path)
        except InputError:
            return None

    @cached_property
    def inputs(self) -> Inputs | None:
        """What the job has learned from, or None if it has not been trained."""
        if newest := next(self.folder.checkpoints(Listener()), None):
            return newest.inputs
        summary = self.folder.summary()
        if summary and self.config and not self.config.data.sources:
            return Inputs(summary["data"]["fingerprint"])
        return None

    @property
    def typed(self) -> dict[str, Any]:
        """The job's overrides, as the text that was typed for each key."""
        return dict(override.lstrip("+").partition("=")[::2] for override in self.overrides)


def _has_job(path: Path, name: str) -> bool:
    """Return whether `path` holds a job whose name matches this pattern."""
    jobs = () if path.name == "earlier" else map(RunFolder, path.glob(f"{name}-{_DIGEST}"))
    return any(job.exists() for job in jobs) and not RunFolder(path).exists()


def is_search(path: Path) -> bool:
    """Return whether this folder holds a search. Its jobs' names tell, if search.json is lost."""
    has_plan = "over" in read_json(path / SEARCH_FILE)
    return has_plan or _has_job(path, f"{TRIAL}[0-9][0-9]") or _has_job(path, WINNER)


def is_sweep(path: Path) -> bool:
    """Return whether this folder holds a sweep. A search's folder is one too."""
    has_index = "steps_requested" in read_json(path / SWEEP_FILE)
    return has_index or _has_job(path, "*") or is_search(path)


def first_finished(folder: RunFolder) -> RunFolder:
    """Return the run that a job stands for.

    That is the job's own folder, unless the user has extended it. Its first model is then in
    earlier/.
    """
    done = [run for run in folder.earlier_runs() if run.summary().get("status") == "done"]
    return min(done, key=RunFolder.wall_seconds, default=folder)


def status_of(folder: RunFolder, error: str | None) -> str:
    """Return a job's status. `error` is the sweep's record of a job that failed with no summary."""
    status: str = folder.summary().get("status", "stopped" if folder.exists() else "pending")
    return "failed" if error and status not in FINAL else status


def read_jobs(path: Path) -> list[SavedJob]:
    """Return the jobs that sweep.json lists, and then any others that the folder holds."""
    stored = _read_index(path).get("jobs")
    rows = stored if isinstance(stored, list) else []
    forms = [_JobForm(**row) for row in rows if _JobForm.fits(row)]
    listed = {form.dir.partition("/")[0] for form in forms}
    for child in sorted(path.glob(f"*-{_DIGEST}")):
        if child.name not in listed and RunFolder(child).exists():
            forms.append(_JobForm(dir=child.name))
    jobs = []
    for form in forms:
        child = path / form.dir.partition("/")[0]
        if path.resolve() in child.resolve().parents:
            folder = first_finished(RunFolder(child))
            job = SavedJob(
                folder,
                dir=folder.path.relative_to(path).as_posix(),
                overrides=form.overrides,
                values=form.values,
                error=form.error,
                steps_requested=form.steps_requested,
                requested_config=form.config,
                defaults_changed=form.defaults_changed,
            )
            jobs.append(job)
    _fill_values(jobs)
    return jobs


def _fill_values(jobs: list[SavedJob]) -> None:
    """Give each job a value for every swept key, whichever command it came from."""
    keys = list(dict.fromkeys(key for job in jobs if job.overrides for key in job.values))
    if not all(job.overrides for job in jobs):
        varying = varying_keys([job.config for job in jobs if job.config])
        keys += [key for key in varying if role(key) != Role.FREE and key not in keys]
    for job in jobs:
        if list(job.values) != keys:
            known = job.typed | (job.config.flat if job.config else {}) | job.values
            job.values = {key: cell(known.get(key, "default")) for key in keys}


def cell(value: Any) -> Any:
    """Return a setting's value as a table shows it."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else value


def write_index(path: Path, asked: Sequence[SavedJob]) -> None:
    """Add a command's jobs to those of earlier commands, which keep their places."""
    before = read_jobs(path)
    replaced = {job.dir for job in asked}
    places = {job.dir: place for place, job in enumerate(before)}
    jobs = [*(job for job in before if job.dir not in replaced), *asked]
    jobs.sort(key=lambda job: places.get(job.dir, len(before)))
    _fill_values(jobs)
    rows = list(map(_row, jobs))
    update_index(
        path,
        steps_requested=sum(row["steps_requested"] or 0 for row in rows),
        steps_computed=sum({row["dir"]: row["steps_computed"] for row in rows}.values()),
        jobs=rows,
    )


def update_index(path: Path, **fields: Any) -> None:
    """Set these fields of sweep.json, and keep the others."""
    write_json(path / SWEEP_FILE, versioned(_read_index(path) | fields))


def _read_index(path: Path) -> dict[str, Any]:
    return migrate("sweep", read_json(path / SWEEP_FILE), path / SWEEP_FILE)


def _row(job: SavedJob) -> dict[str, Any]:
    """Return a job as sweep.json holds it."""
    summary = job.folder.summary()
    status = status_of(job.folder, job.error)
    is_final = status in FINAL
    steps = job.steps_requested
    if not steps and job.config and not job.config.minutes:
        steps = job.config.steps
    return {
        "dir": job.dir,
        "overrides": job.overrides,
        "values": job.values,
        "status": status,
        "val_bpb": summary.get("val_bpb") if status == "done" else None,
        "weights_sha256": summary.get("weights_sha256"),
        "steps_computed": summary.get("steps", 0) - summary.get("inherited_steps", 0),
        "error": summary.get("error") if is_final else job.error or summary.get("error"),
        "steps_requested": steps,
        "fingerprint": job.inputs and job.inputs.fingerprint,
        "parent_sha256": job.inputs and job.inputs.parent_sha256,
        "config": None if is_final else job.requested_config,
        "defaults_changed": job.defaults_changed,
    }

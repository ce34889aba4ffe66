"""The jobs in a sweep's folder: those that sweep.json lists, and any others that lie there."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ivme_train.config.identity import digest, role, varying_keys
from ivme_train.config.roles import Role
from ivme_train.config.run import Config
from ivme_train.errors import InputError
from ivme_train.files import read_json
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.moving import relocated
from ivme_train.runs.records import Form

SWEEP_FILE, SEARCH_FILE = "sweep.json", "search.json"
Value = str | bool | int | float | None


class Listed(Form):
    """One job in sweep.json."""

    dir: str
    overrides: list[str] = []  # noqa: RUF012
    values: dict[str, Value] = {}  # noqa: RUF012
    status: str = "pending"
    val_bpb: float | None = None
    weights_sha256: str | None = None
    steps_computed: int = 0
    error: str | None = None
    steps_requested: int | None = None
    fingerprint: str | None = None
    parent_sha256: str | None = None
    config: dict[str, Any] | None = None  # until the job has finished

    @property
    def typed(self) -> dict[str, Any]:
        return dict(override.lstrip("+").partition("=")[::2] for override in self.overrides)

    def settings(self, sweep: Path) -> Config | None:
        if saved := RunFolder(sweep / self.dir).saved_spec():
            return saved
        try:
            return relocated(Config.from_dict(self.config), sweep / self.dir)
        except InputError:
            return None


def is_search(path: Path) -> bool:
    return (path / SEARCH_FILE).is_file() and "over" in read_json(path / SEARCH_FILE)


def is_sweep(path: Path) -> bool:
    """A search's folder is one too."""
    is_listed = "steps_requested" in read_json(path / SWEEP_FILE)
    return is_listed or is_search(path) or any(_job_folders(path))


def is_intact(path: Path) -> bool:
    jobs = read_json(path / SWEEP_FILE).get("jobs")
    return isinstance(jobs, list) and all(map(Listed.fits, jobs))


def _job_folders(path: Path) -> Iterator[RunFolder]:
    if not RunFolder(path).exists() and path.name != "earlier":
        folders = map(RunFolder, sorted(path.glob(f"*-{'[0-9a-f]' * 8}")))
        yield from filter(RunFolder.exists, folders)


def read_jobs(path: Path) -> list[Listed]:
    """A job that was extended since stands for the model that the sweep trained, in earlier/."""
    stored = read_json(path / SWEEP_FILE).get("jobs")
    jobs = [Listed(**job) for job in stored if Listed.fits(job)] if isinstance(stored, list) else []
    jobs = [job for job in jobs if path.resolve() in (path / job.dir).resolve().parents]
    for job in jobs:
        ending = f"-{str(job.weights_sha256)[:8]}"
        folder = RunFolder(path / job.dir)
        kept = [run for run in folder.earlier_runs() if run.path.name.endswith(ending)]
        if kept and folder.summary().get("weights_sha256") != job.weights_sha256:
            job.dir += f"/earlier/{kept[0].path.name}"
    listed = {job.dir.partition("/")[0] for job in jobs}
    for folder in _job_folders(path):
        if folder.path.name not in listed:
            named = (
                run
                for run in (folder, *folder.earlier_runs())
                if (spec := run.saved_spec()) and folder.path.name.endswith(digest(spec))
            )
            jobs.append(Listed(dir=next(named, folder).path.relative_to(path).as_posix()))
    return with_all_values(path, jobs)


def with_all_values(path: Path, jobs: list[Listed]) -> list[Listed]:
    """Gives each job a value for every swept key, whichever command it came from."""
    keys = list(dict.fromkeys(key for job in jobs if job.overrides for key in job.values))
    if all(job.overrides and list(job.values) == keys for job in jobs):
        return jobs
    configs = [job.settings(path) for job in jobs]
    if not all(job.overrides for job in jobs):
        varying = varying_keys([config for config in configs if config])
        keys += [key for key in varying if role(key) != Role.FREE and key not in keys]
    for job, config in zip(jobs, configs, strict=True):
        known = job.typed | (config.flat if config else {}) | job.values
        job.values = {key: cell(known.get(key, "default")) for key in keys}
    return jobs


def cell(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, tuple) else value

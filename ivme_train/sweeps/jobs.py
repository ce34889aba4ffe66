"""A sweep's jobs: each resolved and checked, and given its folder, before any trains."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ivme_train.config.identity import THE_RUN, digest, role, settings, varying_keys
from ivme_train.config.roles import Role
from ivme_train.config.run import Config, RunSpec
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.run import Run
from ivme_train.runs.sweep_index import SavedJob


@dataclass(frozen=True)
class Request:
    """A job as a command asks for it, before its open settings are resolved."""

    overrides: list[str]
    values: dict[str, Any]  # of the keys that are swept
    config: Config
    dir: str | None = None  # of a job that the sweep has already
    defaults_changed: bool = False  # The overrides alone would give another config today.

    @property
    def label(self) -> str:
        """The job's swept values, as they would be typed."""
        return " ".join(f"{key}={value}" for key, value in self.values.items()) or "job"


@dataclass(frozen=True)
class Job:
    """A request with the run that it resolves to."""

    request: Request
    run: Run

    @property
    def spec(self) -> RunSpec:
        return self.run.spec

    @property
    def folder(self) -> RunFolder:
        return RunFolder.of(self.spec)

    @property
    def config(self) -> Config:
        """The resolved settings, with the runtime left to the machine that runs the job."""
        return Config.of(self.spec, **settings(self.request.config, Role.RUNTIME))

    def family(self) -> Hashable:
        """Return a key that is equal for jobs that may share their first steps."""
        roles = (Role.DEFINES, Role.LOCATION, Role.RUNTIME, Role.FREE)
        return tuple((settings(self.spec, *roles) | {"out": None}).items())


def swept_keys(jobs: Sequence[Job], saved: Sequence[SavedJob]) -> set[str]:
    """Return the keys that any command has swept, and those whose values follow from them."""
    named = {key for old in saved for key in old.values} | set(jobs[0].request.values)
    return named | set(varying_keys([job.config for job in jobs])) - {"out", "eval_from"}


def dirs_by_digest(saved: Sequence[SavedJob], also: Collection[str] = ()) -> dict[str, str]:
    """Return the folders of saved jobs by the digest of their settings.

    A folder's name ends with the digest from when it was made, which a later release may compute
    differently. The name still finds a job whose config is lost, or has turned minutes into steps.
    """
    named = {old.dir.partition("/")[0][-8:]: old.dir for old in saved}
    return named | {digest(old.config, also): old.dir for old in saved if old.config}


def with_folders(jobs: list[Job], saved: Sequence[SavedJob], sweep: Path) -> list[Job]:
    """Give each job the folder that has its settings, or a new one named by their digest."""
    keys = swept_keys(jobs, saved) & set(jobs[0].spec.flat)
    # A swept key that is no part of a run's identity, such as threads, still tells jobs apart.
    apart = {key for key in keys if role(key) not in THE_RUN}
    dirs = dirs_by_digest(saved, apart)
    placed = []
    for job in jobs:
        values = job.request.values.items()
        ending = digest(job.config, apart)
        words = "-".join(f"{key.rpartition('.')[2]}_{str(value)[-24:]}" for key, value in values)
        name = re.sub(r"[^A-Za-z0-9_.-]+", "_", words)[:80] or "job"
        folder = sweep / (job.request.dir or dirs.setdefault(ending, f"{name}-{ending}"))
        spec = RunSpec.of(job.spec, out=str(folder))
        placed.append(Job(job.request, dataclasses.replace(job.run, spec=spec)))
    return placed

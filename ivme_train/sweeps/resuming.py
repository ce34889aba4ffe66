"""Turns the jobs that a sweep's folder holds back into requests.

A saved job goes on with its saved settings, and not with what its overrides would give today.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ivme_train.config.composer import Composer, changed
from ivme_train.config.identity import THE_RUN, differences, listed, role, settings
from ivme_train.config.ignored import key_of
from ivme_train.config.overrides import KNOWN_KEYS
from ivme_train.config.roles import Role
from ivme_train.config.run import Config
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.runs.sweep_index import SavedJob, read_jobs
from ivme_train.sweeps.jobs import Request
from ivme_train.text import command_line


def unfinished_requests(path: Path) -> list[Request]:
    """Return a request for each job of the sweep that is still to be trained."""
    jobs = list({job.dir: job for job in read_jobs(path)}.values())
    requests = []
    for job in jobs:
        if job.folder.is_finished():
            continue
        config = job.config or _rebuilt_config(path, job, jobs)
        if job.folder.exists():
            config = config.reopened()
        requests.append(Request(job.overrides, job.values, config, job.dir, job.defaults_changed))
    return requests


def resumed(saved: Config, overrides: Sequence[str]) -> Config:
    """Return a job's config with the overrides of a resume, which may not change what it learns."""
    config = changed(saved, overrides)
    if other := differences(saved, config, *THE_RUN):
        raise InputError(
            f"resume cannot change the settings of a sweep:{listed(other)}\n"
            "Add jobs with -m and the same out=, or resume one job's folder."
        )
    return config


def on_this_machine(saved: Config, now: Config) -> Config:
    """Return the saved settings, with the runtime, the logging and the paths of `now`."""
    current = settings(now, Role.RUNTIME, Role.FREE, Role.LOCATION)
    return saved.changed(current | {"auto": saved.auto})


def with_saved_settings(path: Path, requests: list[Request], listener: Listener) -> list[Request]:
    """Give requests the settings that their overrides meant when the sweep began.

    This lets the command that began a sweep find its jobs again, or add values to it, after an
    upgrade has changed the defaults.
    """
    earlier = [job for job in read_jobs(path) if job.defaults_changed]
    result = [request if request.dir else _as_before(request, earlier) for request in requests]
    if result != requests:
        listener.notice("The defaults have changed since this sweep began. It keeps its settings.")
    return result


def _as_before(request: Request, earlier: Sequence[SavedJob]) -> Request:
    for job in earlier:
        # No digest can find the folder of a job whose config was not saved.
        is_same = job.values == request.values and same_overrides(job.overrides, request.overrides)
        if is_same and not job.config:
            request = dataclasses.replace(request, dir=job.dir)
    config = _like_sibling(request.overrides, request.values, earlier)
    if not config:
        return request
    config = on_this_machine(config, request.config)
    return dataclasses.replace(request, config=config, defaults_changed=True)


def same_overrides(one: Sequence[str], other: Sequence[str]) -> bool:
    """Return whether two commands ask for the same run."""
    return _typed_values(one) == _typed_values(other)


def _typed_values(overrides: Sequence[str], without: Collection[str] = ()) -> dict[str, Any]:
    """Return the values of the overrides that decide what a run learns, however they are spelt."""
    values: dict[str, Any] = {}
    for override in overrides:
        key = key_of(override)
        if key in without or (key in KNOWN_KEYS and role(key) in (Role.RUNTIME, Role.FREE)):
            continue
        text = override.partition("=")[2].strip("'\"")
        try:
            values[key] = float(text)
        except ValueError:
            values[key] = text.lower() if text in ("True", "False") else text
    return values


def _like_sibling(
    overrides: list[str], swept: Collection[str], jobs: Sequence[SavedJob]
) -> Config | None:
    """Return the config of these overrides, made from a saved job that differs only in values.

    A job with another option of a group, such as optim, cannot serve. The result is None if no job
    can.
    """
    wanted = _typed_values(overrides)
    candidates = []
    for job in jobs:
        if not (job.config and job.overrides):
            continue
        plain = {*swept, *job.values} & job.config.flat.keys() & wanted.keys()
        if any("${" in override for override in overrides):  # It may follow a swept value.
            plain = set()
        if _typed_values(job.overrides, plain) == _typed_values(overrides, plain):
            theirs = _typed_values(job.overrides)
            other_keys = {key for key in plain if theirs.get(key) != wanted[key]}
            if other_keys:  # The saved job may have turned its minutes into steps.
                other_keys.add("minutes")
            candidates.append((job.config, [o for o in overrides if key_of(o) in other_keys]))
    if not candidates:
        return None
    nearest, changes = min(candidates, key=lambda candidate: len(candidate[1]))
    return changed(nearest, changes)


def _rebuilt_config(path: Path, job: SavedJob, jobs: list[SavedJob]) -> Config:
    """Return the config of a job of which the sweep holds only the overrides."""
    sibling = next((other for other in jobs if other.config), None)
    overrides = [*job.overrides, *(sibling.overrides if sibling else ())]
    # The sweep may be a stranger's, and such overrides could run code or read the environment.
    is_unsafe = any("${" in o or key_of(o).startswith("hydra") for o in overrides)
    if not (sibling and sibling.config) or is_unsafe:
        raise InputError(
            f"The settings of the job {job.dir} were not saved. Repeat the sweep's -m command "
            f"with out={command_line(path)}."
        )
    if config := _like_sibling(job.overrides, job.values, jobs):
        return config
    # The job has another option of a group. It takes the sections that this option changes.
    ours, theirs = (_composed(each.overrides).to_dict() for each in (job, sibling))
    return sibling.config.changed({key: ours[key] for key in ours if ours[key] != theirs[key]})


def _composed(overrides: list[str]) -> Config:
    _, _, config = next(Composer().compose(overrides, sweeping=True).jobs())
    return config

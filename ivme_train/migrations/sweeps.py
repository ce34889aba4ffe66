"""Brings a sweep's sweep.json and a search's search.json to today's form."""

from __future__ import annotations

from typing import Any

from ivme_train.migrations.config import migrate_config


def migrate_sweep(index: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the content of sweep.json in today's form."""
    jobs = index.get("jobs")
    for job in jobs if isinstance(jobs, list) else ():
        if not isinstance(job, dict):
            continue
        if isinstance(job.get("config"), dict):
            job["config"] = migrate_config(job["config"], version)
        if version == 1:
            job["defaults_changed"] = True
    return index


def migrate_search(search: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the content of search.json in today's form."""
    if isinstance(search.get("config"), dict):
        search["config"] = migrate_config(search["config"], version)
    if version == 1:
        search["defaults_changed"] = True
        # The whole cost went to trials. With less, the next ones would have another length.
        search["checks_start"] = False
        # The first release of the search promised a complete run for each trial.
        search["keeps_trials"] = search.pop("version", 1) == 1
    return search

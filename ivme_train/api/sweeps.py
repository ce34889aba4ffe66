"""Runs many jobs: a sweep, a search, or the rest of either."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Callable, Sequence
from pathlib import Path

from ivme_train.api.in_memory import Documents, stored_with_the_run
from ivme_train.api.overrides import Overrides, PathName, as_list
from ivme_train.config.composer import Composed, Composer
from ivme_train.config.ignored import ignored_overrides, key_of
from ivme_train.config.overrides import as_typed_again
from ivme_train.errors import InputError
from ivme_train.reporting.sweeps import SearchTerminal, SweepTerminal
from ivme_train.reporting.trackers import check_trackers
from ivme_train.runs.claim import output_path
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.records import Summary
from ivme_train.runs.sweep_index import is_search, read_jobs, status_of
from ivme_train.runtime.launch import process_count
from ivme_train.runtime.streams import open_closed_streams
from ivme_train.sweeps.jobs import Request
from ivme_train.sweeps.launcher import TrunkSweeper
from ivme_train.sweeps.resuming import resumed, unfinished_requests
from ivme_train.sweeps.sweep import Outcome, run_sweep
from ivme_train.targets import require_trust
from ivme_train.text import command_line
from ivme_train.tuning.search_plan import Search, saved_search
from ivme_train.tuning.tune import TRIALS_AT_ONCE, Asked
from ivme_train.tuning.tune import tune as run_search


def sweep(
    overrides: Overrides,
    quiet: bool = False,
    *,
    data: Documents | None = None,
    val_data: Documents | None = None,
    config_dir: PathName | None = None,
    config_name: str | None = None,
) -> Summary:
    """Train every combination of the swept values, as `ivme-train -m` does.

    Returns the sweep's `status`, its folder as `out`, and its `jobs`. Each job has its swept
    `values` beside the fields of its own summary. A job that fails does not stop the others.

    Args:
        overrides: A list such as ["lr=0.01,0.02"], or a dict such as {"lr": [0.01, 0.02]}. In a
            dict, a key that takes a list, such as data.path, is swept by a list of lists.
        quiet: Print nothing.
        data: The text, in place of data.path, as for `train`.
        val_data: The same in place of data.val_path.
        config_dir: A folder of your own YAML files.
        config_name: A top-level file in that folder.
    """
    open_closed_streams()
    listed = as_list(overrides, sweeping=True)
    _refuse_torchrun(f"-m hydra/launcher=joblib {command_line(*listed)}")
    composer = Composer(config_dir, config_name)
    composed = composer.compose(listed, sweeping=True)
    requests = [Request(*job) for job in composed.jobs()]
    terminal = SweepTerminal(_command_with(_config_flags(config_dir, config_name)))
    if quiet:
        terminal.silence()
    for request in requests:
        for sentence in ignored_overrides(request.config, request.overrides):
            terminal.warning(f"In some jobs, {sentence}")

    with stored_with_the_run(requests[0].config, data, val_data) as naming_the_text:
        if naming_the_text:
            composed = composer.compose([*listed, *naming_the_text], sweeping=True)
            requests = [Request(*job) for job in composed.jobs()]
        first = requests[0].config
        return _run(output_path(first.out), requests, composed, terminal, first.dry_run)


def tune(
    overrides: Overrides = (),
    *,
    cost: float | None = None,
    over: str | None = None,
    config_dir: PathName | None = None,
    config_name: str | None = None,
) -> Summary:
    """Search for a run's best settings in short trials, and then train the winner."""
    listed = as_list(overrides)
    _refuse_torchrun(f"tune hydra/launcher=joblib {command_line(*listed)}")
    composer = Composer(config_dir, config_name)
    launching, settings = _split(listed)
    composed = composer.compose(settings)
    keys = [key.strip() for key in over.split(",")] if over else None
    asked = Asked(composed.config(), composed.overrides, cost, keys)
    launcher = TrunkSweeper(
        composer.compose(launching, sweeping=True), TRIALS_AT_ONCE, [asked.config]
    )
    flags = _config_flags(config_dir, config_name)
    return _search(output_path(asked.config.out), asked, launcher, flags)


def _search(
    path: Path,
    wanted: Asked | Search,
    launcher: TrunkSweeper,
    flags: list[str],
    quiet: bool = False,
) -> Summary:
    if not launcher.shares_trunks:
        raise InputError("tune chooses its own jobs. Remove hydra/sweeper.")
    check_trackers(wanted.config)
    terminal = SearchTerminal(_command_with(flags))
    if quiet:
        terminal.silence()
    return _summary(
        run_search(path, wanted, launcher, terminal), path, terminal, wanted.config.dry_run
    )


def _resume_search(
    path: Path, launching: list[str], changes: list[str], trust: bool, quiet: bool
) -> Summary:
    saved = saved_search(path)
    require_trust([saved.config], trust)
    config = resumed(saved.config, changes)
    launcher = TrunkSweeper(Composer().compose(launching, sweeping=True), TRIALS_AT_ONCE, [config])
    return _search(path, dataclasses.replace(saved, config=config), launcher, [], quiet)


def _split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the overrides that choose the launcher, and then the rest."""
    starts = ("hydra/launcher", "hydra.launcher", "hydra/sweeper")
    launching = [argument for argument in arguments if key_of(argument).startswith(starts)]
    return launching, [argument for argument in arguments if argument not in launching]


def resume_sweep(path: Path, arguments: Sequence[str], trust: bool, quiet: bool) -> Summary:
    """Finish the sweep or the search in `path`, and return its summary.

    The launcher comes from the command line alone, because a saved one could name any code to run.
    """
    _refuse_torchrun(f"resume {command_line(path)} hydra/launcher=joblib")
    launching, changes = _split(arguments)
    if is_search(path):
        return _resume_search(path, launching, changes, trust, quiet)
    saved = unfinished_requests(path)
    require_trust([request.config for request in saved], trust)
    requests = [
        dataclasses.replace(request, config=resumed(request.config, changes)) for request in saved
    ]
    terminal = SweepTerminal(_command_with([]))
    if quiet:
        terminal.silence()
    if not requests:
        terminal.notice("Every job of this sweep is finished already.")
        if reshaping := [change for change in changes if key_of(change) != "dry_run"]:
            raise InputError(f"{reshaping[0]} has no effect. Resume one job's folder instead.")
    dry_run = any(change.lower() == "dry_run=true" for change in changes)
    return _run(path, requests, Composer().compose(launching, sweeping=True), terminal, dry_run)


def _refuse_torchrun(instead: str) -> None:
    if process_count() > 1:
        raise InputError(
            "A sweep does not run under torchrun. To give each job a device of its own, use: "
            f"ivme-train {instead}"
        )


def _config_flags(config_dir: PathName | None, config_name: str | None) -> list[str]:
    """Return the flags that a command needs to repeat one job of this sweep."""
    flags = [f"--config-dir={config_dir}"] if config_dir else []
    if config_name:  # which may itself describe a sweep
        flags += [f"--config-name={config_name}", "hydra.mode=RUN"]
        flags += ["hydra.sweeper.params=null"]
    return flags


def _command_with(flags: Sequence[str]) -> Callable[[list[str]], str]:
    """Return a function that gives the command line for a job's overrides."""
    return lambda overrides: command_line("ivme-train", *flags, *map(as_typed_again, overrides))


def _run(
    path: Path, requests: list[Request], composed: Composed, terminal: SweepTerminal, dry_run: bool
) -> Summary:
    for config in {request.config.trackers: request.config for request in requests}.values():
        check_trackers(config)
    launcher = TrunkSweeper(composed, len(requests), [request.config for request in requests])
    outcome = run_sweep(path, requests, launcher, terminal, dry_run)
    return _summary(outcome, path, terminal, dry_run)


def _summary(outcome: Outcome, path: Path, terminal: SweepTerminal, dry_run: bool) -> Summary:
    """Return how a sweep ended, with the `status` words of a run's summary."""
    jobs = [
        job.folder.summary()
        | {
            "values": job.values,
            "status": status_of(job.folder, job.error),
            "out": str(job.folder.path),
        }
        for job in read_jobs(path)
    ]
    summary: Summary = {"out": str(path), "unfinished": outcome.unfinished, "jobs": jobs}
    if outcome.unfinished and outcome.stopped_by:
        terminal.notice(f"Stopped. Finish the rest with: {RunFolder(path).resume_command}")
        return summary | {"status": "stopped", "signal": signal.Signals(outcome.stopped_by).name}
    if outcome.unfinished:
        return summary | {"status": "failed"}
    return summary | {"status": "planned" if dry_run else "done"}

"""The commands that run many jobs: -m, tune, and resume on the folder of either."""

from __future__ import annotations

import dataclasses
import signal
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from ivme_train.cli.trust import require_trust
from ivme_train.config.composer import Composed, Composer, changed
from ivme_train.config.identity import THE_RUN, differences, listed
from ivme_train.config.ignored import ignored_overrides, key_of
from ivme_train.config.overrides import as_typed_again
from ivme_train.config.run import Config
from ivme_train.errors import InputError
from ivme_train.reporting.sweeps import SearchTerminal, SweepTerminal
from ivme_train.reporting.trackers import check_trackers
from ivme_train.runs.claim import output_path
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.sweep_index import SavedJob, is_search, read_jobs
from ivme_train.runtime.launch import process_count
from ivme_train.runtime.signals import exit_code
from ivme_train.sweeps.jobs import Request
from ivme_train.sweeps.launcher import TrunkSweeper
from ivme_train.sweeps.sweep import Outcome, run_sweep
from ivme_train.text import command_line
from ivme_train.tuning.search_plan import Search, saved_search
from ivme_train.tuning.tune import TRIALS_AT_ONCE, Asked, tune


def sweep_command(composer: Composer, arguments: Namespace) -> int:
    _refuse_torchrun(f"-m hydra/launcher=joblib {command_line(*arguments.overrides)}")
    composed = composer.compose(arguments.overrides, sweeping=True)
    terminal = SweepTerminal(_command_with(_config_flags(arguments)))
    requests = [Request(*job) for job in composed.jobs()]
    for request in requests:
        for sentence in ignored_overrides(request.config, request.overrides):
            terminal.warning(f"In some jobs, {sentence}")
    first = requests[0].config
    return _run(output_path(first.out), requests, composed, terminal, first.dry_run)


def tune_command(arguments: Namespace) -> int:
    _refuse_torchrun(f"tune hydra/launcher=joblib {command_line(*arguments.overrides)}")
    composer = Composer(arguments.config_dir, arguments.config_name)
    launching, settings = _split(arguments.overrides)
    composed = composer.compose(settings)
    over = arguments.over and [key.strip() for key in arguments.over.split(",")]
    asked = Asked(composed.config(), composed.overrides, arguments.cost, over)
    launcher = TrunkSweeper(
        composer.compose(launching, sweeping=True), TRIALS_AT_ONCE, [asked.config]
    )
    return _search(output_path(asked.config.out), asked, launcher, _config_flags(arguments))


def _search(path: Path, wanted: Asked | Search, launcher: TrunkSweeper, flags: list[str]) -> int:
    if not launcher.shares_trunks:
        raise InputError("tune chooses its own jobs. Remove hydra/sweeper.")
    check_trackers(wanted.config)
    terminal = SearchTerminal(_command_with(flags))
    return _exit_code(tune(path, wanted, launcher, terminal), path, terminal)


def _resume_search(path: Path, launching: list[str], changes: list[str], trust: bool) -> int:
    saved = saved_search(path)
    require_trust([saved.config], trust)
    config = changed(saved.config, changes)
    _refuse_reshaping(saved.config, config)
    launcher = TrunkSweeper(Composer().compose(launching, sweeping=True), TRIALS_AT_ONCE, [config])
    return _search(path, dataclasses.replace(saved, config=config), launcher, [])


def _split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those that choose the launcher, and the rest."""
    starts = ("hydra/launcher", "hydra.launcher", "hydra/sweeper")
    launching = [argument for argument in arguments if key_of(argument).startswith(starts)]
    return launching, [argument for argument in arguments if argument not in launching]


def _refuse_reshaping(saved: Config, config: Config) -> None:
    if other := differences(saved, config, *THE_RUN):
        raise InputError(
            f"resume cannot change the settings of a sweep:{listed(other)}\n"
            "Add jobs with -m and the same out=, or resume one job's folder."
        )


def resume_sweep(path: Path, arguments: Sequence[str], trust: bool) -> int:
    """The launcher comes from the command line alone: a saved one could name any code to run."""
    _refuse_torchrun(f"resume {command_line(path)} hydra/launcher=joblib")
    launching, changes = _split(arguments)
    if is_search(path):
        return _resume_search(path, launching, changes, trust)
    jobs, requests = list({job.dir: job for job in read_jobs(path)}.values()), []
    for job in jobs:
        if not job.folder.is_finished():
            require_trust([saved := _saved_config(path, job, jobs)], trust)
            requests.append(Request(job.overrides, job.values, changed(saved, changes), job.dir))
            _refuse_reshaping(saved, requests[-1].config)
    terminal = SweepTerminal(_command_with([]))
    if not requests:
        terminal.notice("Every job of this sweep is finished already.")
        if reshaping := [change for change in changes if key_of(change) != "dry_run"]:
            raise InputError(f"{reshaping[0]} has no effect. Resume one job's folder instead.")
    dry_run = any(change.lower() == "dry_run=true" for change in changes)
    return _run(path, requests, Composer().compose(launching, sweeping=True), terminal, dry_run)


def _saved_config(path: Path, job: SavedJob, jobs: list[SavedJob]) -> Config:
    if config := job.config:
        return config.reopened() if job.folder.exists() else config
    # An older sweep.json has only the overrides of a job that has not begun.
    sibling = next(filter(None, (other.config for other in jobs)), None)
    if not sibling or any("${" in o or key_of(o).startswith("hydra") for o in job.overrides):
        raise InputError(
            f"The settings of the job {job.dir} were not saved. Repeat the sweep's -m command "
            f"with out={command_line(path)}."
        )
    if job.values.keys() <= sibling.flat.keys():
        return changed(sibling, [o for o in job.overrides if key_of(o) in job.values])
    config = next(Composer().compose(job.overrides, sweeping=True).jobs())[2]
    same_text = not any(key.partition(".")[0] == "data" for key in job.values)
    return dataclasses.replace(config, data=sibling.data) if same_text else config


def _refuse_torchrun(instead: str) -> None:
    if process_count() > 1:
        raise InputError(
            "A sweep does not run under torchrun. To give each job a device of its own, use: "
            f"ivme-train {instead}"
        )


def _config_flags(arguments: Namespace) -> list[str]:
    flags = [f"--config-dir={arguments.config_dir}"] if arguments.config_dir else []
    if arguments.config_name:  # which may itself describe a sweep
        flags += [f"--config-name={arguments.config_name}", "hydra.mode=RUN"]
        flags += ["hydra.sweeper.params=null"]
    return flags


def _command_with(flags: Sequence[str]) -> Callable[[list[str]], str]:
    return lambda overrides: command_line("ivme-train", *flags, *map(as_typed_again, overrides))


def _run(
    path: Path, requests: list[Request], composed: Composed, terminal: SweepTerminal, dry_run: bool
) -> int:
    for config in {request.config.trackers: request.config for request in requests}.values():
        check_trackers(config)
    launcher = TrunkSweeper(composed, len(requests), [request.config for request in requests])
    outcome = run_sweep(path, requests, launcher, terminal, dry_run)
    return _exit_code(outcome, path, terminal)


def _exit_code(outcome: Outcome, path: Path, terminal: SweepTerminal) -> int:
    if outcome.unfinished and outcome.stopped_by:
        terminal.notice(f"Stopped. Finish the rest with: {RunFolder(path).resume_command}")
        return exit_code(signal.Signals(outcome.stopped_by).name)
    return int(outcome.unfinished > 0)

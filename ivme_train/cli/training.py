"""The commands that train: a run, a sweep and resume."""

from __future__ import annotations

import importlib.metadata
from argparse import Namespace

from ivme_train.api import train_config
from ivme_train.cli.trust import require_trust
from ivme_train.config.composer import Composer, changed
from ivme_train.config.ignored import key_of
from ivme_train.config.run import LENGTHS
from ivme_train.errors import InputError, IvmeError
from ivme_train.events import Listener
from ivme_train.files import user_path
from ivme_train.reporting.terminal import Terminal
from ivme_train.runs.folder import RunFolder, split_checkpoint
from ivme_train.runs.records import Summary
from ivme_train.runs.sweep_index import is_sweep
from ivme_train.runtime.launch import is_leader
from ivme_train.runtime.signals import exit_code

RESHAPING = {*LENGTHS, "decay_frac", "warmup"}

# What needs torch is imported late, so that a mistake in the settings is reported at once.


def train_command(arguments: Namespace) -> int:
    if arguments.version:
        print(f"ivme-train {importlib.metadata.version('ivme-train')}")
        return 0
    composer = Composer(arguments.config_dir, arguments.config_name)
    sweeping = arguments.multirun or "hydra.mode=MULTIRUN" in arguments.overrides
    composed = composer.compose(arguments.overrides, sweeping)
    if sweeping or composed.asks_for_a_sweep:
        from ivme_train.cli.sweeps import sweep_command

        return sweep_command(composer, arguments)
    if composed.axes_in_file:
        raise InputError("This config describes a sweep (hydra.sweeper.params). Add -m to run it.")
    return _exit_code(train_config(composed.config(), arguments.started))


def resume_command(arguments: Namespace) -> int:
    from ivme_train.planning.lengths import finishing

    path, step = split_checkpoint(user_path(arguments.run))
    if arguments.finish and (is_sweep(path) or set(map(key_of, arguments.overrides)) & RESHAPING):
        raise InputError("--finish sets the length and the decay of one run. Give it no others.")
    if is_sweep(path):
        from ivme_train.cli.sweeps import resume_sweep

        return resume_sweep(path, arguments.overrides, arguments.trust)
    saved, notes = RunFolder(path).spec(), Terminal() if is_leader() else Listener()
    require_trust([saved], arguments.trust)
    if step:
        notes.notice("A run resumes from its newest checkpoint. init_from= starts from any other.")
    config = finishing(saved, notes) if arguments.finish else saved.reopened()
    config = changed(config, arguments.overrides)
    return _exit_code(train_config(config, arguments.started, resuming=True))


def _exit_code(summary: Summary) -> int:
    if summary["status"] == "diverged":
        raise IvmeError(summary.get("error", "The run diverged."))
    return exit_code(summary.get("signal")) if summary["status"] == "stopped" else 0

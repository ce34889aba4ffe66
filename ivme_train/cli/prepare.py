"""The prepare command."""

from __future__ import annotations

from argparse import Namespace

from ivme_train.config.composer import Composer
from ivme_train.data.portable import refuse_occupied, write_prepared
from ivme_train.errors import InputError
from ivme_train.files import user_path
from ivme_train.planning.resolve import resolve
from ivme_train.planning.sources import Sources
from ivme_train.reporting.data_overview import show_data, show_records
from ivme_train.reporting.terminal import Terminal
from ivme_train.runtime.machine import ANY_MACHINE
from ivme_train.text import command_line


def prepare_command(arguments: Namespace) -> int:
    config = Composer(arguments.config_dir, arguments.config_name).config(arguments.overrides)
    if arguments.show < 0:
        raise InputError(f"--show {arguments.show} is negative. Give the number of records.")
    if folder := user_path(config.out) if config.out else None:
        refuse_occupied(folder)
    terminal = Terminal()
    machine = None if config.auto else ANY_MACHINE  # only model=auto needs this one measured
    run = resolve(config, Sources(), terminal, machine=machine)
    data = run.data
    show_data(terminal, data, run.spec, run.expected_steps)
    show_records(terminal, data, run.spec.seq_len, arguments.show)
    for source in data.sources.values():
        is_cache = source.is_cache and not source.shards
        terminal.notice(f"{'Cache' if is_cache else 'Files'}: {source.folder}")
    if folder:
        with terminal.task("Writing the prepared folder"):
            write_prepared(data, run.spec.data, run.spec.seq_len, folder)
        terminal.notice("Copy the folder to any machine, and train on it with:")
        terminal.notice(f"  {command_line('ivme-train', f'data.path={folder}')}")
    return 0

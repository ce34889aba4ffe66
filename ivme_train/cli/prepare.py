"""The prepare command."""

from __future__ import annotations

from argparse import Namespace

from ivme_train.cli.hydra_edge import Composer
from ivme_train.planning.resolve import resolve
from ivme_train.planning.sources import Sources
from ivme_train.reporting.data_overview import show_data
from ivme_train.reporting.terminal import Terminal
from ivme_train.runs.claim import output_path
from ivme_train.runs.folder import RunFolder


def prepare_command(arguments: Namespace) -> int:

    config = Composer(arguments.config_dir, arguments.config_name).config(arguments.overrides)
    terminal = Terminal()
    run = resolve(config, RunFolder(output_path(None)), Sources(), terminal, on_this_machine=False)
    show_data(terminal, run.data(), run.spec, run.expected_steps())
    for source in run.data().sources.values():
        terminal.notice(f"{'Files' if source.shards else 'Cache'}: {source.folder}")
    return 0

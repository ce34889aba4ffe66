"""Compares runs and sweeps."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ivme_train.api.overrides import PathName
from ivme_train.files import user_path
from ivme_train.reporting.html import refuse_foreign_file, write_report
from ivme_train.reporting.leaderboard import show_leaderboard
from ivme_train.reporting.setup import common_setup, setup
from ivme_train.reporting.terminal import Terminal
from ivme_train.runs.entries import read_entries
from ivme_train.runs.folder import split_checkpoint


def report(folders: Sequence[PathName], out: PathName | None = None) -> Path:
    """Print a leaderboard, write the HTML report, and return its path."""
    paths = [split_checkpoint(user_path(folder))[0] for folder in folders]
    home = paths[0] if len(paths) == 1 else user_path(".")
    target = user_path(out) if out else home / "report.html"
    terminal, entries = Terminal(), read_entries(paths)
    refuse_foreign_file(target)
    for name, value in common_setup([setup(entry) for entry in entries]).items():
        terminal.notice(f"{name}: {value}")
    show_leaderboard(terminal, entries)
    write_report(target, entries, paths[0].name if len(paths) == 1 else "Comparison of runs")
    terminal.notice(f"Report: {target}")
    return target

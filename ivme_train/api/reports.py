"""Compares runs and sweeps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ivme_train.api.overrides import PathName, as_path, as_paths
from ivme_train.config.checks import Positive, check
from ivme_train.files import user_path
from ivme_train.reporting.html import refuse_foreign_file, write_report
from ivme_train.reporting.leaderboard import ranking_as_dicts, show_leaderboard
from ivme_train.reporting.notebook import framed
from ivme_train.reporting.setup import common_setup, setup
from ivme_train.reporting.terminal import Terminal
from ivme_train.reporting.verdicts import Verdicts, show_verdicts
from ivme_train.runs.entries import read_entries
from ivme_train.runs.folder import split_checkpoint


@dataclass(frozen=True)
class Report:
    """A written report: the `path` of its page, and the `data` that `report --json` prints."""

    path: Path
    data: dict[str, Any] = field(repr=False)

    def _repr_html_(self) -> str:
        """Return the page for Jupyter, which shows it as a cell's result."""
        return framed(self.path.read_text(encoding="utf-8"))


def report(
    folders: PathName | Sequence[PathName],
    out: PathName | None = None,
    *,
    baseline: str | Sequence[str] | Mapping[str, Any] = (),
    flops: float | None = None,
    quiet: bool = False,
) -> Report:
    """Rank runs and sweeps, and write the HTML page that compares them.

    `baseline` is KEY=VALUE, or several such. Each other setting then gets a verdict against it.
    A sweep over sizes and lengths gets a scaling law, and the best run for a budget of `flops`.
    """
    paths = [split_checkpoint(user_path(folder))[0] for folder in as_paths(folders)]
    home = paths[0] if len(paths) == 1 else user_path(".")
    target = user_path(as_path(out)) if out else home / "report.html"
    entries = read_entries(paths)
    refuse_foreign_file(target)
    if isinstance(baseline, Mapping):
        baseline = [f"{key}={value}" for key, value in baseline.items()]
    if flops is not None:
        flops = check(Positive, flops, "--flops")
    verdicts = Verdicts.of(entries, [baseline] if isinstance(baseline, str) else baseline, flops)

    terminal = Terminal()
    if quiet:
        terminal.silence()
    for name, value in common_setup([setup(entry) for entry in entries]).items():
        terminal.notice(f"{name}: {value}")
    show_leaderboard(terminal, entries)
    show_verdicts(terminal, verdicts)
    title = paths[0].name if len(paths) == 1 else "Comparison of runs"
    write_report(target, entries, title, verdicts)
    terminal.notice(f"Report: {target}")
    return Report(target, {"ranking": ranking_as_dicts(entries)} | verdicts.to_dict())

"""What a search was asked to do, as search.json holds it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from ivme_train.config.checks import Flag, Positive, Section, Several, Text, check
from ivme_train.config.run import Config
from ivme_train.errors import InputError
from ivme_train.files import read_json
from ivme_train.migrations import migrate
from ivme_train.runs.moving import relocated
from ivme_train.runs.sweep_index import (
    SEARCH_FILE,
    WINNER,
)
from ivme_train.sweeps.sweep import SweepListener
from ivme_train.text import command_line
from ivme_train.tuning.search_space import Hyperparameter


@dataclass(frozen=True)
class Search(Section):
    """The content of search.json, which is all that a search needs to go on."""

    config: Config  # of the whole run, with its shape and warm-up settled
    overrides: list[str]
    over: Several[Text]  # the keys to search
    cost: Positive  # in whole runs
    steps: Positive  # of the whole run, estimated if its length is in minutes
    train_tokens: Positive
    checks_start: Flag  # One run of the cost trains the starting settings at full length.
    keeps_trials: Flag = False  # Finished trials keep their checkpoints.
    defaults_changed: Flag = False  # since the overrides were typed


class SearchListener(SweepListener):
    """Hears the events of a search, beside those of the small sweeps that it runs."""

    def needs_disk(self, needed: int, free: int) -> None:
        """The search may need this many bytes, and the disk has `free`."""

    def searching(self, search: Search, space: list[Hyperparameter], shares: list[float]) -> None:
        """The search is planned, with trials that have these shares of the run's length."""

    def chose(self, cost: float) -> None:
        """The trials are over, at this cost in whole runs, and their winner is trained next."""

    def checking_start(self) -> None:
        """The starting settings are trained next, to be compared with the winner."""


def read_search(path: Path) -> Search | None:
    """Return the search in this folder, or None if its search.json is missing or damaged."""
    stored = migrate("search", read_json(path / SEARCH_FILE), path / SEARCH_FILE)
    try:
        saved: Search = check(Search, stored)
    except InputError:
        return None
    return dataclasses.replace(saved, config=relocated(saved.config, path / WINNER))


def saved_search(path: Path) -> Search:
    """Return the search in this folder, or say how to restore its search.json."""
    if saved := read_search(path):
        return saved
    raise InputError(
        f"{path / SEARCH_FILE} is missing or damaged. Repeat the ivme-train tune command with "
        f"out={command_line(path)}, which writes it again and keeps all that is finished."
    )

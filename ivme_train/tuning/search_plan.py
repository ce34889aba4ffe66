"""What a search was asked to do, as search.json holds it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ivme_train.config.checks import Positive, Section, Several, Text, check
from ivme_train.config.identity import settings
from ivme_train.config.roles import Role
from ivme_train.config.run import Config
from ivme_train.errors import InputError
from ivme_train.files import read_json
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
    """search.json: all that is needed to go on."""

    config: Config  # of the whole run, with its shape and warm-up settled
    overrides: list[str]
    over: Several[Text]
    cost: Positive
    steps: Positive  # of the whole run, estimated if its length is in minutes
    train_tokens: Positive
    version: Literal[1, 2] = 1


class SearchListener(SweepListener):
    def needs_disk(self, needed: int, free: int) -> None:
        """In bytes."""

    def searching(self, search: Search, space: list[Hyperparameter], shares: list[float]) -> None:
        pass

    def chose(self, cost: float) -> None:
        pass


def read_search(path: Path) -> Search | None:
    try:
        saved: Search = check(Search, read_json(path / SEARCH_FILE))
    except InputError:
        return None
    return dataclasses.replace(saved, config=relocated(saved.config, path / WINNER))


def saved_search(path: Path) -> Search:
    if saved := read_search(path):
        return saved
    raise InputError(
        f"{path / SEARCH_FILE} is missing or damaged. Repeat the ivme-train tune command with "
        f"out={command_line(path)}, which writes it again and keeps all that is finished."
    )


def on_this_machine(saved: Config, now: Config) -> Config:
    return saved.changed(settings(now, Role.RUNTIME, Role.FREE, Role.LOCATION))

"""Runs a search, from its plan to its winner.

A finished trial is never trained again, so running the search anew is how it resumes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from ivme_train import targets
from ivme_train.config.checks import Positive, check
from ivme_train.config.identity import THE_RUN, differences, listed, settings
from ivme_train.config.roles import Role
from ivme_train.config.run import LENGTHS, Config
from ivme_train.errors import InputError
from ivme_train.files import write_json
from ivme_train.migrations import versioned
from ivme_train.model.build import empty_model
from ivme_train.optim.groups import split_parameters
from ivme_train.planning.lengths import MANY_EPOCHS
from ivme_train.planning.resolve import resolve
from ivme_train.planning.sources import Sources
from ivme_train.runs.claim import claim, refuse_foreign
from ivme_train.runs.sweep_index import (
    SEARCH_FILE,
    WINNER,
    is_search,
    read_jobs,
)
from ivme_train.sweeps.resuming import on_this_machine, same_overrides
from ivme_train.sweeps.sweep import Launcher, Outcome
from ivme_train.tuning.rounds import Interrupted, Rounds
from ivme_train.tuning.search import search, trial_shares
from ivme_train.tuning.search_plan import Search, SearchListener, read_search
from ivme_train.tuning.search_space import default_keys, search_space, values_at

DEFAULT_COST = 4.0  # in whole runs
# A lower cost would leave no trials after paying for the starting settings at full length.
LEAST_COST_TO_CHECK_START = 2
TRIALS_AT_ONCE = 2
# The optimizer's tensors for each weight. AdamW has two, and so we assume for any other.
STATE_TENSORS = {"frozen": 0, "muon": 1}


@dataclass(frozen=True)
class Asked:
    """What a tune command asks for. `cost` and `over` are None where it leaves them open."""

    config: Config
    overrides: list[str]
    cost: float | None = None
    over: list[str] | None = None


def tune(
    path: Path, wanted: Asked | Search, launcher: Launcher, listener: SearchListener
) -> Outcome:
    """Run a new or a saved search in `path`, and train its winner at full length."""
    if not is_search(path):
        refuse_foreign(path, "search")
    targets.allow(wanted.config.targets)
    dry_run = wanted.config.dry_run
    with contextlib.nullcontext() if dry_run else claim(path):
        sources = Sources(siblings=[job.folder for job in read_jobs(path)])
        plan = _planned(path, wanted, sources, launcher, listener)
        space = search_space(plan.config, plan.over, plan.steps)
        rounds = Rounds(path, plan, sources, launcher, listener)
        rounds.refuse_unfair(space)
        shares = trial_shares(rounds.budget, len(space), round(plan.steps))
        is_unsaved = not read_search(path)
        if is_unsaved:
            rounds.refuse_other_trials(values_at(space, [0] * len(space), shares[0]), shares[0])
            free = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
            listener.needs_disk(_disk_bytes(plan, shares), free)
        listener.searching(plan, space, shares)
        if dry_run:
            return Outcome()
        if is_unsaved:
            write_json(path / SEARCH_FILE, versioned(dataclasses.asdict(plan)))
        try:
            begun = rounds.saved_job(WINNER)
            if begun and begun.config:
                values = {each.key: begun.config.flat[each.key] for each in space}
            else:
                values = search(space, shares, rounds.trials)
            rounds.finish(values)
        except Interrupted as interrupted:
            return interrupted.outcome
        finally:
            listener.concluded(path)
    return Outcome()


def _disk_bytes(plan: Search, shares: list[float]) -> int:
    """Return the most that the search's folder holds at one time."""
    config = plan.config
    groups = split_parameters(empty_model(config.model), config.optim.groups)
    checkpoint = sum(4 * g.size * (1 + STATE_TENSORS.get(g.rule.optimizer, 2)) for g in groups)
    # Beside its newest checkpoints, a run holds the start of its decay and the one being written.
    # A full-length run also holds its best weights, and the best trial so far keeps one checkpoint.
    full_length = config.keep_checkpoints + 3
    if plan.checks_start:  # The winner has finished by then, and writes no more.
        full_length += config.keep_checkpoints + 2
    checkpoints = 1 + max(3 * TRIALS_AT_ONCE, full_length)
    log_and_tokenizer = 200_000 + 100 * config.model.vocab_size
    return checkpoints * checkpoint + math.ceil(plan.cost / shares[0] + 1) * log_and_tokenizer


def _planned(
    path: Path,
    wanted: Asked | Search,
    sources: Sources,
    launcher: Launcher,
    listener: SearchListener,
) -> Search:
    """Return the search to run, and refuse one that differs from what the folder holds."""
    if isinstance(wanted, Search):
        return wanted
    saved = read_search(path)
    if saved and saved.defaults_changed and same_overrides(saved.overrides, wanted.overrides):
        listener.notice("The defaults have changed since this search began. It keeps its settings.")
        over = tuple(wanted.over or saved.over)
        config = on_this_machine(saved.config, wanted.config)
        plan = dataclasses.replace(saved, config=config, over=over, cost=_cost(wanted))
    else:
        plan = _new_search(path, wanted, sources, launcher, listener)
    if not saved:
        return plan

    # What model=auto chose depends on the machine, so the saved choice stands.
    changes = differences(saved.config, plan.config, *THE_RUN)
    changes = {key: pair for key, pair in changes.items() if key not in (wanted.config.auto or ())}
    for name in ("over", "cost"):
        if getattr(saved, name) != getattr(plan, name):
            changes[f"--{name}"] = getattr(saved, name), getattr(plan, name)
    if changes:
        raise InputError(
            f"{path} holds a search with other settings:{listed(changes)}\nChoose another out=."
        )
    return dataclasses.replace(saved, config=on_this_machine(saved.config, plan.config))


def _new_search(
    path: Path, wanted: Asked, sources: Sources, launcher: Launcher, listener: SearchListener
) -> Search:
    """Resolve the run that the command describes, and return the search for its settings."""
    asked = wanted.config
    run = resolve(asked, sources, listener, machine=launcher.machine(asked, listener))
    listener.prepared(run)
    # A length in tokens, epochs or minutes stays so, because a tuned setting may change the steps.
    length = {} if asked.steps_from_data else {key: getattr(asked, key) for key in LENGTHS}
    # Moved inputs are found again relative to `out`, which must be as deep as a job's folder.
    out = str(path / WINNER)
    config = Config.of(run.spec, **length, **settings(asked, Role.RUNTIME), out=out)
    train_tokens = sum(run.data.train_tokens.values())
    repeats_text = run.expected_steps * run.spec.step_tokens > MANY_EPOCHS * train_tokens
    return Search(
        config=config,
        overrides=wanted.overrides,
        over=tuple(wanted.over or default_keys(config, repeats_text)),
        cost=_cost(wanted),
        steps=run.expected_steps,
        train_tokens=train_tokens,
        checks_start=_cost(wanted) >= LEAST_COST_TO_CHECK_START,
    )


def _cost(wanted: Asked) -> float:
    return DEFAULT_COST if wanted.cost is None else float(check(Positive, wanted.cost, "--cost"))

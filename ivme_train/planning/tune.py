"""A search on the sweep engine. Each round is a small sweep in the same folder.

A finished trial is never trained again, so running the search anew is how it resumes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ivme_train.config.checks import Positive, Section, Several, Text, check
from ivme_train.config.identity import THE_RUN, differences, digest, listed, settings
from ivme_train.config.ignored import key_of
from ivme_train.config.roles import Role
from ivme_train.config.run import LENGTHS, Config
from ivme_train.errors import InputError
from ivme_train.files import read_json, write_json
from ivme_train.optim import targets
from ivme_train.planning import ledger
from ivme_train.planning.dials import Dial, default_keys, dials
from ivme_train.planning.jobs import Request
from ivme_train.planning.lengths import MANY_EPOCHS, expected_steps, step_flops
from ivme_train.planning.resolve import resolve
from ivme_train.planning.search import Values, search, trial_shares
from ivme_train.planning.sources import Sources
from ivme_train.planning.sweep import Launcher, Outcome, SweepListener, run_jobs
from ivme_train.runs.claim import claim, refuse_foreign
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.moving import relocated
from ivme_train.runs.ranking import WINNER
from ivme_train.runs.sweep_index import SEARCH_FILE, is_search

DEFAULT_COST = 4.0
# Leaves room for the trials' set-up and validation, and for an estimate of minutes to be off.
SPENT_ON_STEPS, SPENT_ON_STEPS_OF_MINUTES = 0.95, 0.8


@dataclass(frozen=True)
class Asked:
    config: Config
    overrides: list[str]
    cost: float | None = None
    over: list[str] | None = None


@dataclass(frozen=True)
class Search(Section):
    """search.json: all that is needed to go on."""

    config: Config  # of the whole run, with its shape and warm-up settled
    overrides: list[str]
    over: Several[Text]
    cost: Positive
    steps: Positive  # of the whole run, estimated if its length is in minutes
    train_tokens: Positive


class SearchListener(SweepListener):
    def searching(self, search: Search, dials: list[Dial], shares: list[float]) -> None:
        pass

    def chose(self, values: Values, cost: float) -> None:
        pass


class _Interrupted(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def saved_search(path: Path) -> Search:
    try:
        saved: Search = check(Search, read_json(path / SEARCH_FILE))
    except InputError as error:
        raise InputError(
            f"{path / SEARCH_FILE} is damaged: {error} Move it away, and repeat the tune command."
        ) from error
    return dataclasses.replace(saved, config=relocated(saved.config, path / WINNER))


def tune(
    path: Path, wanted: Asked | Search, launcher: Launcher, listener: SearchListener
) -> Outcome:
    if not is_search(path) and not any(path.glob("trial_*")):
        refuse_foreign(path, "search")
    targets.allow(wanted.config.targets)
    dry_run, sources = wanted.config.dry_run, Sources()
    with contextlib.nullcontext() if dry_run else claim(path):
        plan = _planned(path, wanted, sources, launcher, listener)
        turned = dials(plan.config, plan.over, plan.steps)
        rounds = _Rounds(path, plan, sources, launcher, listener)
        rounds.refuse_unfair(turned)
        shares = trial_shares(rounds.budget, len(turned), round(plan.steps))
        listener.searching(plan, turned, shares)
        if dry_run:
            return Outcome()
        if not is_search(path):
            write_json(path / SEARCH_FILE, dataclasses.asdict(plan))
        try:
            values = search(turned, shares, rounds.trials)
            listener.chose(values, rounds.spent)
            rounds.train_winner(values)
        except _Interrupted as interrupted:
            return interrupted.outcome
        finally:
            listener.concluded(path)
    return Outcome()


def _planned(
    path: Path,
    wanted: Asked | Search,
    sources: Sources,
    launcher: Launcher,
    listener: SearchListener,
) -> Search:
    if isinstance(wanted, Search):
        return wanted
    here, asked = launcher.kind != "submitit", wanted.config
    run = resolve(asked, RunFolder(path / WINNER), sources, listener, on_this_machine=here)
    listener.prepared(run)
    length = {key: getattr(asked, key) for key in LENGTHS}
    config = Config.of(run.spec, **length, **settings(asked, Role.RUNTIME))
    steps, tokens = run.expected_steps(), run.data().facts["train_tokens"]
    over = wanted.over or default_keys(config, steps * run.spec.step_tokens > MANY_EPOCHS * tokens)
    cost = DEFAULT_COST if wanted.cost is None else check(Positive, wanted.cost, "--cost")
    plan = Search(config, wanted.overrides, tuple(over), cost, steps, tokens)
    if not is_search(path):
        return plan
    saved = saved_search(path)
    # What model=auto chose depends on the machine, so the saved choice stands.
    changes = differences(saved.config, config, *THE_RUN)
    changes = {key: pair for key, pair in changes.items() if key not in (asked.auto or ())}
    changes |= {
        f"--{name}": (getattr(saved, name), getattr(plan, name))
        for name in ("over", "cost")
        if getattr(saved, name) != getattr(plan, name)
    }
    if changes:
        raise InputError(
            f"{path} holds a search with other settings:{listed(changes)}\nChoose another out=."
        )
    free = settings(config, Role.RUNTIME, Role.FREE, Role.LOCATION)
    return dataclasses.replace(saved, config=saved.config.changed(free))


class _Rounds:
    def __init__(
        self,
        path: Path,
        plan: Search,
        sources: Sources,
        launcher: Launcher,
        listener: SearchListener,
    ) -> None:
        self._path, self._plan, self._sources = path, plan, sources
        self._launcher, self._listener = launcher, listener
        self._scores: dict[str, float] = {}
        self._run_flops = plan.steps * step_flops(plan.config)
        share = SPENT_ON_STEPS_OF_MINUTES if plan.config.minutes else SPENT_ON_STEPS
        self.budget, self.spent = share * plan.cost, 0.0  # in whole runs

    def refuse_unfair(self, turned: list[Dial]) -> None:
        """A setting that buys more work would always win."""
        for dial in turned:
            try:
                config = self._plan.config.changed({dial.key: dial.value(1)})
            except InputError:
                continue
            if self._work(config, self._steps(config)) > 1.1:
                raise InputError(
                    f"A larger {dial.key} makes the run cost more, so it would always win. Give "
                    f"the length as {'tokens= or ' * (dial.key == 'batch_size')}minutes=."
                )

    def trials(self, candidates: list[Values], share: float) -> list[float | None]:
        names, new, planned = list[str](), list[Request](), self.spent
        for values in candidates:
            try:
                request = self._trial(values, share)
            except InputError:  # outside the key's range
                self._scores["invalid"] = math.inf
                names.append("invalid")
                continue
            names.append(name := digest(request.config))
            cost = self._work(request.config, request.config.steps or 0)
            if name not in self._scores and planned + cost <= self.budget + 1e-9:
                planned += cost
                folder = f"trial_{len(self._scores.keys() - {'invalid'}) + len(new) + 1:02}-{name}"
                new.append(dataclasses.replace(request, dir=folder))
        for request, summary in zip(new, self._train(new), strict=True):
            self.spent += self._work(request.config, summary["steps"])
            self._scores[digest(request.config)] = summary["val_bpb"] or math.inf
        return [self._scores.get(name) for name in names]

    def train_winner(self, values: Values) -> None:
        config = self._plan.config.changed(values)
        # The default warm-up follows the steps, which may follow a tuned setting.
        typed = values if config.steps else {"warmup": config.warmup} | values
        shown = values | {"steps": round(self._steps(config))}
        request = Request(self._overrides(typed), shown, config, f"{WINNER}-{digest(config)}")
        (summary,) = self._train([request])
        best = {"dir": request.dir, "overrides": request.overrides, "val_bpb": summary["val_bpb"]}
        ledger.add_to_index(self._path, {"best": best, "cost": self.spent})

    def _trial(self, values: Values, share: float) -> Request:
        config = self._plan.config.changed(values)
        steps = max(1, math.floor(share * self._steps(config)))
        warmup = values.get("warmup", round((config.warmup or 0) * share))
        short = values | {"steps": steps, "warmup": min(warmup, steps)}
        quiet: dict[str, Any] = dict.fromkeys([*LENGTHS, "eval_every", "eval_from", "trackers"])
        shown = values | {"steps": steps}
        return Request(self._overrides(short), shown, config.changed(quiet | short))

    def _overrides(self, values: dict[str, Any]) -> list[str]:
        replaced = {*values, "out", *(LENGTHS if "steps" in values else ())}
        kept = [override for override in self._plan.overrides if key_of(override) not in replaced]
        return [*kept, *(f"{key}={value}" for key, value in values.items())]

    def _steps(self, config: Config) -> float:
        if config.minutes:
            return self._run_flops / step_flops(config)
        return expected_steps(config, {"train_tokens": int(self._plan.train_tokens)}.copy)

    def _work(self, config: Config, steps: float) -> float:
        return steps * step_flops(config) / self._run_flops

    def _train(self, requests: list[Request]) -> list[dict[str, Any]]:
        if requests:
            outcome = run_jobs(self._path, requests, self._sources, self._launcher, self._listener)
            if outcome.unfinished or outcome.stopped_by:
                raise _Interrupted(dataclasses.replace(outcome, unfinished=1))
        return [RunFolder(self._path / str(request.dir)).summary() for request in requests]

"""Trains a search's trials and its winner. Each round is a small sweep in the same folder."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import Any

from ivme_train.config.identity import digest
from ivme_train.config.ignored import key_of
from ivme_train.config.run import LENGTHS, Config
from ivme_train.errors import InputError, IvmeError
from ivme_train.planning.cost import step_flops
from ivme_train.planning.lengths import exact_steps
from ivme_train.planning.sources import Sources
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.sweep_index import (
    FINAL,
    SEARCH_FILE,
    TRIAL,
    WINNER,
    SavedJob,
    first_finished,
    read_jobs,
    update_index,
)
from ivme_train.sweeps.jobs import Request
from ivme_train.sweeps.sweep import Launcher, Outcome, run_jobs
from ivme_train.tuning.search import Values
from ivme_train.tuning.search_plan import Search, SearchListener, on_this_machine
from ivme_train.tuning.search_space import Hyperparameter

# Leaves room for the trials' set-up and validation, and for an estimate of minutes to be off.
SPENT_ON_STEPS, SPENT_ON_STEPS_OF_MINUTES = 0.95, 0.8


class Interrupted(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Rounds:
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

    def refuse_unfair(self, space: list[Hyperparameter]) -> None:
        """A setting that buys more work would always win."""
        for parameter in space:
            try:
                config = self._plan.config.changed({parameter.key: parameter.value(1)})
            except InputError:
                continue
            if self._work(config, self._steps(config)) > 1.1:
                units = "tokens= or minutes=" if parameter.key == "batch_size" else "minutes="
                raise InputError(
                    f"A larger {parameter.key} makes the run cost more, so it would always win. "
                    f"Give the length as {units}."
                )

    def refuse_other_trials(self, first: Values, share: float) -> None:
        """Without search.json, the first trial's name shows whether this is the same search."""
        names = {job.dir.partition("/")[0] for job in read_jobs(self._path)}
        if names and f"{TRIAL}01-{digest(self._trial(first, share).config)}" not in names:
            raise InputError(
                f"{self._path} holds the trials of a search with other settings, and its "
                f"{SEARCH_FILE} is missing or damaged. Repeat that command, or choose another out=."
            )

    def trials(self, candidates: list[Values], share: float) -> list[float | None]:
        names, new, planned = list[str | None](), dict[str, Request](), self.spent
        for values in candidates:
            try:
                request = self._trial(values, share)
            except InputError:  # The value is outside the key's range.
                names.append(None)
                continue
            names.append(name := digest(request.config))
            cost = self._work(request.config, request.config.steps or 0)
            if name not in self._scores and planned + cost <= self.budget + 1e-9:
                planned += cost
                folder = f"{TRIAL}{len(self._scores) + len(new) + 1:02}-{name}"
                new[name] = dataclasses.replace(request, dir=folder)
        # A finished trial needs only its summary, since its checkpoints may have been removed.
        if unfinished := [request for request in new.values() if not self._result(request)]:
            self._train(unfinished)
            self._remove_checkpoints(keep_best=True)
        for name, request in new.items():
            summary = self._result(request)
            self.spent += self._work(request.config, summary["steps"])
            self._scores[name] = summary["val_bpb"] if summary["status"] == "done" else math.inf
        return [self._scores.get(name) if name else math.inf for name in names]

    def train_winner(self, values: Values, begun: SavedJob | None) -> None:
        config = self._plan.config.changed(values)
        steps, folder = round(self._steps(config)), f"{WINNER}-{digest(config)}"
        # The default warm-up follows the steps, which may follow a tuned setting.
        typed = values if config.steps else {"warmup": config.warmup} | values
        if begun and begun.config:  # Its own folder decides, since the user may have extended it.
            config, folder = on_this_machine(begun.config, config), begun.dir
            if config.steps and config.steps != steps and not self._plan.config.minutes:
                steps, typed = (
                    config.steps,
                    typed | {"steps": config.steps, "warmup": config.warmup},
                )
        trials = [(job.config, job.folder.summary()) for job in self._saved_trials()]
        cost = sum(self._work(trial, summary.get("steps", 0)) for trial, summary in trials if trial)
        if self._scores and min(self._scores.values()) == math.inf:
            self._listener.warning("Every trial diverged, so the winner's settings are untested.")
        self._listener.chose(cost)

        request = Request(self._overrides(typed), values | {"steps": steps}, config, folder)
        self._train([request])
        summary = self._result(request)
        score = summary["val_bpb"] if summary["status"] == "done" else None
        best = {"dir": folder, "overrides": request.overrides, "val_bpb": score}
        update_index(self._path, best=best, cost=cost)
        self._remove_checkpoints(keep_best=False)
        if score is None:
            raise IvmeError(
                "The winner diverged at full length, so this search has no model. "
                + summary.get("error", "Train again with lower rates.")
            )

    def _saved_trials(self) -> list[SavedJob]:
        return [job for job in read_jobs(self._path) if job.dir.startswith(TRIAL)]

    def _remove_checkpoints(self, keep_best: bool) -> None:
        """Until the winner has one, a trial's checkpoint identifies the text and the parent."""
        if self._plan.version == 1:  # It promised a complete run for each trial.
            return
        trials = {job.folder: job.folder.summary() for job in self._saved_trials()}
        scores = {at: s["val_bpb"] for at, s in trials.items() if s.get("status") == "done"}
        with_checkpoints = (folder for folder in scores if folder.checkpoint_steps())
        best = min(with_checkpoints, key=scores.__getitem__, default=None) if keep_best else None
        for folder, summary in trials.items():
            was_extended = folder.path.parent != self._path
            if summary.get("status") in FINAL and not was_extended:
                steps = folder.checkpoint_steps()
                folder.prune(steps[1:] if folder is best else steps)

    def _trial(self, values: Values, share: float) -> Request:
        config = self._plan.config.changed(values)
        steps = max(1, math.floor(share * self._steps(config)))
        warmup = values.get("warmup", round((config.warmup or 0) * share))
        short = values | {"steps": steps, "warmup": min(warmup, steps)}
        quiet: dict[str, Any] = dict.fromkeys([*LENGTHS, "eval_every", "eval_from", "trackers"])
        quiet |= {"keep_checkpoints": 1, "watch": {}}
        shown = values | {"steps": steps}
        return Request(self._overrides(short), shown, config.changed(quiet | short))

    def _overrides(self, values: dict[str, Any]) -> list[str]:
        replaced = {*values, "out", *(LENGTHS if "steps" in values else ())}
        kept = [override for override in self._plan.overrides if key_of(override) not in replaced]
        return [*kept, *(f"{key}={value}" for key, value in values.items())]

    def _steps(self, config: Config) -> float:
        if config.minutes:
            return self._run_flops / step_flops(config)
        return exact_steps(config, lambda: int(self._plan.train_tokens))

    def _work(self, config: Config, steps: float) -> float:
        return steps * step_flops(config) / self._run_flops

    def _result(self, request: Request) -> dict[str, Any]:
        """The job's summary, or nothing if it is still to be trained."""
        summary = first_finished(RunFolder(self._path / str(request.dir))).summary()
        return summary if summary.get("status") in FINAL else {}

    def _train(self, requests: list[Request]) -> None:
        requests = list(map(self._with_saved_micro_batch, requests))
        outcome = run_jobs(self._path, requests, self._sources, self._launcher, self._listener)
        if outcome.unfinished or outcome.stopped_by:
            raise Interrupted(dataclasses.replace(outcome, unfinished=1))

    def _with_saved_micro_batch(self, request: Request) -> Request:
        """A job that has begun keeps the micro-batch that was chosen to fit its memory."""
        saved = RunFolder(self._path / str(request.dir)).saved_spec()
        if request.config.micro_batch_size or not saved:
            return request
        config = Config.of(request.config, micro_batch_size=saved.micro_batch_size)
        return dataclasses.replace(request, config=config)

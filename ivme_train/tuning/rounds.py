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
    UNTUNED,
    WINNER,
    SavedJob,
    first_finished,
    read_jobs,
    update_index,
)
from ivme_train.sweeps.jobs import Request, dirs_by_digest
from ivme_train.sweeps.resuming import on_this_machine
from ivme_train.sweeps.sweep import Launcher, Outcome, run_jobs
from ivme_train.tuning.search import Values
from ivme_train.tuning.search_plan import Search, SearchListener
from ivme_train.tuning.search_space import Hyperparameter

# The share of the cost that goes to the trials' steps. The rest leaves room for their set-up and
# validation, and for an estimate of minutes to be off.
SPENT_ON_STEPS, SPENT_ON_STEPS_OF_MINUTES = 0.95, 0.8


class Interrupted(Exception):
    """Ends a search whose job was stopped or has failed."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Rounds:
    """Trains what the search asks for, within its budget, and reuses what the folder holds."""

    def __init__(
        self,
        path: Path,
        plan: Search,
        sources: Sources,
        launcher: Launcher,
        listener: SearchListener,
    ) -> None:
        self._path = path
        self._plan = plan
        self._sources = sources
        self._launcher = launcher
        self._listener = listener
        self._run_flops = plan.steps * step_flops(plan.config)
        # Trials are known by the digest of their settings.
        self._trial_dirs = dirs_by_digest(self._saved_trials())
        self._scores: dict[str, float] = {}
        # The budget for trials, and the part of it that is spent, count whole runs.
        share = SPENT_ON_STEPS_OF_MINUTES if plan.config.minutes else SPENT_ON_STEPS
        self.budget = share * (plan.cost - 1 if plan.checks_start else plan.cost)
        self._spent = 0.0

    def refuse_unfair(self, space: list[Hyperparameter]) -> None:
        """Refuse a key whose larger values buy more work, because those would always win."""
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
        """Refuse a folder without search.json, unless it holds this search's first trial."""
        is_known = digest(self._trial(first, share).config) in self._trial_dirs
        if read_jobs(self._path) and not is_known:
            raise InputError(
                f"{self._path} holds the trials of a search with other settings, and its "
                f"{SEARCH_FILE} is missing or damaged. Repeat that command, or choose another out=."
            )

    def trials(self, candidates: list[Values], share: float) -> list[float | None]:
        """Train each candidate for this share of the run, and return their scores.

        A score is infinite if the trial diverged or cannot run, and None if the budget is spent.
        """
        names: list[str | None] = []
        new: dict[str, Request] = {}
        planned = self._spent
        for values in candidates:
            try:
                request = self._trial(values, share)
            except InputError:  # The value is outside the key's range.
                names.append(None)
                continue
            name = digest(request.config)
            names.append(name)
            cost = self._work(request.config, request.config.steps or 0)
            if name not in self._scores and planned + cost <= self.budget + 1e-9:
                planned += cost
                new[name] = dataclasses.replace(request, dir=self._trial_dir(name))
        # A finished trial needs only its summary, since its checkpoints may have been removed.
        if unfinished := [request for request in new.values() if not self._result(request)]:
            self._train(unfinished)
            self._remove_checkpoints(keep_best=True)
        for name, request in new.items():
            summary = self._result(request)
            self._spent += self._work(request.config, summary["steps"])
            self._scores[name] = summary["val_bpb"] if summary["status"] == "done" else math.inf
        return [self._scores.get(name) if name else math.inf for name in names]

    def finish(self, values: Values) -> None:
        """Train the trials' winner at full length, and record the search's result.

        Short trials can mislead, so the starting settings are trained at full length too. The
        better of the two runs is the result, which is then never worse than not tuning.
        """
        cost = sum(
            self._work(job.config, job.folder.summary().get("steps", 0))
            for job in self._saved_trials()
            if job.config
        )
        if self._scores and min(self._scores.values()) == math.inf:
            self._listener.warning("Every trial diverged, so the winner's settings are untested.")
        self._listener.chose(cost)
        finalists = [self._full_length(WINNER, values)]
        self._train(finalists)

        start = {key: self._plan.config.flat[key] for key in values}
        if self._plan.checks_start and values != start:
            self._listener.checking_start()
            finalists.append(self._full_length(UNTUNED, start))
            self._train(finalists[1:])
            cost += 1

        def score(request: Request) -> float:
            summary = self._result(request)
            return float(summary["val_bpb"]) if summary["status"] == "done" else math.inf

        best = min(finalists, key=score)
        val_bpb = score(best) if score(best) < math.inf else None
        result = {"dir": best.dir, "overrides": best.overrides, "val_bpb": val_bpb}
        update_index(self._path, best=result, cost=cost)
        self._remove_checkpoints(keep_best=False)
        if val_bpb is None:
            raise IvmeError(
                "The winner diverged at full length, so this search has no model. "
                + self._result(best).get("error", "Train again with lower rates.")
            )

    def saved_job(self, prefix: str) -> SavedJob | None:
        """Return the folder's first job whose name begins with `prefix`."""
        return next((job for job in read_jobs(self._path) if job.dir.startswith(prefix)), None)

    def _full_length(self, prefix: str, values: Values) -> Request:
        """Return the job that trains these values for the whole run."""
        config = self._plan.config.changed(values)
        steps = round(self._steps(config))
        folder = f"{prefix}-{digest(config)}"
        # The default warm-up follows the steps, which may follow a tuned setting.
        typed = values if config.steps else {"warmup": config.warmup} | values
        begun = self.saved_job(prefix)
        if begun and begun.config:  # Its own folder decides, since the user may have extended it.
            config = on_this_machine(begun.config, config)
            folder = begun.dir
            if config.steps and config.steps != steps and not self._plan.config.minutes:
                steps = config.steps
                typed = typed | {"steps": steps, "warmup": config.warmup}
        return self._request(typed, values | {"steps": steps}, config, folder)

    def _trial_dir(self, name: str) -> str:
        """Return the folder of the trial with this digest. A new one gets the next number."""
        number = len(set(self._trial_dirs.values())) + 1
        return self._trial_dirs.setdefault(name, f"{TRIAL}{number:02}-{name}")

    def _saved_trials(self) -> list[SavedJob]:
        return [job for job in read_jobs(self._path) if job.dir.startswith(TRIAL)]

    def _remove_checkpoints(self, keep_best: bool) -> None:
        """Remove the checkpoints of finished trials.

        With `keep_best`, one checkpoint stays. It identifies the text and the parent until the
        winner has a checkpoint of its own.
        """
        if self._plan.keeps_trials:
            return
        trials = {job.folder: job.folder.summary() for job in self._saved_trials()}
        scores = {
            folder: summary["val_bpb"]
            for folder, summary in trials.items()
            if summary.get("status") == "done" and folder.checkpoint_steps()
        }
        best = min(scores, key=scores.__getitem__, default=None) if keep_best else None
        for folder, summary in trials.items():
            was_extended = folder.path.parent != self._path
            if summary.get("status") in FINAL and not was_extended:
                steps = folder.checkpoint_steps()
                folder.prune(steps[1:] if folder is best else steps)

    def _trial(self, values: Values, share: float) -> Request:
        """Return the job that trains these values for a share of the run, and validates once."""
        config = self._plan.config.changed(values)
        steps = max(1, math.floor(share * self._steps(config)))
        warmup = values.get("warmup", round((config.warmup or 0) * share))
        short = values | {"steps": steps, "warmup": min(warmup, steps)}
        quiet: dict[str, Any] = dict.fromkeys([*LENGTHS, "eval_every", "eval_from", "trackers"])
        quiet |= {"keep_checkpoints": 1, "watch": {}}
        shown = values | {"steps": steps}
        return self._request(short, shown, config.changed(quiet | short), None)

    def _request(
        self, typed: dict[str, Any], shown: dict[str, Any], config: Config, folder: str | None
    ) -> Request:
        """Return a job whose overrides are those of the search, with `typed` in their place."""
        replaced = {*typed, "out", *(LENGTHS if "steps" in typed else ())}
        kept = [override for override in self._plan.overrides if key_of(override) not in replaced]
        overrides = [*kept, *(f"{key}={value}" for key, value in typed.items())]
        return Request(overrides, shown, config, folder, self._plan.defaults_changed)

    def _steps(self, config: Config) -> float:
        """Return the steps of a full-length run, which are an estimate for one in minutes."""
        if config.minutes:
            return self._run_flops / step_flops(config)
        return exact_steps(config, lambda: int(self._plan.train_tokens))

    def _work(self, config: Config, steps: float) -> float:
        """Return the work of this many steps, in whole runs."""
        return steps * step_flops(config) / self._run_flops

    def _result(self, request: Request) -> dict[str, Any]:
        """Return the job's summary, or an empty one if it is still to be trained."""
        summary = first_finished(RunFolder(self._path / str(request.dir))).summary()
        return summary if summary.get("status") in FINAL else {}

    def _train(self, requests: list[Request]) -> None:
        requests = list(map(self._with_saved_micro_batch, requests))
        outcome = run_jobs(self._path, requests, self._sources, self._launcher, self._listener)
        if outcome.unfinished or outcome.stopped_by:
            raise Interrupted(dataclasses.replace(outcome, unfinished=1))

    def _with_saved_micro_batch(self, request: Request) -> Request:
        """Let a job that has begun keep the micro-batch that was chosen to fit its memory."""
        saved = RunFolder(self._path / str(request.dir)).saved_spec()
        if request.config.micro_batch_size or not saved:
            return request
        config = Config.of(request.config, micro_batch_size=saved.micro_batch_size)
        return dataclasses.replace(request, config=config)

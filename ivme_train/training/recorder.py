"""Writes a live run's log and checkpoints. Every rank calls it, and the leader alone writes."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Collection

from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.events import Listener
from ivme_train.runs.checkpoint import Checkpoint, Inputs, Progress
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import schedule_of
from ivme_train.runs.log import is_due
from ivme_train.runs.records import Record
from ivme_train.runtime.world import World
from ivme_train.training.clock import Clock
from ivme_train.training.learner import Learner
from ivme_train.training.listener import RunListener


class Recorder:
    def __init__(
        self,
        spec: RunSpec,
        inputs: Inputs,
        world: World,
        listener: RunListener,
        clock: Clock,
        branch_points: Collection[int],
    ) -> None:
        self.listener, self.clock = listener, clock
        self._spec, self._inputs, self._world = spec, inputs, world
        self._folder, self._branch_points = RunFolder.of(spec), branch_points
        self._last_saved, self._saved_step = time.monotonic(), 0
        # The best weights wait in memory for the next save, since most are soon bettered.
        self._unsaved_best: tuple[Progress, dict[str, Tensor]] | None = None
        self._best: Record = {}
        self._weights_only: set[int] = set()
        self._best_at_branch_points: set[int] = set()
        if world.is_leader:
            self._best = self._folder.best_validation()
            found = self._folder.checkpoints(Listener())
            self._weights_only = {saved.step for saved in found if not saved.is_resumable}
            self._best_at_branch_points = set(self._weights_only) if branch_points else set()

    def log(self, record: Record) -> None:
        if self._world.is_leader:
            self._folder.log.append(record)
            self.listener.logged(record)

    def validate(self, learner: Learner, progress: Progress) -> Record:
        started, scores = time.monotonic(), learner.validate(progress.step)
        self.clock.validation_seconds = time.monotonic() - started
        self.log(record := {"step": progress.step} | scores)
        is_best = (scores["val_bpb"] or math.inf) < self._best.get("val_bpb", math.inf)
        if is_best and self._world.is_leader:
            self._best, self._unsaved_best = record, None
            if progress.step != self._spec.steps:  # which is saved already
                weights = learner.model.state_dict().items()
                copies = {name: weight.to("cpu", copy=True) for name, weight in weights}
                self._unsaved_best = copy.copy(progress), copies
        return scores

    def fix_length(self, spec: RunSpec, learner: Learner, progress: Progress) -> None:
        self._spec = spec
        self.save(learner, progress)
        self._world.from_leader(lambda: self._folder.write_spec(spec))
        self.listener.length_fixed(spec)

    def saves_at(self, step: int) -> bool:
        return step in self._always_kept() or is_due(step, self._spec.save_every)

    def wants_timed_save(self) -> bool:
        minutes = self._spec.save_minutes
        return bool(minutes and time.monotonic() - self._last_saved >= 60 * minutes)

    def save(self, learner: Learner, progress: Progress) -> None:
        if progress.step == self._saved_step:
            return
        optimizer, progress.wall_seconds = learner.optimizer_tensors(), self.clock.seconds

        def write() -> None:
            if self._best.get("step") == progress.step:
                self._unsaved_best = None
            self.save_best()
            self._write(progress, learner.model.state_dict(), optimizer)
            if progress.step in self._branch_points and self._best:
                self._best_at_branch_points.add(self._best["step"])
            self.prune()

        self._world.from_leader(write)
        self._last_saved, self._saved_step = time.monotonic(), progress.step

    def save_best(self) -> None:
        if self._unsaved_best:
            self._write(*self._unsaved_best, None)
            self._weights_only.add(self._best["step"])
            self._unsaved_best = None

    def prune(self) -> None:
        if self._world.is_leader:
            steps = self._folder.checkpoint_steps()
            resumable = [step for step in steps if step not in self._weights_only]
            kept = {*resumable[: self._spec.keep_checkpoints], *self._always_kept()}
            kept |= {self._best.get("step"), *self._best_at_branch_points}  # type: ignore[arg-type]
            self._folder.prune(set(steps) - kept)

    def _always_kept(self) -> set[int]:
        return {schedule_of(self._spec).decay_start, self._spec.steps, *self._branch_points}

    def _write(
        self, progress: Progress, weights: dict[str, Tensor], optimizer: dict[str, Tensor] | None
    ) -> None:
        self._folder.log.sync()  # a checkpoint must never be ahead of the log
        path = self._folder.checkpoint_path(progress.step)
        checkpoint = Checkpoint(path, self._spec, progress, self._inputs, self._world.size, {})
        checkpoint.save(weights, optimizer)

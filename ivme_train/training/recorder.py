"""Writes a live run's log and checkpoints. Every rank calls it, and the leader alone writes."""

from __future__ import annotations

import time
from collections.abc import Collection

from ivme_train.config.run import RunSpec
from ivme_train.runs.checkpoint import Checkpoint, Inputs, Progress
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import schedule_of
from ivme_train.runs.log import is_due
from ivme_train.runs.records import Record
from ivme_train.runtime.world import World
from ivme_train.training.learner import Learner
from ivme_train.training.listener import RunListener


class Recorder:
    def __init__(
        self,
        spec: RunSpec,
        inputs: Inputs,
        world: World,
        listener: RunListener,
        branch_points: Collection[int],
    ) -> None:
        self.listener = listener
        self._spec, self._inputs, self._world = spec, inputs, world
        self._folder = RunFolder.of(spec)
        self._always_kept = {schedule_of(spec).decay_start, spec.steps, *branch_points}
        self._last_saved = time.monotonic()

    def log(self, record: Record) -> None:
        if self._world.is_leader:
            self._folder.log.append(record)
            self.listener.logged(record)

    def saves_at(self, step: int) -> bool:
        return step in self._always_kept or is_due(step, self._spec.save_every)

    def wants_timed_save(self) -> bool:
        minutes = self._spec.save_minutes
        return bool(minutes and time.monotonic() - self._last_saved >= 60 * minutes)

    def save(self, learner: Learner, progress: Progress) -> None:
        optimizer = learner.optimizer_tensors()

        def write() -> None:
            self._folder.log.sync()  # a checkpoint must never be ahead of the log
            path = self._folder.checkpoint_path(progress.step)
            checkpoint = Checkpoint(path, self._spec, progress, self._inputs, self._world.size, {})
            checkpoint.save(learner.model.state_dict(), optimizer)
            older = self._folder.checkpoint_steps()[self._spec.keep_checkpoints :]
            self._folder.prune(set(older) - self._always_kept)

        self._world.from_leader(write)
        self._last_saved = time.monotonic()

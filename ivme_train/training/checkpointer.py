"""Decides when a live run saves a checkpoint, and which ones it keeps."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Collection

from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.events import Listener
from ivme_train.runs.checkpoint import Inputs, Progress
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import schedule_of
from ivme_train.runs.log import is_due
from ivme_train.runs.records import Record
from ivme_train.runtime.world import World

Tensors = dict[str, Tensor]


class Checkpointer:
    """Every rank calls it, and the leader alone writes.

    It keeps the newest few checkpoints, the best weights, and the steps that a longer run or a
    later job of a sweep can go on from.
    """

    def __init__(
        self, folder: RunFolder, inputs: Inputs, world: World, branch_points: Collection[int]
    ) -> None:
        self._folder = folder
        self._inputs = inputs
        self._world = world
        self._branch_points = branch_points
        self.saved_step = 0
        self._saved_at = time.monotonic()
        self._best: Record = {}  # the best validation so far
        # The best weights wait in memory for the next save, since most are soon bettered.
        self._unsaved_best: tuple[Progress, Tensors] | None = None
        self._weights_only: set[int] = set()  # steps that were saved without the optimizer
        self._best_at_branch_points: set[int] = set()
        if world.is_leader:
            self._best = folder.best_validation()
            found = folder.checkpoints(Listener())
            self._weights_only = {saved.step for saved in found if not saved.is_resumable}
            if branch_points:
                self._best_at_branch_points = set(self._weights_only)

    def saves_at(self, step: int, spec: RunSpec) -> bool:
        """Return whether the settings ask for a checkpoint after this step."""
        return step in self._always_kept(spec) or is_due(step, spec.save_every)

    def is_overdue(self, minutes: float | None) -> bool:
        """Return whether that many minutes have passed since the last checkpoint."""
        return bool(minutes and time.monotonic() - self._saved_at >= 60 * minutes)

    def keep_if_best(self, validation: Record, progress: Progress, weights: Tensors) -> None:
        """Remember the weights, if this validation of them is the best so far."""
        is_best = (validation["val_bpb"] or math.inf) < self._best.get("val_bpb", math.inf)
        if not (is_best and self._world.is_leader):
            return
        self._best = validation
        self._unsaved_best = None
        if progress.step not in self._folder.checkpoint_steps():
            copies = {name: weight.to("cpu", copy=True) for name, weight in weights.items()}
            self._unsaved_best = (copy.copy(progress), copies)

    def save(self, spec: RunSpec, progress: Progress, weights: Tensors, optimizer: Tensors) -> None:
        """Write a checkpoint that the run can resume from, and remove those that it supersedes."""

        def write() -> None:
            if self._best.get("step") == progress.step:
                self._unsaved_best = None
            self.save_best(spec)
            self._write(spec, progress, weights, optimizer)
            if progress.step in self._branch_points and self._best:
                self._best_at_branch_points.add(self._best["step"])
            self.prune(spec)

        self._world.from_leader(write)
        self.saved_step = progress.step
        self._saved_at = time.monotonic()

    def save_best(self, spec: RunSpec) -> None:
        """Write the best weights, if they are only in memory so far."""
        if self._unsaved_best:
            progress, weights = self._unsaved_best
            self._write(spec, progress, weights, None)
            self._weights_only.add(progress.step)
            self._unsaved_best = None

    def prune(self, spec: RunSpec) -> None:
        """Remove the checkpoints that there is no reason to keep."""
        if not self._world.is_leader:
            return
        steps = self._folder.checkpoint_steps()
        resumable = [step for step in steps if step not in self._weights_only]
        kept = {*resumable[: spec.keep_checkpoints], *self._always_kept(spec)}
        kept |= {self._best.get("step"), *self._best_at_branch_points}
        self._folder.prune([step for step in steps if step not in kept])

    def _always_kept(self, spec: RunSpec) -> set[int | None]:
        """Return the steps that a run can go on from. An open length has none of its own."""
        own = (schedule_of(spec).decay_start, spec.steps) if spec.steps else ()
        return {*own, *self._branch_points}

    def _write(
        self, spec: RunSpec, progress: Progress, weights: Tensors, optimizer: Tensors | None
    ) -> None:
        processes = self._world.size
        self._folder.save_checkpoint(spec, progress, self._inputs, processes, weights, optimizer)

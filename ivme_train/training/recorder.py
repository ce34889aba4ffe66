"""Writes a live run's log and checkpoints. Every rank calls it, and the leader alone writes."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Collection
from statistics import fmean

from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.events import Listener
from ivme_train.model.build import weights_of
from ivme_train.model.protocol import Model
from ivme_train.optim.statistics import finite
from ivme_train.runs.checkpoint import Inputs, Progress
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import schedule_of
from ivme_train.runs.log import is_due, validates_at, watches_at
from ivme_train.runs.records import Record
from ivme_train.training import health
from ivme_train.training.clock import Clock
from ivme_train.training.listener import RunListener
from ivme_train.training.metrics import StepResult
from ivme_train.training.trainer import Trainer
from ivme_train.training.validation import Validation


class Recorder:
    def __init__(
        self,
        trainer: Trainer,
        inputs: Inputs,
        listener: RunListener,
        clock: Clock,
        branch_points: Collection[int],
        watch: Callable[[Model], Record] | None,
    ) -> None:
        spec, world = trainer.spec, trainer.world
        self.listener, self.clock, self._trainer = listener, clock, trainer
        self._validation = Validation(trainer.gradients.replicas, spec, trainer.data, world)
        self._seconds_since_log: list[float] = []
        self._is_first_step, self._watch = True, watch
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

    def steps_until_due(self, done: int, most: int) -> range:
        """The next steps, up to the first after which the weights are validated or saved."""
        steps = range(done + 1, done + most + 1)
        spec, kept = self._spec, self._always_kept()
        for step in steps:
            is_scored = validates_at(step, spec) or watches_at(step, spec)
            if is_scored or step in kept or is_due(step, spec.save_every):
                return range(steps.start, step + 1)
        return steps

    def note_step(self, progress: Progress, result: StepResult, seconds: float) -> None:
        spec = self._spec
        progress.step += 1
        health.note_step(progress, result.loss, result.skipped, spec.model.vocab_size)
        if not result.skipped and result.grad_norm > (spec.grad_clip or math.inf):
            progress.clipped_steps += 1
        if spec.precision == "fp16":
            if result.loss_scale == 1 < progress.loss_scale:
                self.listener.warning(
                    "The fp16 loss scale has fallen to 1, so small gradients are being lost. "
                    "Lower lr, or resume with precision=fp32."
                )
            progress.loss_scale = result.loss_scale
        if not self._is_first_step:  # which includes compiling
            progress.timed_steps += 1
            progress.timed_seconds += seconds
        self._is_first_step = False
        self._seconds_since_log.append(seconds)
        if result.tables or result.skipped:
            self.log(self._training_record(progress.step, result))
            self._seconds_since_log.clear()
        self.listener.stepped(progress, result.loss)

    def _training_record(self, step: int, result: StepResult) -> Record:
        spec, schedule = self._spec, schedule_of(self._spec)
        if not result.tables:  # a skipped step that was not measured changed no weight
            groups, rms = self._trainer.groups, self._trainer.weight_rms()
            norms = zip(groups, result.group_norms, strict=True)
            result.tables["groups"] = [(g, 1, [norm, rms[g.name], 0, 0]) for g, norm in norms]
        multiplier = schedule.multiplier(step - 1)
        record = {
            "step": step,
            "phase": schedule.phase(step - 1),
            "loss": finite(result.loss),
            "grad_norm": finite(result.grad_norm),
            "tokens_per_s": spec.step_tokens / fmean(self._seconds_since_log),
            **result.statistics(lambda rule: spec.peak_rate(rule) * multiplier),
        }
        return record | {"skipped": True} if result.skipped else record

    def score(self, step: int) -> Record:
        return self._validation(self._trainer.loader.mixture, step)

    def validate(self, progress: Progress) -> Record:
        started, scores = time.monotonic(), self.score(progress.step)
        self.clock.validation_seconds = time.monotonic() - started
        self.log(record := {"step": progress.step} | scores)
        is_best = (scores["val_bpb"] or math.inf) < self._best.get("val_bpb", math.inf)
        if is_best and self._world.is_leader:
            self._best, self._unsaved_best = record, None
            if progress.step != self._spec.steps:  # which is saved already
                weights = weights_of(self._trainer.model).items()
                copies = {name: weight.to("cpu", copy=True) for name, weight in weights}
                self._unsaved_best = copy.copy(progress), copies
        return scores

    def watch(self, step: int) -> None:
        if self._watch:
            self.log({"step": step} | self._watch(self._trainer.model))

    def fix_length(self, spec: RunSpec, progress: Progress) -> None:
        self._spec = spec
        self._trainer.follow(spec)
        self.save(progress)
        self._world.from_leader(lambda: self._folder.write_spec(spec))
        self.listener.length_fixed(spec)

    def saves_at(self, step: int) -> bool:
        return step in self._always_kept() or is_due(step, self._spec.save_every)

    def wants_timed_save(self) -> bool:
        minutes = self._spec.save_minutes
        return bool(minutes and time.monotonic() - self._last_saved >= 60 * minutes)

    def save(self, progress: Progress) -> None:
        if progress.step == self._saved_step:
            return
        optimizer, progress.wall_seconds = self._optimizer_tensors(), self.clock.seconds

        def write() -> None:
            if self._best.get("step") == progress.step:
                self._unsaved_best = None
            self.save_best()
            self._write(progress, weights_of(self._trainer.model), optimizer)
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

    def _optimizer_tensors(self) -> dict[str, Tensor]:
        """Complete on the leader. Only Muon's state is divided among the ranks."""
        optimizer = self._trainer.optimizer
        return self._world.merged_on_leader(optimizer.muon_tensors()) | optimizer.other_tensors()

    def _always_kept(self) -> set[int]:
        schedule = schedule_of(self._spec)
        return {schedule.decay_start, schedule.steps, *self._branch_points}

    def _write(
        self, progress: Progress, weights: dict[str, Tensor], optimizer: dict[str, Tensor] | None
    ) -> None:
        self._folder.save_checkpoint(
            self._spec, progress, self._inputs, self._world.size, weights, optimizer
        )

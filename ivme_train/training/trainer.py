"""The trainer: one step from a batch to an update, and the loop that repeats it.

It serves a fresh run, a resume, a sweep's branch and every rank. On a GPU a step never reads a
value back, so the host queues the next steps while the GPU works. Even the choice to skip a step is
a tensor, and the loop reads what happened afterwards.
"""

from __future__ import annotations

import contextlib
import functools
import math
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.data.dataset import Source
from ivme_train.data.yardstick import bigram_bits_per_byte
from ivme_train.model.build import model_from_weights, weights_of
from ivme_train.model.protocol import Model
from ivme_train.optim import statistics
from ivme_train.optim.groups import split_parameters
from ivme_train.optim.hybrid import HybridOptimizer
from ivme_train.runs.checkpoint import Progress
from ivme_train.runs.history import schedule_of
from ivme_train.runs.log import logs_at, validates_at, watches_at
from ivme_train.runs.records import Record, Summary
from ivme_train.runs.run import Run
from ivme_train.runtime import devices
from ivme_train.runtime.seeding import seeded
from ivme_train.runtime.signals import STOP_SIGNALS, StopRequest
from ivme_train.runtime.world import World
from ivme_train.training import cuda_graphs, health, metrics, summary
from ivme_train.training.average import WeightAverage, share_of_step
from ivme_train.training.batch import Batch, Loader
from ivme_train.training.checkpointer import Checkpointer
from ivme_train.training.clock import Clock, fixed_if_due
from ivme_train.training.distributed import MuonShards
from ivme_train.training.failures import explained, first_line, is_compiler_error
from ivme_train.training.gradients import Gradients
from ivme_train.training.listener import RunListener
from ivme_train.training.loss_scale import LossScale
from ivme_train.training.losses.objective import choose_objective
from ivme_train.training.metrics import Metrics, StepMeter, StepResult
from ivme_train.training.regularisation import RepeatDecay
from ivme_train.training.validation import Score, score_source, validation_record

# On a GPU, the host queues steps for about this long before it reads their metrics.
SECONDS_AHEAD = 0.5
MOST_STEPS_AHEAD = 100

Watch = Callable[[Model], Record]  # gives samples and benchmark scores during training


@dataclass
class State:
    """What a run starts from. The trainer takes the tensors out, so that none is held twice."""

    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    progress: Progress


@dataclass(frozen=True)
class Controls:
    """What a sweep or a cluster asks of one of its jobs."""

    branch_points: frozenset[int] = frozenset()  # steps that later jobs start from
    stop_signals: Sequence[str] = STOP_SIGNALS
    stop_from_outside: Callable[[], int] = lambda: 0  # a signal that reached the sweep, or 0
    save_signals: Sequence[str] = ()


class Trainer:
    """Holds a live run's model, optimizers and progress. `train` takes it to its end."""

    def __init__(
        self,
        run: Run,
        state: State,
        device: torch.device,
        world: World,
        listener: RunListener,
        clock: Clock,
        branch_points: frozenset[int] = frozenset(),
        watch: Watch | None = None,
    ) -> None:
        self.spec = spec = run.spec
        self.data = run.data
        self._parents_text = run.parents_text
        self.folder = run.folder
        self.progress = state.progress
        self.device = device
        self.world = world
        self.listener = listener
        self.clock = clock
        self._watch = watch

        self.model = model_from_weights(spec.model, state.weights).to(device)
        self.groups = split_parameters(self.model, spec.optim.groups)
        for group in self.groups:
            for parameter in group.parameters.values():
                parameter.requires_grad_(group.rule.optimizer != "frozen")
        self.average = WeightAverage(self.model, state.optimizer) if spec.weight_average else None
        self.shards = MuonShards(self.groups, world)
        # Newton-Schulz squares numbers that are already too small for fp16.
        dtype = torch.float32 if spec.precision == "fp16" else devices.DTYPES[spec.precision]
        self.optimizer = HybridOptimizer(
            self.groups,
            spec.optim,
            spec.peak_rates,
            dtype,
            self.shards.elsewhere,
            spec.seed,
            kernels=spec.is_all_on_cpu_kernels,
        )
        self.optimizer.load_tensors(state.optimizer)
        state.weights, state.optimizer = {}, {}

        self.repeat_decay = RepeatDecay(self.model, self.groups, spec.counts.init)
        self.gradients = Gradients(self.model, spec, world, self.groups)
        self.objective = choose_objective(
            spec, self.model, run.data, self.gradients.compile, self.gradients.sparse_tables
        )
        self.schedule = schedule_of(spec)
        self.loader = Loader(run.data, spec, world, self.model, self.objective.prepare)
        self.checkpointer = Checkpointer(run.folder, run.inputs, world, branch_points)
        self.loss_scale = None
        if spec.precision == "fp16":
            self.loss_scale = LossScale(self.progress.loss_scale, device)
        self._captured = None
        can_capture = self.model.static_graph and self.optimizer.is_asynchronous and world.size == 1
        if spec.cuda_graph and can_capture and cuda_graphs.has_graphs(device):
            self._captured = cuda_graphs.captured(device, listener)
        self._first_step = self.progress.step + 1
        self._stop = StopRequest()  # `train` is given the one that listens
        self._last_loss = 0.0
        self._seconds_since_log: list[float] = []

    def train_step(self, step: int) -> Metrics:
        """Update the weights once. Steps count from 1."""
        batch = self.loader.batch(step)
        multiplier = self.schedule.multiplier(step - 1)
        if self.optimizer.is_asynchronous:
            # A captured step would repeat any number that it had not read from the batch.
            batch.shared["multiplier"] = devices.pinned(torch.tensor(multiplier), self.device)
        if self.average:
            share = torch.tensor(share_of_step(step))
            batch.shared["average_share"] = devices.pinned(share, self.device)
        if self.loss_scale:
            self.loss_scale.grow_if_due(step)
        is_logged = logs_at(step, self.spec)
        update = functools.partial(self._update, step, multiplier, is_logged)
        if self._captured:
            return self._captured(update, batch, is_logged)
        is_pinned = self.device.type == "cuda"
        batch = batch.map(lambda tensor: tensor.to(self.device, non_blocking=is_pinned))
        with self._random_numbers(step):
            measured = update(batch)
            # Where reading is free, a step that overflowed fp16 is taken again at a lower scale.
            while not self.optimizer.is_asynchronous and self.loss_scale and self.loss_scale.fell:
                measured = update(batch)
        return measured

    def _update(self, step: int, multiplier: float, is_logged: bool, batch: Batch) -> Metrics:
        """Do a step's work on the device: the gradient, clipping, the update and the average."""
        scale = self.loss_scale.value if self.loss_scale else None
        loss = self.world.sum(self._backward(batch, scale))
        if scale is not None:
            self.gradients.multiply(1 / scale)
        group_norms = statistics.gradient_norms(self.groups, self.device)
        grad_norm = statistics.total_norm(group_norms)
        # A bad step is skipped, not zeroed: Muon would still take a full step along its momentum.
        skip = ~(loss.isfinite() & grad_norm.isfinite())
        meter = StepMeter(self.groups, self.spec.stats, self.world) if is_logged else None
        if self.spec.grad_clip:
            self.gradients.multiply((self.spec.grad_clip / grad_norm).clamp(max=1).float())
        rate = batch.shared.get("multiplier", multiplier)
        if "repeat_decays" in batch.shared:
            self.repeat_decay.apply(rate * batch.shared["repeat_decays"], skip)
        self.optimizer.step(step, rate, skip, meter.errors if meter else None)
        self.shards.share_weights()
        if self.average:
            self.average.update(torch.where(skip, 0, batch.shared["average_share"]))
        if self.loss_scale:
            self.loss_scale.update(overflowed=skip & loss.isfinite())
        return Metrics.of(loss, group_norms, scale, meter)

    def _backward(self, batch: Batch, scale: Tensor | None) -> Tensor:
        """Compute the batch's gradients and return its loss, in eager mode if compiling fails."""
        try:
            return self.gradients.backward(self.objective, batch, scale)
        except RuntimeError as error:
            # Ctrl-C also reaches the compiler's processes, whose death is no reason to give it up.
            if not (is_compiler_error(error) and self.spec.compile) or self._stop.signal:
                raise
            self.listener.warning(
                f"Compiling failed ({first_line(error)}). The run goes on in eager mode, which is "
                "slower."
            )
        self.spec = RunSpec.of(self.spec, compile=False)
        if self.world.is_leader:
            self.folder.write_spec(self.spec)
        self.gradients.stop_compiling()
        self.objective = choose_objective(self.spec, self.model, self.data, self.gradients.compile)
        return self.gradients.backward(self.objective, batch, scale)

    def _random_numbers(self, step: int) -> contextlib.AbstractContextManager[None]:
        """Seed torch for a user's own model, so that a resumed run draws the same numbers."""
        if self.model.static_graph:
            return contextlib.nullcontext()
        return seeded(self.device, self.spec.seed, step, self.world.rank)

    def train(self, stop: StopRequest) -> Summary:
        """Train until the run is done, diverged or stopped. Return that status, with its score."""
        progress = self.progress
        self._stop = stop
        health.note_start(progress, self.groups)
        if self.spec.init_from and progress.step == 0:
            scores = self.score()
            progress.parent_val_bpb = scores["val_bpb"]
            self.listener.scored_parent(scores)
            progress.parent_text_val_bpb = self._bits_per_byte(self._parents_text, World())

        ahead = 1
        while progress.step != self.spec.steps:
            steps = self._steps_until_due(ahead)
            started = time.perf_counter()
            results = metrics.read([self.train_step(step) for step in steps])
            step_seconds = (time.perf_counter() - started) / len(steps)
            for result in results:
                self._note_step(result, step_seconds)
                if health.has_diverged(progress):
                    self.checkpointer.save_best(self.spec)
                    return health.diagnosis(progress, self.groups, self.spec)

            step = progress.step
            if step != self.spec.steps and validates_at(step, self.spec) and self._has_time():
                self.validate()
            if step != self.spec.steps and watches_at(step, self.spec):
                self.watch()
            if self.optimizer.is_asynchronous:
                fitting = int(SECONDS_AHEAD / step_seconds)
                ahead = self.world.broadcast(max(1, min(fitting, MOST_STEPS_AHEAD)))
            if self.spec.minutes:
                self._fix_length_if_due(self.spec.minutes, ahead)
            is_overdue = self.checkpointer.is_overdue(self.spec.save_minutes)
            must_stop, must_save = self.world.any(
                stop.signal, stop.take_save_request() or is_overdue
            )
            if must_stop or must_save or self.checkpointer.saves_at(step, self.spec):
                self.save()
            if must_stop and step != self.spec.steps:
                return {"status": "stopped"}

        scores = self.validate()
        self.checkpointer.prune(self.spec)
        # Without any clean held-out text there is no score, and the training loss stands in.
        loss = scores["val_loss"] if self.data.facts.val_tokens else self._last_loss
        vocab_size = self.spec.model.vocab_size
        if health.ended_badly(loss, progress, self.groups, self.data, self._last_loss, vocab_size):
            return health.diagnosis(progress, self.groups, self.spec)
        self.watch()
        return {"status": "done"} | scores | self._scores_to_compare()

    def _scores_to_compare(self) -> Summary:
        """Return what puts the final score in its place: a yardstick, and scores on other text."""
        found: Summary = {}
        sources = self.data.sources
        if any(source.clean for source in sources.values()):
            clean = {name: source.clean or source for name, source in sources.items()}
            found["clean_val_bpb"] = self._bits_per_byte(clean, self.world)
        if self.world.is_leader:
            found["bigram_val_bpb"] = bigram_bits_per_byte(self.data, self.loader.mixture)
        before = self.progress.parent_text_val_bpb
        if before and self._parents_text:
            after = self._bits_per_byte(self._parents_text, World())
            found["parent_text"] = {"val_bpb": after, "parent_val_bpb": before}
        return found

    def _bits_per_byte(self, sources: dict[str, Source], world: World) -> float | None:
        score: float | None = validation_record(self._score_sources(sources, world))["val_bpb"]
        return score

    def _steps_until_due(self, most: int) -> range:
        """Return the next steps, up to the first after which the weights are scored or saved."""
        steps = range(self.progress.step + 1, self.progress.step + most + 1)
        for step in steps[:-1]:
            is_scored = validates_at(step, self.spec) or watches_at(step, self.spec)
            if is_scored or self.checkpointer.saves_at(step, self.spec):
                return range(steps.start, step + 1)
        return steps

    def _note_step(self, result: StepResult, seconds: float) -> None:
        """Count a step whose metrics have been read, and log it if it is due or was skipped."""
        spec, progress = self.spec, self.progress
        progress.step += 1
        self._last_loss = result.loss
        health.note_step(progress, result.loss, result.skipped, spec.model.vocab_size)
        if not result.skipped and result.grad_norm > (spec.grad_clip or math.inf):
            progress.clipped_steps += 1
        if self.loss_scale:
            health.note_loss_scale(progress, result.loss_scale, self.listener)
        if progress.step != self._first_step:  # which includes compiling
            progress.timed_steps += 1
            progress.timed_seconds += seconds
        self._seconds_since_log.append(seconds)
        if result.tables or result.skipped:
            pace = sum(self._seconds_since_log) / len(self._seconds_since_log)
            self._seconds_since_log.clear()
            self._log(result.record(progress.step, pace, spec, self.groups))
        self.listener.stepped(progress, result.loss)

    def _log(self, record: Record) -> None:
        if self.world.is_leader:
            self.folder.log.append(record)
            self.listener.logged(record)

    def _as_result(self) -> contextlib.AbstractContextManager[None]:
        """Inside this context the model is the run's result: the average, if the run has one."""
        return self.average.applied() if self.average else contextlib.nullcontext()

    def score(self) -> Record:
        """Return the model's scores on the held-out text."""
        scores = self._score_sources(self.data.sources, self.world)
        return validation_record(scores, self.loader.mixture, self.progress.step)

    def _score_sources(self, sources: dict[str, Source], world: World) -> dict[str, Score]:
        score = functools.partial(
            score_source,
            self.model,
            self.data.tokenizer,
            window=self.spec.seq_len,
            dtype=devices.DTYPES[self.spec.precision],
            fused=self.spec.uses_cpu_kernels,
            batch_tokens=self.gradients.micro_batch_rows * self.spec.seq_len,
            world=world,
        )
        self.model.eval()
        try:
            with self._as_result():
                return {name: score(source) for name, source in sources.items()}
        finally:
            self.model.train()

    def validate(self) -> Record:
        """Score the model, log its scores, and keep its weights if they are the best so far."""
        started = time.monotonic()
        scores = self.score()
        self.clock.validation_seconds = time.monotonic() - started
        record = {"step": self.progress.step} | scores
        self._log(record)
        with self._as_result():
            self.checkpointer.keep_if_best(record, self.progress, weights_of(self.model))
        return scores

    def watch(self) -> None:
        """Log the samples and benchmark scores that the `watch` settings ask for."""
        if self._watch:
            with self._as_result():
                self._log({"step": self.progress.step} | self._watch(self.model))

    def save(self) -> None:
        """Write a checkpoint of this step, unless there is one."""
        if self.progress.step == self.checkpointer.saved_step:
            return
        # Only Muon's state is divided among the ranks.
        muon = self.world.merged_on_leader(self.optimizer.muon_tensors())
        optimizer = muon | self.optimizer.other_tensors()
        if self.average:
            optimizer |= self.average.latest_tensors()
        self.progress.wall_seconds = self.clock.seconds
        with self._as_result():
            self.checkpointer.save(self.spec, self.progress, weights_of(self.model), optimizer)

    def _has_time(self) -> bool:
        """Return whether a validation now lets the run end within its minutes."""
        minutes = self.spec.minutes
        if not minutes:
            return True
        return bool(self.world.broadcast(self.clock.has_time_to_validate(minutes, self.progress)))

    def _fix_length_if_due(self, minutes: float, ahead: int) -> None:
        """Turn a length in minutes into steps, at the last moment before it must decay or end."""
        fitting = self.world.broadcast(self.clock.steps_that_fit(minutes, self.progress))
        fixed = fixed_if_due(self.spec, self.progress.step, fitting, ahead)
        if not fixed:
            return
        self.spec = fixed
        self.schedule = schedule_of(fixed)
        # The decay may have a mixture of its own, so the batches depend on where it begins.
        self.loader = Loader(self.data, fixed, self.world, self.model, self.objective.prepare)
        if self.schedule.decay_frac:
            self.save()
        self.world.from_leader(lambda: self.folder.write_spec(fixed))
        self.listener.length_fixed(fixed)


def train(
    run: Run,
    state: State,
    world: World,
    listener: RunListener,
    clock: Clock,
    controls: Controls,
    watch: Watch | None,
) -> Summary:
    """Set the process up and run a `Trainer`. Write the run's summary, however it ends."""
    stop = StopRequest(
        controls.stop_signals, controls.stop_from_outside, save_on=controls.save_signals
    )
    with devices.applied(run.spec) as device, stop:
        result = summary.first_summary(run, sum(w.numel() for w in state.weights.values()))
        try:
            trainer = Trainer(
                run, state, device, world, listener, clock, controls.branch_points, watch
            )
            listener.started(run)
            result |= trainer.train(stop)
            result["hardware"] = devices.describe_hardware(trainer.spec, world.size)
        except KeyboardInterrupt:
            result["status"] = "stopped"
            raise
        except Exception as error:
            if not (stop.signal and is_compiler_error(error)):  # which the signal has killed
                failure = explained(error, run.folder, run.spec)
                result["error"] = str(failure)
                raise failure from error.__cause__
            result["status"] = "stopped"
        finally:
            result |= summary.totals(run, state.progress, clock.seconds)
            if stop.signal:
                result["signal"] = signal.Signals(stop.signal).name
            summary.close(result, run.folder, world, listener)
    summary.warn_if_worse_than_parent(result, listener)
    return result

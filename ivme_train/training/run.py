"""Trains a spec from a given state, and ends with a summary however it goes."""

from __future__ import annotations

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.model.build import model_from_weights
from ivme_train.model.protocol import Model
from ivme_train.model.size import table_parameters
from ivme_train.runs.checkpoint import WEIGHTS, Checkpoint, Inputs, Progress
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.records import Record, Summary
from ivme_train.runtime import devices
from ivme_train.runtime.signals import STOP_SIGNALS, StopRequest
from ivme_train.runtime.world import World
from ivme_train.training import health
from ivme_train.training.clock import Clock
from ivme_train.training.failures import explained
from ivme_train.training.listener import RunInfo, RunListener
from ivme_train.training.loop import Ending, train_steps
from ivme_train.training.recorder import Recorder
from ivme_train.training.trainer import Trainer


@dataclass
class State:
    """`train` takes the tensors out, so that they are not held twice."""

    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    progress: Progress


@dataclass(frozen=True)
class Controls:
    branch_points: frozenset[int] = frozenset()  # steps that later jobs start from
    stop_signals: Sequence[str] = STOP_SIGNALS
    stop_from_outside: Callable[[], int] = lambda: 0  # a signal that reached the sweep, or 0
    save_signals: Sequence[str] = ()


def train(
    run: RunInfo,
    state: State,
    inputs: Inputs,
    world: World,
    listener: RunListener,
    clock: Clock,
    controls: Controls,
    watch: Callable[[Model], Record] | None,
) -> Summary:
    spec, data, progress = run.spec, run.data, state.progress
    with (
        devices.applied(spec) as device,
        StopRequest(
            controls.stop_signals, controls.stop_from_outside, save_on=controls.save_signals
        ) as stop,
    ):
        summary: Summary = {
            "status": "failed",
            "params": sum(weight.numel() for weight in state.weights.values()),
            "table_params": table_parameters(spec.model),
            "val_loss": None,
            "val_bpb": None,
            "val_bpb_stderr": None,
            "val_bytes": data.facts["val_bytes"],
            "weights_sha256": None,
            "out": spec.out,
            "data": data.facts,
            "versions": devices.versions(),
            "hardware": run.hardware,
        }
        try:
            model = model_from_weights(spec.model, state.weights).to(device)
            trainer = Trainer(model, spec, data, world, progress.loss_scale)
            trainer.optimizer.load_tensors(state.optimizer)
            state.weights, state.optimizer = {}, {}
            trained = (group.name for group in trainer.groups if group.rule.optimizer != "frozen")
            if not progress.first_weight_rms:
                rms = trainer.weight_rms()
                progress.first_weight_rms = {name: rms[name] for name in trained}
            listener.started(run)
            recorder = Recorder(trainer, inputs, listener, clock, controls.branch_points, watch)
            if spec.init_from and progress.step == 0:
                progress.parent_val_bpb = (parent := recorder.score(0))["val_bpb"]
                listener.scored_parent(parent)
            summary |= _outcome(train_steps(trainer, progress, recorder, stop), trainer, progress)
        except KeyboardInterrupt:
            summary["status"] = "stopped"
            raise
        except Exception as error:
            # Ctrl-C also reaches the C++ compiler, whose death then looks like a failure.
            if not (stop.signal and isinstance(error, torch._dynamo.exc.TorchDynamoException)):
                failure = explained(error, RunFolder.of(spec), spec)
                summary["error"] = str(failure)
                raise failure from error.__cause__
            summary["status"] = "stopped"
        finally:
            summary |= _totals(spec, progress) | {"wall_seconds": clock.seconds}
            if stop.signal:
                summary["signal"] = signal.Signals(stop.signal).name
            _close(summary, RunFolder.of(spec), world, listener)
    _warn_if_worse_than_parent(summary, listener)
    return summary


def _warn_if_worse_than_parent(summary: Summary, listener: RunListener) -> None:
    score, parent = summary["val_bpb"], summary.get("parent_val_bpb")
    if score and parent and score > parent:
        advice = "Keep the parent, or try a lower lr or more text."
        if (best := summary.get("best_val_bpb") or score) < parent:
            advice = f"Step {summary['best_step']:,} scored {best:.4f}: use it with --step best."
        listener.warning(
            f"The result is worse than its parent: {score:.4f} bits per byte against "
            f"{parent:.4f}. {advice}"
        )


def _outcome(ending: Ending, trainer: Trainer, progress: Progress) -> Summary:
    outcome: Summary = {"status": ending.status} | (ending.validation or {})
    if ending.status == "diverged":
        outcome["diverged_group"], outcome["error"] = health.diagnosis(progress, trainer)
    return outcome


def _totals(spec: RunSpec, progress: Progress) -> Summary:
    timed_tokens = progress.timed_steps * spec.step_tokens
    return {
        "steps": progress.step,
        "tokens_per_s": timed_tokens / progress.timed_seconds if timed_tokens else None,
        "train_seconds": progress.timed_seconds,
        "skipped_steps": progress.skipped_steps,
        "clipped_steps": progress.clipped_steps,
        "inherited_steps": progress.inherited_steps,
        "minutes": progress.minutes,
    } | ({"parent_val_bpb": progress.parent_val_bpb} if spec.init_from else {})


def _close(summary: Summary, folder: RunFolder, world: World, listener: RunListener) -> None:
    try:
        if world.is_leader:
            if summary["steps"] in folder.checkpoint_steps():
                saved = Checkpoint.open(folder.checkpoint_path(summary["steps"]))
                summary["weights_sha256"] = saved.sha256[WEIGHTS]
            best = folder.best_validation()
            summary |= {"best_step": best.get("step"), "best_val_bpb": best.get("val_bpb")}
            folder.write_summary(summary)
    except OSError as error:
        if summary["status"] != "failed":  # otherwise the first failure is the one to report
            raise explained(error, folder) from error
    finally:
        listener.ended(summary)

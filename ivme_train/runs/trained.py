"""Opens the model of a run, for sampling, scoring and export."""

from __future__ import annotations

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Literal

from ivme_train import targets
from ivme_train.config.checks import Count, check
from ivme_train.config.run import RunSpec
from ivme_train.data.tokenize.template import for_chat_training
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import user_path
from ivme_train.model.build import model_from_weights
from ivme_train.model.protocol import Model
from ivme_train.runs import own_code
from ivme_train.runs.checkpoint import WEIGHTS, Checkpoint
from ivme_train.runs.folder import TOKENIZER, RunFolder, split_checkpoint
from ivme_train.runs.ranking import run_or_best_job
from ivme_train.runtime.devices import choose_device
from ivme_train.text import command_line

Step = Literal["best", "last"] | Count | None


@dataclass(frozen=True)
class LanguageModel:
    """A model that is ready to score and to sample, wherever it came from."""

    name: str
    model: Model
    tokenizer: Tokenizer
    window: int  # The number of tokens that it reads at once when it scores text.


@dataclass(frozen=True)
class Trained(LanguageModel):
    """The model of one of our runs, with the run and the checkpoint that it came from."""

    folder: RunFolder
    checkpoint: Checkpoint


def find_weights(
    run: str | os.PathLike[str], listener: Listener, step: Step = None
) -> tuple[RunFolder, Checkpoint]:
    """Return the run and the checkpoint that a user means by a path and a step.

    `run` is a run, a sweep or a checkpoint's folder. Without a step, it means the best weights.
    """
    path, named = split_checkpoint(user_path(run))
    if named and step:
        raise InputError(f"{run} is one checkpoint already. Leave out the step, or name its run.")
    folder = run_or_best_job(path, listener)
    spec = folder.spec()
    wanted = check(Step, step, "--step") or named
    if isinstance(wanted, int):
        checkpoint = folder.newest_with_weights(listener, wanted)
        if not checkpoint or checkpoint.step != wanted:
            kept = ", ".join(map(str, sorted(folder.checkpoint_steps()))) or "none"
            raise InputError(
                f"{folder.path} has no weights of step {wanted}. Its steps are: {kept}."
            )
        return folder, checkpoint

    last = folder.newest_with_weights(listener)
    if not last:
        raise InputError(f"{folder.path} has no usable checkpoint. Run: {folder.resume_command}")
    checkpoint = last
    if wanted == "best" or (wanted is None and not _was_still_improving(folder, last)):
        checkpoint = _best_validated(folder, last, listener)
    if wanted is None and checkpoint.step != last.step:
        listener.notice(_best_is_not_last(folder, checkpoint, last))
    if wanted != "best" and (spec.minutes or last.step < (spec.steps or 0)):
        of_steps = "an unfinished run" if spec.minutes else f"{spec.steps:,}"
        listener.warning(f"These weights are from step {checkpoint.step:,} of {of_steps}.")
    return folder, checkpoint


def _was_still_improving(folder: RunFolder, last: Checkpoint) -> bool:
    """Return whether the run was cut off unscored, after a validation that was its best so far.

    The last weights have then probably learned more than the best of those that were scored.
    """
    validations = [record for record in folder.log.validations() if record["step"] <= last.step]
    scores = [record["val_bpb"] or math.inf for record in validations]
    if not scores or folder.summary().get("status") == "diverged":
        return False
    return bool(validations[-1]["step"] < last.step and scores[-1] == min(scores))


def _best_validated(folder: RunFolder, last: Checkpoint, listener: Listener) -> Checkpoint:
    """Return the intact checkpoint with the best score, or `last` if none has a score."""
    kept = {step for step in folder.checkpoint_steps() if step <= last.step}
    scored = [r for r in folder.log.validations() if r["val_bpb"] and r["step"] in kept]
    for record in sorted(scored, key=lambda record: record["val_bpb"]):
        if record["step"] == last.step:
            break
        checkpoint = folder.newest_with_weights(listener, record["step"])
        if checkpoint and checkpoint.step == record["step"]:
            return checkpoint
    return last


def _best_is_not_last(folder: RunFolder, best: Checkpoint, last: Checkpoint) -> str:
    """Say which weights are used, and how to get the last ones."""
    scores = {record["step"]: record["val_bpb"] for record in folder.log.validations()}
    against = f", against {scores[last.step]:.4f}" if scores.get(last.step) else ""
    return (
        f"Using the best weights, from step {best.step:,} of {last.step:,} "
        f"({scores[best.step]:.4f} bits per byte{against}). For the last ones, add --step last "
        f"or name {command_line(last.path)}"
    )


def refuse_changed_model(folder: RunFolder, checkpoint: Checkpoint) -> None:
    """Raise InputError if the user's own model class has changed since it was trained."""
    target = checkpoint.spec.model._target_
    if target and targets.is_allowed(target):  # Otherwise building the model asks for trust.
        own_code.refuse_changed_code(checkpoint.inputs.code_sha256, [target], folder.path)


def own_tokenizer(folder: RunFolder, checkpoint: Checkpoint) -> Tokenizer:
    """Return the tokenizer that a checkpoint was trained with, or raise InputError."""
    tokenizer = folder.read_tokenizer(checkpoint.inputs.tokenizer_sha256)
    if not tokenizer or tokenizer.size > checkpoint.spec.model.vocab_size:
        raise InputError(
            f"{folder.path / TOKENIZER} is missing, or is not the one that the model was trained "
            f"with. Restore it, or make it again with: {folder.resume_command}"
        )
    return dataclasses.replace(tokenizer, composes=checkpoint.progress.nfc_text)


def stopping_after_replies(tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer with its template's end marker as a stop token, which it may lack."""
    return tokenizer.with_settings(generation=for_chat_training(tokenizer).settings.generation)


def trained_context(spec: RunSpec) -> int:
    """Return the number of positions that were trained: seq_len, or all of a parent's."""
    return spec.model.context if spec.init_from else spec.seq_len


def open_trained(
    run: str | os.PathLike[str],
    listener: Listener,
    device: str = "cpu",
    step: Step = None,
    trust: bool = False,
) -> Trained:
    """Load a run's model in eval mode. `trust` lets the run import the class that it names."""
    folder, checkpoint = find_weights(run, listener, step)
    spec = checkpoint.spec
    tokenizer = own_tokenizer(folder, checkpoint)
    if trust and spec.model._target_:
        targets.allow([spec.model._target_])
    refuse_changed_model(folder, checkpoint)
    shape = dataclasses.replace(spec.model, context=trained_context(spec))
    model = model_from_weights(shape, checkpoint.tensors(WEIGHTS)).to(choose_device(device))
    return Trained(os.fspath(run), model.eval(), tokenizer, spec.seq_len, folder, checkpoint)

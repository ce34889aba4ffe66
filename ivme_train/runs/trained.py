"""Opens the model of a run, for sampling, scoring and export."""

from __future__ import annotations

import dataclasses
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
from ivme_train.runs.checkpoint import WEIGHTS, Checkpoint
from ivme_train.runs.folder import TOKENIZER, RunFolder, split_checkpoint
from ivme_train.runs.ranking import run_or_best_job
from ivme_train.runtime.devices import choose_device

Step = Literal["best"] | Count | None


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

    `run` is a run, a sweep or a checkpoint's folder. Without a step, it means the newest weights.
    """
    path, named = split_checkpoint(user_path(run))
    if named and step:
        raise InputError(f"{run} is one checkpoint already. Leave out the step, or name its run.")
    folder = run_or_best_job(path, listener)
    spec = folder.spec()
    latest = check(Step, step, "--step") or named
    if latest == "best":
        latest = folder.best_validation().get("step")
        if not latest:
            raise InputError(
                f"{folder.path} has kept no validated weights yet. Leave out the step."
            )
    checkpoint = folder.newest_with_weights(listener, latest)
    if latest and not (checkpoint and checkpoint.step == latest):
        kept = ", ".join(map(str, sorted(folder.checkpoint_steps()))) or "none"
        raise InputError(f"{folder.path} has no weights of step {latest}. Its steps are: {kept}.")
    if not checkpoint:
        raise InputError(f"{folder.path} has no usable checkpoint. Run: {folder.resume_command}")
    if not latest and (spec.minutes or checkpoint.step < (spec.steps or 0)):
        of_steps = "an unfinished run" if spec.minutes else f"{spec.steps:,}"
        listener.warning(f"These weights are from step {checkpoint.step:,} of {of_steps}.")
    return folder, checkpoint


def own_tokenizer(folder: RunFolder, checkpoint: Checkpoint) -> Tokenizer:
    """Return the tokenizer that a checkpoint was trained with, or raise InputError."""
    tokenizer = folder.read_tokenizer(checkpoint.inputs.tokenizer_sha256)
    if not tokenizer or tokenizer.size > checkpoint.spec.model.vocab_size:
        raise InputError(
            f"{folder.path / TOKENIZER} is missing, or is not the one that the model was trained "
            f"with. Restore it, or make it again with: {folder.resume_command}"
        )
    return tokenizer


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
    shape = dataclasses.replace(spec.model, context=trained_context(spec))
    model = model_from_weights(shape, checkpoint.tensors(WEIGHTS)).to(choose_device(device))
    return Trained(os.fspath(run), model.eval(), tokenizer, spec.seq_len, folder, checkpoint)

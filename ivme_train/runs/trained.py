"""Opens a trained model."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from typing import Literal, cast

from ivme_train.config.checks import Count, check
from ivme_train.config.run import OPEN_STEPS, RunSpec
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import user_path
from ivme_train.model.transformer import Transformer, model_from_weights
from ivme_train.runs.checkpoint import WEIGHTS, Checkpoint
from ivme_train.runs.folder import TOKENIZER, RunFolder, split_checkpoint
from ivme_train.runs.ranking import run_or_best_job
from ivme_train.runtime.devices import choose_device

Step = Literal["best"] | Count | None


@dataclass(frozen=True)
class Trained:
    folder: RunFolder
    checkpoint: Checkpoint
    model: Transformer
    tokenizer: Tokenizer


def find_weights(
    run: str | os.PathLike[str], listener: Listener, step: Step = None
) -> tuple[RunFolder, Checkpoint]:
    """`run` is a run, a sweep or a checkpoint's folder. Without a step, the newest weights."""
    path, named = split_checkpoint(user_path(run))
    if named and step:
        raise InputError(f"{run} is one checkpoint already. Leave out the step, or name its run.")
    folder = run_or_best_job(path, listener)
    steps, step = folder.spec().steps, check(Step, step, "--step") or named
    if step == "best" and not (step := folder.best_validation().get("step")):
        raise InputError(f"{folder.path} has kept no validated weights yet. Leave out the step.")
    latest = cast(int | None, step)
    checkpoint = next(folder.checkpoints(listener, (WEIGHTS,), latest), None)
    if latest and not (checkpoint and checkpoint.step == latest):
        kept = ", ".join(map(str, sorted(folder.checkpoint_steps()))) or "none"
        raise InputError(f"{folder.path} has no weights of step {latest}. Its steps are: {kept}.")
    if not checkpoint:
        raise InputError(f"{folder.path} has no usable checkpoint. Run: {folder.resume_command}")
    if checkpoint.step < steps and not latest:
        of_steps = "an unfinished run" if steps == OPEN_STEPS else f"{steps:,}"
        listener.warning(f"These weights are from step {checkpoint.step:,} of {of_steps}.")
    return folder, checkpoint


def own_tokenizer(folder: RunFolder, checkpoint: Checkpoint) -> Tokenizer:
    tokenizer = folder.read_tokenizer(checkpoint.inputs.tokenizer_sha256)
    if not tokenizer or tokenizer.size > checkpoint.spec.model.vocab_size:
        raise InputError(
            f"{folder.path / TOKENIZER} is missing, or is not the one that the model was trained "
            f"with. Restore it, or make it again with: {folder.resume_command}"
        )
    return tokenizer


def trained_context(spec: RunSpec) -> int:
    """Positions past seq_len were never trained, unless a parent's were."""
    return spec.model.context if spec.init_from else spec.seq_len


def open_trained(
    run: str | os.PathLike[str], listener: Listener, device: str = "cpu", step: Step = None
) -> Trained:
    folder, checkpoint = find_weights(run, listener, step)
    shape = dataclasses.replace(checkpoint.spec.model, context=trained_context(checkpoint.spec))
    tokenizer = own_tokenizer(folder, checkpoint)
    model = model_from_weights(shape, checkpoint.tensors(WEIGHTS))
    return Trained(folder, checkpoint, model.to(choose_device(device)).eval(), tokenizer)

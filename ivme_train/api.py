"""Training and loading from Python."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ivme_train import targets
from ivme_train.errors import InputError
from ivme_train.events import Listener

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from ivme_train.model.transformer import Transformer
    from ivme_train.runs.records import Record, Summary
    from ivme_train.runs.trained import Step


def train(
    overrides: Sequence[str] | Mapping[str, Any] = (),
    callback: Callable[[Record], object] | None = None,
    quiet: bool = False,
) -> Summary:
    """Runs one training, as `ivme-train KEY=VALUE ...` does, and returns its summary.

    `callback` gets each record of the log as it is written, and `quiet` prints nothing.

    Bad input raises InputError and a failure raises IvmeError. A run that diverged or was stopped
    returns, with that status.
    """
    from ivme_train.cli.hydra_edge import Composer
    from ivme_train.cli.overrides import from_mapping
    from ivme_train.cli.training import run_and_show

    if isinstance(overrides, str):
        raise InputError(f"train takes a list of overrides, such as {overrides.split()}.")
    started = time.monotonic()
    listed = list(from_mapping(overrides) if isinstance(overrides, Mapping) else overrides)
    return run_and_show(Composer().config(listed), started, callback=callback, quiet=quiet)


class _Warnings(Listener):
    def warning(self, message: str) -> None:
        warnings.warn(message, stacklevel=5)


def load(
    run: str | os.PathLike[str], device: str = "cpu", step: Step = None, trust: bool = False
) -> tuple[Transformer, Tokenizer]:
    """A run's newest model, or a sweep's best. `model(ids)` gives logits.

    `step` is "best" or the step of any kept checkpoint, whose folder may also stand for `run`.
    `trust` lets the code run that the run's model._target_ names.
    """
    from ivme_train.runs.trained import find_weights, open_trained

    if trust:
        targets.allow(find_weights(run, Listener(), step)[1].spec.targets)
    trained = open_trained(run, _Warnings(), device, step)
    return trained.model, trained.tokenizer.new_backend(trained.tokenizer.prompts_have_markers)

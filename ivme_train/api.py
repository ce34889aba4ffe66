"""Training and loading from Python."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ivme_train.config.run import Config
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.runtime.launch import is_leader
from ivme_train.runtime.streams import open_closed_streams

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from ivme_train.model.protocol import Model
    from ivme_train.runs.records import Record, Summary
    from ivme_train.runs.trained import Step

SAMPLE_TOKENS = 60

# What needs torch is imported late, so that a mistake in the settings is reported at once.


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
    from ivme_train.config.composer import Composer
    from ivme_train.config.overrides import from_mapping

    if isinstance(overrides, str):
        raise InputError(f"train takes a list of overrides, such as {overrides.split()}.")
    started = time.monotonic()
    open_closed_streams()
    listed = list(from_mapping(overrides) if isinstance(overrides, Mapping) else overrides)
    return train_config(Composer().config(listed), started, callback=callback, quiet=quiet)


def train_config(
    config: Config,
    started: float,
    resuming: bool = False,
    callback: Callable[[Record], object] | None = None,
    quiet: bool = False,
) -> Summary:
    """Trains, and shows it. `started` is the time.monotonic() from which `minutes` count."""
    from ivme_train.inference.sampling import Sampling, stream_text
    from ivme_train.launching.launch import Options, launch, preview
    from ivme_train.reporting.closing import show_closing
    from ivme_train.reporting.display import Display
    from ivme_train.reporting.overview import show_overview
    from ivme_train.reporting.trackers import check_trackers
    from ivme_train.runs.trained import open_trained
    from ivme_train.runtime.cores import using_threads
    from ivme_train.training.listener import RunListener

    check_trackers(config)
    options = Options(resuming, started=started)
    if not is_leader():
        return {"status": "planned"} if config.dry_run else launch(config, RunListener(), options)
    display = Display(callback=callback)
    if quiet:
        display.silence()
    if config.dry_run:
        show_overview(display, preview(config, display, options))
        return {"status": "planned"}
    summary, sample = launch(config, display, options), None
    if quiet:
        return summary
    if display.run and summary["status"] == "done":
        with using_threads(display.run.spec.threads):
            trained = open_trained(summary["out"], display, step="best")
            sampling = Sampling(SAMPLE_TOKENS, seed=0)
            sample = "".join(stream_text(trained.model, trained.tokenizer, "", sampling))
        sample = "" if display.run.data.has_chats else sample
    show_closing(display, summary, sample)
    return summary


class _Warnings(Listener):
    def warning(self, message: str) -> None:
        warnings.warn(message, stacklevel=5)


def load(
    run: str | os.PathLike[str], device: str = "cpu", step: Step = None, trust: bool = False
) -> tuple[Model, Tokenizer]:
    """A run's newest model, or a sweep's best. `model(ids)` gives logits.

    `step` is "best" or the step of any kept checkpoint, whose folder may also stand for `run`.
    `trust` lets the code run that the run's model._target_ names.
    """
    from ivme_train.runs.trained import open_trained

    trained = open_trained(run, _Warnings(), device, step, trust)
    return trained.model, trained.tokenizer.new_backend(trained.tokenizer.prompts_have_markers)

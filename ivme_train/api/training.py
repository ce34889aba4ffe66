"""Trains one run, from its settings or from its folder.

What needs torch is imported late, so that a mistake in the settings is reported at once.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from ivme_train.api.in_memory import Documents, stored_with_the_run, with_more_text
from ivme_train.api.overrides import Overrides, PathName, as_list, as_path
from ivme_train.config.composer import Composer, changed
from ivme_train.config.ignored import key_of
from ivme_train.config.run import LENGTHS, Config
from ivme_train.errors import InputError
from ivme_train.files import user_path
from ivme_train.reporting.terminal import Terminal
from ivme_train.runs.folder import RunFolder, split_checkpoint
from ivme_train.runs.records import Record, Summary
from ivme_train.runs.sweep_index import is_sweep
from ivme_train.runtime.launch import is_leader
from ivme_train.runtime.streams import open_closed_streams
from ivme_train.targets import require_trust

SAMPLE_TOKENS = 60  # of the sample that closes a run
SCHEDULE_KEYS = {*LENGTHS, "decay_frac", "warmup"}
Callback = Callable[[Record], object]


def train(
    overrides: Overrides = (),
    callback: Callback | None = None,
    quiet: bool = False,
    *,
    data: Documents | None = None,
    val_data: Documents | None = None,
    config_dir: PathName | None = None,
    config_name: str | None = None,
    started: float | None = None,
) -> Summary:
    """Train one run, as `ivme-train KEY=VALUE ...` does, and return its summary.

    A run that diverged or was stopped returns too, with that `status`.

    Args:
        overrides: A list of KEY=VALUE strings, or a dict with dotted or nested keys.
        callback: Is called with each record of the log as it is written.
        quiet: Print nothing.
        data: The text, in place of data.path: strings, conversations, dicts or a
            `datasets.Dataset`. The run's folder keeps a copy, so `resume` needs nothing else.
        val_data: The same in place of data.val_path.
        config_dir: A folder of your own YAML files.
        config_name: A top-level file in that folder.
        started: The `time.monotonic()` from which `minutes` count. By default it is now.
    """
    started = time.monotonic() if started is None else started
    open_closed_streams()
    listed = as_list(overrides)
    _check_callback(callback)
    composer = Composer(config_dir, config_name)
    composed = composer.compose(listed)
    if composed.axes_in_file:
        raise InputError("This config describes a sweep (hydra.sweeper.params). Add -m to run it.")
    config = composed.config()
    with stored_with_the_run(config, data, val_data) as naming_the_text:
        if naming_the_text:
            config = composer.config([*listed, *naming_the_text])
        return _train_and_show(config, started, callback, quiet, resuming=False)


def resume(
    run: PathName,
    overrides: Overrides = (),
    callback: Callback | None = None,
    quiet: bool = False,
    *,
    data: Documents | None = None,
    finish: bool = False,
    trust: bool = False,
    started: float | None = None,
) -> Summary:
    """Continue or extend a run, or finish a sweep or a search, and return its summary.

    Args:
        run: The folder to continue. It holds all the settings.
        overrides: Changes to them, such as a greater `steps`.
        callback: Is called with each record of a run's log as it is written.
        quiet: Print nothing.
        data: More text, which joins the run's own. It takes the forms that `train` does.
        finish: Decay now, and end soon.
        trust: Import the model, optimizers and schedule that the saved settings name.
        started: The `time.monotonic()` from which `minutes` count. By default it is now.
    """
    from ivme_train.planning.lengths import finishing

    started = time.monotonic() if started is None else started
    open_closed_streams()
    changes = as_list(overrides)
    _check_callback(callback)
    path, step = split_checkpoint(user_path(as_path(run)))
    if finish and (is_sweep(path) or set(map(key_of, changes)) & SCHEDULE_KEYS):
        raise InputError("--finish sets the length and the decay of one run. Give it no others.")
    if is_sweep(path):
        from ivme_train.api.sweeps import resume_sweep

        if callback or data is not None:
            raise InputError("A sweep takes no callback or data. Resume one job's folder instead.")
        return resume_sweep(path, changes, trust, quiet)

    saved = RunFolder(path).spec()
    require_trust([saved], trust)
    notes = Terminal()
    if quiet or not is_leader():
        notes.silence()
    if step:
        notes.notice("A run resumes from its newest checkpoint. init_from= starts from any other.")
    config = finishing(saved, notes) if finish else saved.reopened()
    with with_more_text(changed(config, changes), data) as config:
        return _train_and_show(config, started, callback, quiet, resuming=True)


def _check_callback(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise InputError("callback must be a function. Pass text by name, as in data=texts.")


def _train_and_show(
    config: Config, started: float, callback: Callback | None, quiet: bool, resuming: bool
) -> Summary:
    """Launch the run with the live display, and close with its score and a sample."""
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
    if not is_leader():  # Under torchrun, only the first process shows anything.
        return {"status": "planned"} if config.dry_run else launch(config, RunListener(), options)
    display = Display(callback=callback)
    if quiet:
        display.silence()
    if config.dry_run:
        show_overview(display, preview(config, display, options))
        return {"status": "planned"}

    summary = launch(config, display, options)
    if quiet:
        return summary
    sample = None
    if display.run and summary["status"] == "done":
        sample = ""
        if not display.run.data.has_chats:
            with using_threads(display.run.spec.threads):
                trained = open_trained(summary["out"], display, step="best")
                sampling = Sampling(SAMPLE_TOKENS, seed=0)
                sample = "".join(stream_text(trained.model, trained.tokenizer, "", sampling))
    show_closing(display, summary, sample)
    return summary

"""Makes a folder ready for the start that was decided. It deletes nothing that it has not kept.

A kill at any point leaves a run that can resume.
"""

from __future__ import annotations

import dataclasses
import itertools
import shutil
from pathlib import Path

from ivme_train.config.run import RunSpec
from ivme_train.data.tokenize.tokenizer import SETTINGS_FILES, Tokenizer
from ivme_train.events import Listener
from ivme_train.files import (
    atomic,
    discard,
    file_sha256,
    link_or_copy,
    remove_partials,
)
from ivme_train.runs.checkpoint import WEIGHTS, Checkpoint, Inputs
from ivme_train.runs.folder import CONFIG, LOG, SUMMARY, TOKENIZER, RunFolder
from ivme_train.runs.history import carried_records, schedule_of
from ivme_train.runs.start import Origin, Start


def begin(
    start: Start, spec: RunSpec, inputs: Inputs, tokenizer: Tokenizer, listener: Listener
) -> None:
    folder, kept_step = RunFolder.of(spec), start.own.checkpoint.step if start.own else 0
    later = [step for step in folder.checkpoint_steps() if step > kept_step]
    _keep_model_so_far(folder, later, listener)
    repair(folder, spec, tokenizer, listener)
    (folder.path / SUMMARY).unlink(missing_ok=True)
    for step in later:
        discard(folder.checkpoint_path(step))
    folder.write_spec(spec)
    origin = start.trunk or start.own
    folder.log.replace(
        carried_records(origin.folder.log, origin.checkpoint, spec) if origin else []
    )
    if start.trunk:
        _branch(start.trunk, spec, inputs, listener)


def repair(folder: RunFolder, spec: RunSpec, tokenizer: Tokenizer, listener: Listener) -> None:
    """Writes again the small files that are missing or damaged."""
    for part in ("", "checkpoints", "earlier", "damaged"):
        remove_partials(folder.path / part)
    if not folder.written_spec():
        set_aside(folder.path / CONFIG, listener)
        folder.write_spec(spec)
    if not folder.read_tokenizer(tokenizer.sha256):
        for name in (TOKENIZER, *SETTINGS_FILES):
            set_aside(folder.path / name, listener)
        folder.write_tokenizer(tokenizer)
    if folder.log.is_damaged():
        set_aside(folder.log.path, listener)
        folder.log.replace(folder.log)
    if not folder.summary():
        set_aside(folder.path / SUMMARY, listener)


def set_aside(file: Path, listener: Listener) -> None:
    """Copies a file that is about to be replaced into damaged/."""
    if file.is_file() and file.stat().st_size:
        target = file.parent / "damaged" / f"{file_sha256(file)[:8]}-{file.name}"
        target.parent.mkdir(exist_ok=True)
        with atomic(target) as partial:
            shutil.copyfile(file, partial)
        listener.warning(f"{file} was damaged or changed. What it held is kept in {target}")


def _keep_model_so_far(folder: RunFolder, later: list[int], listener: Listener) -> None:
    """Copies the checkpoints that are about to go, with the log, into a run of their own."""
    newest = folder.newest_with_weights(Listener())
    kept: set[int] = set()
    if newest and (newest.step in later or folder.summary().get("status") == "done"):
        kept = {newest.step, *(step for step in later if step < newest.step)}
        kept.add(folder.best_validation(newest.step).get("step", newest.step))
        name = f"earlier/{newest.step}-steps-{newest.sha256[WEIGHTS][:8]}"
        there = RunFolder(folder.path / name)
        is_there = kept <= set(there.checkpoint_steps()) and there.newest_with_weights(Listener())
        target = there.path if is_there else _copy_run(folder, kept, name)
        listener.notice(f"The model so far is kept in {target}")
    if damaged := set(later) - kept:
        target = _copy_run(folder, damaged, f"damaged/{max(damaged)}-steps")
        listener.warning(f"The damaged checkpoints are set aside in {target}")


def _copy_run(folder: RunFolder, steps: set[int], name: str) -> Path:
    target = folder.path / name
    while target.exists():
        target = target.with_name(f"again-{target.name}")
    target.parent.mkdir(exist_ok=True)
    with atomic(target) as partial:
        (partial / "checkpoints").mkdir(parents=True)
        for file in (CONFIG, TOKENIZER, *SETTINGS_FILES, LOG, SUMMARY):
            if (folder.path / file).is_file():
                shutil.copyfile(folder.path / file, partial / file)
        for step in steps:
            source, copy = folder.checkpoint_path(step), RunFolder(partial).checkpoint_path(step)
            if source.is_dir():
                shutil.copytree(source, copy, copy_function=link_or_copy)
            else:
                link_or_copy(source, copy)
    return target


def _branch(trunk: Origin, spec: RunSpec, inputs: Inputs, listener: Listener) -> None:
    folder = RunFolder.of(spec)

    def adopt(checkpoint: Checkpoint) -> None:
        if not (path := folder.checkpoint_path(checkpoint.step)).exists():
            progress = dataclasses.replace(checkpoint.progress, inherited_steps=checkpoint.step)
            checkpoint.copy(path, spec=spec, progress=progress, inputs=inputs)

    decay_start = schedule_of(spec).decay_start
    if decay_start < trunk.checkpoint.step and (
        earlier := trunk.folder.newest_whole(listener, decay_start)
    ):
        adopt(earlier)
    best = trunk.folder.best_validation(trunk.checkpoint.step).get("step", 0)
    if best != trunk.checkpoint.step:
        for checkpoint in itertools.islice(trunk.folder.checkpoints(listener, (WEIGHTS,), best), 1):
            adopt(checkpoint)
    adopt(trunk.checkpoint)

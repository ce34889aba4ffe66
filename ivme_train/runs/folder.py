"""A run's folder, and the one object that reads and writes it.

    config.yaml       the resolved settings, which each checkpoint repeats
    tokenizer.json    the tokenizer, with tokenizer_settings.json if it has any settings
    held_out.json     the positions and hashes of the validation text
    metrics.jsonl     the log
    summary.json      the result, which is absent while the run is live
    code/             a copy of the user's own code, if the run names any
    checkpoints/      one folder for each saved step
    earlier/          models that a resume has replaced, each as a run of its own
    damaged/          checkpoints that failed their checksums

Every file is written under a temporary name and then renamed, so a kill never leaves half of one.
Everything is read as plain data, so opening a stranger's run executes nothing.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from ivme_train.config.checks import check
from ivme_train.config.data import DataConfig
from ivme_train.config.run import Config, RunSpec
from ivme_train.data.split.record import HeldOutRecord
from ivme_train.data.tokenize.tokenizer import Tokenizer, TokenizerSettings
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import (
    ABSENT,
    atomic,
    discard,
    link_or_copy,
    read_json,
    remove_partials,
    write_json,
    write_text,
)
from ivme_train.migrations import migrate, versioned
from ivme_train.migrations.held_out import recover_held_out
from ivme_train.migrations.runs import tokenizer_settings_file
from ivme_train.runs.checkpoint import (
    OPTIMIZER,
    STATE,
    WEIGHTS,
    Checkpoint,
    DamagedCheckpoint,
    Inputs,
    Progress,
)
from ivme_train.runs.log import Log
from ivme_train.runs.moving import relocated
from ivme_train.runs.own_code import COPY_FOLDER
from ivme_train.runs.records import Record, Summary, is_summary
from ivme_train.runtime.launch import program
from ivme_train.text import command_line

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "config.yaml"
TOKENIZER = "tokenizer.json"
HELD_OUT = "held_out.json"
LOG = "metrics.jsonl"
SUMMARY = "summary.json"

_CHECKPOINT_NAME = re.compile(r"step-(\d{8,})")
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class RunFolder:
    """The files of one run. Making this object touches nothing on disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = Log(path / LOG)

    @classmethod
    def of(cls, spec: RunSpec) -> RunFolder:
        """Return the folder that a spec writes to."""
        return cls(Path(spec.out))

    def exists(self) -> bool:
        """Return whether this folder holds a run, even one that has lost a file."""
        if (self.path / "checkpoints").is_dir():
            has_checkpoint = any(self.path.glob(f"checkpoints/step-*/{STATE}"))
            return has_checkpoint or (self.path / CONFIG).exists()
        return all((self.path / name).exists() for name in (CONFIG, TOKENIZER, LOG))

    @property
    def resume_command(self) -> str:
        """The command that resumes this run, quoted for a shell."""
        return f"{program()} resume {command_line(self.path)}"

    # The settings

    def spec(self) -> RunSpec:
        """Return the run's settings, and raise InputError if this folder has none."""
        spec = self.saved_spec()
        if spec:
            return spec
        if self.exists():
            raise InputError(
                f"{self.path / CONFIG} holds no settings, and the run has no checkpoint to take "
                "them from. Repeat the command that began the run, with another out=."
            )
        raise InputError(
            f"{self.path} is not a run: it needs {CONFIG} and checkpoints/. Check the path."
        )

    def saved_spec(self) -> RunSpec | None:
        """Return the settings in config.yaml, or else the newest checkpoint's, or else None."""
        if not self.exists():
            return None
        newest = self.newest_checkpoint()
        return self._read_config() or (newest.spec if newest else None)

    def _read_config(self) -> RunSpec | None:
        """Return the settings in config.yaml, or None if it is missing or is no config at all."""
        path = self.path / CONFIG
        try:
            stored = yaml.load(path.read_bytes(), _YAML_LOADER)
        except (*ABSENT, yaml.YAMLError):
            return None
        if not isinstance(stored, dict) or "model" not in stored:
            return None
        values = migrate("config", stored, path)
        try:
            return relocated(RunSpec.from_dict(values), self.path)
        except InputError as error:
            raise InputError(
                f"This ivme-train cannot use {path}: {error}\nIf a later release wrote the file, "
                "upgrade ivme-train. If it was edited, undo that."
            ) from error

    def write_spec(self, spec: RunSpec) -> None:
        """Write config.yaml. From then on the folder counts as a run."""
        (self.path / "checkpoints").mkdir(exist_ok=True)
        write_text(self.path / CONFIG, yaml.safe_dump(versioned({})) + config_yaml(spec))

    def write_code(self, sources: dict[str, str]) -> None:
        """Keep a copy of these source files, by their relative paths. It is never imported."""
        for name, text in sources.items():
            path = self.path / COPY_FOLDER / name
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, text)

    # The tokenizer

    def read_tokenizer(self, sha256: str | None) -> Tokenizer | None:
        """Return the run's tokenizer, or None if it is missing or its hash is not `sha256`."""
        path = tokenizer_settings_file(self.path)
        try:
            stored = migrate("tokenizer_settings", read_json(path), path)
            settings = check(TokenizerSettings, stored)
            tokenizer = Tokenizer((self.path / TOKENIZER).read_text("utf-8-sig"), settings)
            return tokenizer if sha256 in (None, tokenizer.sha256) else None
        except (*ABSENT, ValueError):
            return None

    def write_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Write tokenizer.json, and the tokenizer's settings if it has any."""
        write_text(self.path / TOKENIZER, tokenizer.json)
        path = tokenizer_settings_file(self.path)
        if tokenizer.settings != TokenizerSettings() or path.exists():
            write_json(path, dataclasses.asdict(tokenizer.settings))

    # The held-out text

    def held_out(self, data: DataConfig, listener: Listener) -> HeldOutRecord | None:
        """Return the record of the text that the run held out, or None if it has none.

        An earlier release wrote no record, so one is made from the text, which `data` locates.
        """
        path = self.path / HELD_OUT
        stored = migrate("held_out", read_json(path), path)
        if stored:
            return HeldOutRecord.from_json(stored)
        for checkpoint in self.checkpoints(Listener()):
            if checkpoint.from_earlier_release:
                tokenizer = self.read_tokenizer(checkpoint.inputs.tokenizer_sha256)
                if not tokenizer:
                    return None
                state = read_json(checkpoint.path / STATE)
                summary = read_json(self.path / SUMMARY)
                return recover_held_out(data, tokenizer, state, summary, listener)
        return None

    def write_held_out(self, record: HeldOutRecord) -> None:
        """Write held_out.json."""
        write_json(self.path / HELD_OUT, versioned(record.to_json()))

    # The result

    def summary(self) -> Summary:
        """Return the run's summary, which is empty while the run is live and after a kill."""
        path = self.path / SUMMARY
        summary = migrate("summary", read_json(path), path)
        return summary if is_summary(summary) else {}

    def write_summary(self, summary: Summary) -> None:
        """Write summary.json."""
        write_json(self.path / SUMMARY, summary)

    def is_finished(self) -> bool:
        """Return whether the run has diverged, or is done and still has its final weights."""
        summary = self.summary()
        if summary.get("status") != "done":
            return summary.get("status") == "diverged"
        newest = self.newest_with_weights(Listener())
        return newest is not None and newest.step == summary["steps"]

    def wall_seconds(self) -> float:
        """Return the seconds that earlier commands have spent on this run."""
        newest = self.newest_checkpoint()
        until_saved = newest.progress.wall_seconds if newest else 0
        return float(max(until_saved, self.summary().get("wall_seconds", 0)))

    def best_validation(self, latest: float = math.inf) -> Record:
        """Return the best validation record up to step `latest` whose weights are kept, or {}."""
        kept = {step for step in self.checkpoint_steps() if step <= latest}
        scored = [r for r in self.log.validations() if r["val_bpb"] and r["step"] in kept]
        return min(scored, key=lambda record: record["val_bpb"], default={})

    # The checkpoints

    def checkpoint_path(self, step: int) -> Path:
        """Return the folder of a step's checkpoint, whether or not it exists."""
        return self.path / "checkpoints" / f"step-{step:08d}"

    def checkpoint_steps(self) -> list[int]:
        """Return the steps that have a checkpoint, newest first."""
        names = (_CHECKPOINT_NAME.fullmatch(p.name) for p in self.path.glob("checkpoints/*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def checkpoints(
        self, listener: Listener, verify: tuple[str, ...] = (), latest: float | None = None
    ) -> Iterator[Checkpoint]:
        """Yield the checkpoints from step `latest` back that have the files in `verify` intact.

        A damaged one is reported to `listener` and passed over.
        """
        for step in self.checkpoint_steps():
            if latest is not None and step > latest:
                continue
            path = self.checkpoint_path(step)
            try:
                checkpoint = Checkpoint.open(path)
                if OPTIMIZER in verify and not checkpoint.is_resumable:
                    continue
                checkpoint.verify(verify)
            except DamagedCheckpoint as damage:
                listener.warning(f"Passing over the damaged checkpoint {path}: {damage}.")
                continue
            yield dataclasses.replace(checkpoint, spec=relocated(checkpoint.spec, self.path))

    def newest_checkpoint(self) -> Checkpoint | None:
        """Return the newest checkpoint whose state can be read. Its tensors are not checked."""
        return next(self.checkpoints(Listener()), None)

    def newest_with_weights(
        self, listener: Listener, latest: float | None = None
    ) -> Checkpoint | None:
        """Return the newest checkpoint up to step `latest` whose weights are intact."""
        return next(self.checkpoints(listener, (WEIGHTS,), latest), None)

    def newest_whole(self, listener: Listener, latest: float | None = None) -> Checkpoint | None:
        """Return the newest checkpoint up to step `latest` from which training can resume."""
        return next(self.checkpoints(listener, (WEIGHTS, OPTIMIZER), latest), None)

    def save_checkpoint(
        self,
        spec: RunSpec,
        progress: Progress,
        inputs: Inputs,
        processes: int,
        weights: dict[str, Tensor],
        optimizer: dict[str, Tensor] | None,
    ) -> None:
        """Save the checkpoint of `progress.step`. Without `optimizer` it holds only the weights."""
        self.log.sync()  # A checkpoint must never be ahead of the log.
        path = self.checkpoint_path(progress.step)
        Checkpoint(path, spec, progress, inputs, processes, {}).save(weights, optimizer)

    def adopt_checkpoint(self, checkpoint: Checkpoint, spec: RunSpec, inputs: Inputs) -> None:
        """Copy in the checkpoint of another run that took the same first steps as this one."""
        path = self.checkpoint_path(checkpoint.step)
        if not path.exists():
            progress = dataclasses.replace(checkpoint.progress, inherited_steps=checkpoint.step)
            checkpoint.copy(path, spec=spec, progress=progress, inputs=inputs)

    def prune(self, steps: Collection[int]) -> None:
        """Remove these checkpoints, except any in which someone has put a file of their own."""
        for step in sorted(steps, reverse=True):
            path = self.checkpoint_path(step)
            if set(os.listdir(path)) <= {WEIGHTS, OPTIMIZER, STATE, ".DS_Store"}:
                discard(path)

    # Going back

    def rewind(self, step: int, keep_model: bool, listener: Listener) -> None:
        """Take the summary and the checkpoints after `step` out of the run, and lose no model.

        The model so far is first copied to earlier/ if its checkpoint is among those, or if
        `keep_model` is set. A kill at any point leaves a run that resumes.
        """
        for part in ("", "checkpoints", "earlier"):
            remove_partials(self.path / part)
        later = [saved for saved in self.checkpoint_steps() if saved > step]
        newest = self.newest_with_weights(Listener())
        intact = [saved for saved in later if newest and saved <= newest.step]
        if newest and (intact or keep_model):
            listener.notice(f"The model so far is kept in {self._keep_as_earlier(newest, intact)}")
        (self.path / SUMMARY).unlink(missing_ok=True)
        for saved in later:
            path = self.checkpoint_path(saved)
            if saved in intact:
                discard(path)
            else:
                target = path.rename(_free_path(self.path / "damaged" / path.name))
                listener.warning(f"The damaged checkpoint is set aside in {target}")

    def _keep_as_earlier(self, newest: Checkpoint, steps: Collection[int]) -> Path:
        """Copy the run to earlier/, with these checkpoints, the newest and the best."""
        best_step = self.best_validation(newest.step).get("step", newest.step)
        kept = {*steps, newest.step, best_step}
        target = self.path / "earlier" / f"{newest.step}-steps-{newest.sha256[WEIGHTS][:8]}"
        there = RunFolder(target)
        if kept <= set(there.checkpoint_steps()) and there.newest_with_weights(Listener()):
            return target  # An earlier command got this far, and was then killed.
        target = _free_path(target)
        settings = tokenizer_settings_file(self.path).name
        with atomic(target) as partial:
            (partial / "checkpoints").mkdir(parents=True)
            for name in (CONFIG, TOKENIZER, settings, HELD_OUT, LOG, SUMMARY):
                if (self.path / name).is_file():
                    shutil.copyfile(self.path / name, partial / name)
            if (self.path / COPY_FOLDER).is_dir():
                shutil.copytree(self.path / COPY_FOLDER, partial / COPY_FOLDER)
            for step in kept:
                copy = RunFolder(partial).checkpoint_path(step)
                shutil.copytree(self.checkpoint_path(step), copy, copy_function=link_or_copy)
        return target

    def earlier_runs(self) -> list[RunFolder]:
        """Return the runs in earlier/, each of which holds a model that a resume replaced."""
        return [RunFolder(path) for path in sorted(self.path.glob("earlier/[!.]*"))]


def split_checkpoint(path: Path) -> tuple[Path, int | None]:
    """Split the path of a checkpoint into its run and its step. Any other path has no step."""
    name = _CHECKPOINT_NAME.fullmatch(path.name)
    if name and path.parent.name == "checkpoints":
        return path.parent.parent, int(name[1])
    return path, None


def config_yaml(config: Config) -> str:
    """Return a config as YAML. `auto` is left out unless it lists keys for model=auto."""
    values = {key: value for key, value in config.to_dict().items() if value or key != "auto"}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _free_path(path: Path) -> Path:
    """Return `path`, with a number added if it is taken, and make its parent folder."""
    path.parent.mkdir(exist_ok=True)
    numbered = (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))
    return next(free for free in itertools.chain([path], numbered) if not free.exists())

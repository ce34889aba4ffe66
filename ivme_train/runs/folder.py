"""A run's folder. Everything in it is read as plain data."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import yaml

from ivme_train.config.checks import check
from ivme_train.config.run import Config, RunSpec
from ivme_train.data.tokenize.tokenizer import SETTINGS_FILES, Tokenizer, TokenizerSettings
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import ABSENT, discard, read_json, write_json, write_text
from ivme_train.migrations import migrate, versioned
from ivme_train.runs.checkpoint import OPTIMIZER, STATE, WEIGHTS, Checkpoint, DamagedCheckpoint
from ivme_train.runs.log import Log
from ivme_train.runs.moving import relocated
from ivme_train.runs.records import Record, Summary, is_summary
from ivme_train.runtime.launch import program
from ivme_train.text import command_line

CONFIG, TOKENIZER, LOG, SUMMARY = "config.yaml", "tokenizer.json", "metrics.jsonl", "summary.json"
_CHECKPOINT_NAME = re.compile(r"step-(\d{8,})")
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = Log(path / LOG)

    @classmethod
    def of(cls, spec: RunSpec) -> RunFolder:
        return cls(Path(spec.out))

    def exists(self) -> bool:
        """Any one file may have been lost."""
        signs = [(self.path / name).exists() for name in (CONFIG, TOKENIZER, LOG)]
        if (self.path / "checkpoints").is_dir():
            return signs[0] or any(self.path.glob(f"checkpoints/step-*/{STATE}"))
        return all(signs)

    @property
    def resume_command(self) -> str:
        return f"{program()} resume {command_line(self.path)}"

    def written_spec(self) -> RunSpec | None:
        """Return the settings in config.yaml, or None if that is missing or holds no settings."""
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
                f"This ivme-train cannot use {path}: {error} If a later release wrote the file, "
                "upgrade ivme-train. If it was edited, undo that."
            ) from error

    def saved_spec(self) -> RunSpec | None:
        """Every checkpoint repeats config.yaml."""
        spec = self.written_spec() if self.exists() else None
        return spec or next((found.spec for found in self.checkpoints(Listener())), None)

    def spec(self) -> RunSpec:
        if spec := self.saved_spec():
            return spec
        if self.exists():
            raise InputError(
                f"{self.path / CONFIG} is damaged, and there is no checkpoint to restore it from. "
                "Repeat the command that began the run."
            )
        raise InputError(
            f"{self.path} is not a run: it needs {CONFIG} and checkpoints/. Check the path."
        )

    def write_spec(self, spec: RunSpec) -> None:
        (self.path / "checkpoints").mkdir(exist_ok=True)
        write_text(self.path / CONFIG, yaml.safe_dump(versioned({})) + config_yaml(spec))

    def read_tokenizer(self, sha256: str | None) -> Tokenizer | None:
        """Unless its files are missing, damaged or have another hash."""
        try:
            path = self._settings_file()
            settings = check(
                TokenizerSettings, migrate("tokenizer_settings", read_json(path), path)
            )
            tokenizer = Tokenizer((self.path / TOKENIZER).read_text("utf-8-sig"), settings)
            return tokenizer if tokenizer.sha256 == (sha256 or tokenizer.sha256) else None
        except (*ABSENT, ValueError):
            return None

    def write_tokenizer(self, tokenizer: Tokenizer) -> None:
        write_text(self.path / TOKENIZER, tokenizer.json)
        if tokenizer.settings != TokenizerSettings() or self._settings_file().exists():
            write_json(self._settings_file(), dataclasses.asdict(tokenizer.settings))

    def _settings_file(self) -> Path:
        paths = [self.path / name for name in SETTINGS_FILES]
        return next(filter(Path.exists, paths), paths[0])

    def summary(self) -> Summary:
        """Empty while the run is live, after a kill, and if it is damaged."""
        summary = migrate("summary", read_json(self.path / SUMMARY), self.path / SUMMARY)
        return summary if is_summary(summary) else {}

    def write_summary(self, summary: Summary) -> None:
        write_json(self.path / SUMMARY, summary)

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}"

    def checkpoint_steps(self) -> list[int]:
        """Newest first."""
        names = (_CHECKPOINT_NAME.fullmatch(p.name) for p in self.path.glob("checkpoints/*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def checkpoints(
        self, listener: Listener, verify: tuple[str, ...] = (), latest: int | None = None
    ) -> Iterator[Checkpoint]:
        """Newest first, from step `latest` back. Damaged ones are reported and passed over."""
        for step in self.checkpoint_steps():
            if latest is None or step <= latest:
                path = self.checkpoint_path(step)
                try:
                    checkpoint = Checkpoint.open(path)
                    if OPTIMIZER in verify and not checkpoint.is_resumable:
                        continue
                    checkpoint.verify(verify)
                except DamagedCheckpoint as damage:
                    listener.warning(f"Passing over the damaged checkpoint {path}: {damage}.")
                else:
                    yield dataclasses.replace(
                        checkpoint, spec=relocated(checkpoint.spec, self.path)
                    )

    def newest_with_weights(self, listener: Listener) -> Checkpoint | None:
        return next(self.checkpoints(listener, (WEIGHTS,)), None)

    def newest_whole(self, listener: Listener, latest: int | None = None) -> Checkpoint | None:
        return next(self.checkpoints(listener, (WEIGHTS, OPTIMIZER), latest), None)

    def best_validation(self, latest: float = math.inf) -> Record:
        """The best record up to that step whose weights are kept. Empty if there is none."""
        kept = {step for step in self.checkpoint_steps() if step <= latest}
        scored = (r for r in self.log.validations() if r["val_bpb"] and r["step"] in kept)
        return min(scored, key=lambda record: record["val_bpb"], default={})

    def wall_seconds(self) -> float:
        """What earlier commands have spent on this run."""
        newest = next(self.checkpoints(Listener()), None)
        saved = (newest.progress.wall_seconds, newest.progress.timed_seconds) if newest else ()
        return float(max([self.summary().get("wall_seconds", 0), *saved]))

    def is_finished(self) -> bool:
        """Divergence is a result too. A score whose model is gone is not."""
        summary = self.summary()
        if summary.get("status") != "done":
            return summary.get("status") == "diverged"
        newest = self.newest_with_weights(Listener())
        return newest is not None and newest.step == summary["steps"]

    def prune(self, steps: Collection[int]) -> None:
        """Removes superseded checkpoints, except one in which someone has put a file."""
        for path in map(self.checkpoint_path, sorted(steps, reverse=True)):
            if set(os.listdir(path)) <= {WEIGHTS, OPTIMIZER, STATE, ".DS_Store"}:
                discard(path)

    def earlier_runs(self) -> list[RunFolder]:
        return [RunFolder(path) for path in sorted(self.path.glob("earlier/[!.]*"))]


def split_checkpoint(path: Path) -> tuple[Path, int | None]:
    """A checkpoint's own folder as its run and its step. Any other path has no step."""
    name = _CHECKPOINT_NAME.fullmatch(path.name)
    return (
        (path.parent.parent, int(name[1]))
        if name and path.parent.name == "checkpoints"
        else (path, None)
    )


def config_yaml(config: Config) -> str:
    values = {key: value for key, value in config.to_dict().items() if value or key != "auto"}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)

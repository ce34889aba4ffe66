"""A checkpoint: two safetensors files and state.json, each under a checksum."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ivme_train.config.data import DataConfig
from ivme_train.config.run import RunSpec
from ivme_train.data.dataset import Dataset, joined_hash
from ivme_train.errors import InputError
from ivme_train.files import ABSENT, atomic, file_sha256, link_or_copy, read_json, sealed, unsealed
from ivme_train.migrations import check_version, migrate, versioned

if TYPE_CHECKING:
    from torch import Tensor

WEIGHTS, OPTIMIZER, STATE = "model.safetensors", "optimizer.safetensors", "state.json"


class DamagedCheckpoint(Exception):
    """A file is missing or has changed. One that merely cannot be read now raises OSError."""


@dataclass
class Progress:
    """All that a run remembers besides tensors. Training draws no random numbers after step 0."""

    step: int = 0
    skipped_steps: int = 0
    clipped_steps: int = 0
    strikes: float = 0.0  # recent bad steps, as training/health.py counts them
    first_loss: float | None = None
    first_weight_rms: dict[str, float] = field(default_factory=dict)
    timed_steps: int = 0
    timed_seconds: float = 0.0
    inherited_steps: int = 0  # taken over from another job of a sweep
    wall_seconds: float = 0.0  # over all commands
    minutes: float | None = None  # the length that was asked for
    loss_scale: float = 2.0**16  # for fp16
    parent_val_bpb: float | None = None  # of init_from's weights, before the first step


@dataclass(frozen=True)
class Inputs:
    """What a run learns from, known by content. Older checkpoints have only the fingerprint."""

    fingerprint: str  # of the tokens that come before the decay
    tokenizer_sha256: str | None = None
    parent_sha256: str | None = None  # of init_from's weights
    source_fingerprints: dict[str, str] | None = None
    has_chats: bool | None = None

    def changed_text(self, other: Inputs) -> tuple[str, str] | None:
        """The first two fingerprints that should be equal and are not."""
        ours, theirs = self.source_fingerprints or {}, other.source_fingerprints or {}
        pairs = [
            (self.fingerprint, other.fingerprint),
            *((ours[n], theirs[n]) for n in ours if n in theirs),
        ]
        return next((pair for pair in pairs if pair[0] != pair[1]), None)

    @classmethod
    def of(cls, data: Dataset, config: DataConfig, parent_sha256: str | None = None) -> Inputs:
        each = {name: source.facts["fingerprint"] for name, source in data.sources.items()}
        stable = joined_hash([each[name] for name in config.weights(decaying=False)])
        return cls(
            stable,
            data.tokenizer.sha256,
            parent_sha256,
            each if config.sources else None,
            data.has_chats,
        )

    def parent_differs(self, other: Inputs) -> bool:
        return len({self.parent_sha256, other.parent_sha256} - {None}) > 1


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    spec: RunSpec
    progress: Progress
    inputs: Inputs
    processes: int
    sha256: dict[str, str]
    from_earlier_release: bool = False

    @classmethod
    def open(cls, path: Path) -> Checkpoint:
        """Reads the state alone. `verify` checks the tensors."""
        stored = read_json(path / STATE)
        check_version(stored, path)  # A newer format may compute its checksum differently.
        state = migrate("checkpoint", unsealed(stored), path)
        if not state:
            raise DamagedCheckpoint(f"{STATE} is missing, or fails its checksum")
        try:
            spec, progress = RunSpec.from_dict(state["config"]), Progress(**state["progress"])
            inputs = Inputs(**{f.name: state.get(f.name) for f in dataclasses.fields(Inputs)})  # type: ignore[arg-type]
            hashes = {
                name: state["sha256"][name]
                for name in (WEIGHTS, OPTIMIZER)
                if name in state["sha256"]
            }
            is_earlier = state.get("from_earlier_release", False)
            return cls(path, spec, progress, inputs, state["processes"], hashes, is_earlier)
        except (InputError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is intact, but not as this ivme-train writes it ({error}). "
                "Upgrade ivme-train."
            ) from error

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def is_resumable(self) -> bool:
        """One that is kept only for its validation score has no optimizer's state."""
        return OPTIMIZER in self.sha256

    def verify(self, names: tuple[str, ...] = (WEIGHTS, OPTIMIZER)) -> None:
        for name in names:
            try:
                digest = file_sha256(self.path / name)
            except ABSENT as error:
                raise DamagedCheckpoint(f"{name} is missing") from error
            if digest != self.sha256.get(name):
                raise DamagedCheckpoint(f"{name} fails its checksum")

    def tensors(self, name: str) -> dict[str, Tensor]:
        from safetensors.torch import load

        # Cloning aligns the memory as a fresh run's is, and alignment can change the rounding.
        return {key: value.clone() for key, value in load((self.path / name).read_bytes()).items()}

    def save(self, weights: dict[str, Tensor], optimizer: dict[str, Tensor] | None) -> None:
        """Fills in `sha256` as it writes."""
        from safetensors.torch import save

        with atomic(self.path) as partial:
            partial.mkdir()
            for name, tensors in ((WEIGHTS, weights), (OPTIMIZER, optimizer)):
                if tensors is None:
                    continue
                content = save({key: value.detach().cpu() for key, value in tensors.items()})
                self.sha256[name] = hashlib.sha256(content).hexdigest()
                (partial / name).write_bytes(content)
                del content
            self._write_state(partial)

    def copy(self, path: Path, **changes: Any) -> None:
        with atomic(path) as partial:
            partial.mkdir()
            for name in self.sha256:
                link_or_copy(self.path / name, partial / name)
            dataclasses.replace(self, **changes)._write_state(partial)

    def _write_state(self, folder: Path) -> None:
        state = {
            "progress": dataclasses.asdict(self.progress),
            **dataclasses.asdict(self.inputs),
            "processes": self.processes,
            "sha256": self.sha256,
            "config": self.spec.to_dict(),
        }
        text = json.dumps(sealed(versioned(state)), indent=2, allow_nan=False)
        (folder / STATE).write_bytes(text.encode())

"""A checkpoint: a folder with the weights, the optimizers' state and state.json.

state.json holds the SHA-256 of the other two files and a checksum of its own, so a checkpoint that
was copied in part or has decayed on disk is never used.
"""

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
from ivme_train.data.shard_hashes import shard_hashes
from ivme_train.errors import InputError
from ivme_train.files import ABSENT, atomic, file_sha256, link_or_copy, read_json, sealed, unsealed
from ivme_train.migrations import check_version, migrate, versioned
from ivme_train.runs import own_code
from ivme_train.runs.own_code import CodeHashes

if TYPE_CHECKING:
    from torch import Tensor

WEIGHTS = "model.safetensors"
OPTIMIZER = "optimizer.safetensors"
STATE = "state.json"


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
    parent_text_val_bpb: float | None = None  # of a parent run on its own held-out text
    parent_val_bpb: float | None = None  # of init_from's weights, before the first step
    repeatable: bool = False  # whether a fresh run of the same config would take the same steps
    nfc_text: bool = False  # whether the run's reader brought all text to Unicode's NFC


@dataclass(frozen=True)
class Inputs:
    """The hashes of what a run learns from. None means unknown, or that there is none."""

    fingerprint: str  # of the tokens that come before the decay
    tokenizer_sha256: str | None = None
    parent_sha256: str | None = None  # of init_from's weights
    source_fingerprints: dict[str, str] | None = None
    has_chats: bool | None = None
    code_sha256: CodeHashes = field(default_factory=dict)  # of the user's own classes
    # For each source of ready-made tokens, the name and the hash of each file. The fingerprint
    # covers only a sample of their tokens.
    shard_sha256: dict[str, list[list[str]]] = field(default_factory=dict)
    val_digests: list[str] = field(default_factory=list)  # of each source's validation text
    train_tokens: int | None = None

    def grew_into(self, now: Inputs) -> bool:
        """Return whether `now` has more training text, and still all of this validation text."""
        if not (self.train_tokens and now.train_tokens and self.changed_text(now)):
            return False
        is_kept = set(self.val_digests) <= set(now.val_digests)
        return is_kept and now.train_tokens > self.train_tokens

    def changed_text(self, other: Inputs) -> tuple[str, str] | None:
        """Return the first pair of fingerprints that should be equal and are not, or None."""
        ours = self.source_fingerprints or {}
        theirs = other.source_fingerprints or {}
        pairs = [
            (self.fingerprint, other.fingerprint),
            *((ours[n], theirs[n]) for n in ours if n in theirs),
        ]
        return next((pair for pair in pairs if pair[0] != pair[1]), None)

    def changed_shard(self, now: Inputs) -> str | None:
        """Return the name of a token file that has changed or is gone. A renamed one has not."""
        for source, files in self.shard_sha256.items():
            if source in now.shard_sha256:
                present = now.shard_sha256[source]
            elif source == "":  # data.path may have become one source of a mixture.
                present = [file for files in now.shard_sha256.values() for file in files]
            else:
                continue
            hashes = {sha256 for _, sha256 in present}
            for name, sha256 in files:
                if sha256 not in hashes:
                    return name
        return None

    def changed_file(self, now: Inputs) -> str | None:
        """Return the name of a file of code or of tokens that has changed, or None."""
        return own_code.changed_file(self.code_sha256, now.code_sha256) or self.changed_shard(now)

    @classmethod
    def of(cls, data: Dataset, config: DataConfig, parent_sha256: str | None = None) -> Inputs:
        """Return the hashes of a prepared dataset."""
        each = {name: source.facts.fingerprint for name, source in data.sources.items()}
        stable = joined_hash([each[name] for name in config.weights(decaying=False)])
        return cls(
            stable,
            data.tokenizer.sha256,
            parent_sha256,
            each if config.sources else None,
            data.has_chats,
            shard_sha256={
                name: shard_hashes(source) for name, source in data.sources.items() if source.shards
            },
            val_digests=sorted(source.facts.val_digest for source in data.sources.values()),
            train_tokens=data.facts.train_tokens,
        )

    def parent_differs(self, other: Inputs) -> bool:
        """Return whether both name the weights of a parent, and those are not the same."""
        return len({self.parent_sha256, other.parent_sha256} - {None}) > 1


@dataclass(frozen=True)
class Checkpoint:
    """A saved step of a run. Its tensors stay on disk until `tensors` is called."""

    path: Path
    spec: RunSpec
    progress: Progress
    inputs: Inputs
    processes: int
    sha256: dict[str, str]  # of each file of tensors, by its name
    from_earlier_release: bool = False

    @classmethod
    def open(cls, path: Path) -> Checkpoint:
        """Read a checkpoint's state.json. The tensors are checked by `verify`."""
        stored = read_json(path / STATE)
        check_version(stored, path)  # A newer format may compute its checksum differently.
        state = migrate("checkpoint", unsealed(stored), path)
        if not state:
            raise DamagedCheckpoint(f"{STATE} is missing, or fails its checksum")
        try:
            hashes = state["sha256"]
            input_keys = [each.name for each in dataclasses.fields(Inputs)]
            return cls(
                path=path,
                spec=RunSpec.from_dict(state["config"]),
                progress=Progress(**state["progress"]),
                inputs=Inputs(**{key: state[key] for key in input_keys if key in state}),
                processes=state["processes"],
                sha256={name: hashes[name] for name in (WEIGHTS, OPTIMIZER) if name in hashes},
                from_earlier_release=state.get("from_earlier_release", False),
            )
        except (InputError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is intact, but not as this ivme-train writes it ({error}). "
                "Upgrade ivme-train."
            ) from error

    @property
    def step(self) -> int:
        """The number of steps that were done when it was saved."""
        return self.progress.step

    @property
    def is_resumable(self) -> bool:
        """Whether it has the optimizers' state, which one kept for its score alone does not."""
        return OPTIMIZER in self.sha256

    def verify(self, names: tuple[str, ...] = (WEIGHTS, OPTIMIZER)) -> None:
        """Raise DamagedCheckpoint unless each of these files matches its checksum."""
        for name in names:
            try:
                digest = file_sha256(self.path / name)
            except ABSENT as error:
                raise DamagedCheckpoint(f"{name} is missing") from error
            if digest != self.sha256.get(name):
                raise DamagedCheckpoint(f"{name} fails its checksum")

    def tensors(self, name: str) -> dict[str, Tensor]:
        """Load the tensors of WEIGHTS or OPTIMIZER onto the CPU."""
        from safetensors.torch import load

        # Cloning aligns the memory as a fresh run's is, and alignment can change the rounding.
        return {key: value.clone() for key, value in load((self.path / name).read_bytes()).items()}

    def save(self, weights: dict[str, Tensor], optimizer: dict[str, Tensor] | None) -> None:
        """Write the checkpoint atomically, and fill in `sha256` on the way."""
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
        """Copy the checkpoint to `path`, with new values for some of its fields."""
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

"""Where a run starts. Nothing here writes: runs/begin.py acts on the answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ivme_train.config.identity import THE_RUN, differences, listed
from ivme_train.config.roles import Role
from ivme_train.config.run import RunSpec
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.runs.checkpoint import Checkpoint, Inputs
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import latest_usable_step, rounding_changes


@dataclass(frozen=True)
class Origin:
    checkpoint: Checkpoint
    folder: RunFolder


@dataclass(frozen=True)
class Start:
    kind: Literal["done", "fresh", "resumed", "branched"]
    own: Origin | None = None  # how far the folder's own history still holds
    trunk: Origin | None = None

    @property
    def checkpoint(self) -> Checkpoint | None:
        origin = self.trunk or self.own
        return origin.checkpoint if origin else None

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def decide(
    folder: RunFolder,
    spec: RunSpec,
    read_inputs: Callable[[], Inputs],
    listener: Listener,
    resuming: bool = False,
    trunks: Sequence[RunFolder] = (),
) -> Start:
    """Refuses to mix two runs, or finds the latest checkpoint that serves this one.

    Only a resume may change the rates. Reading the inputs can be slow, so it comes after the
    settings are checked, and a finished run can be resumed without them.
    """
    saved, whole = folder.saved_spec(), folder.newest_whole(listener)
    trained = folder.newest_with_weights(Listener())
    if saved:
        _refuse_other_settings(folder, saved, spec, (Role.DEFINES,) if resuming else THE_RUN)
    if saved and trained:  # config.yaml may have been edited since
        _refuse_other_settings(folder, trained.spec, spec, (Role.DEFINES,))
        if latest_usable_step(trained.spec, saved) < trained.step:
            saved = trained.spec

    summary, own = folder.summary(), None
    if saved and whole:
        own = Origin(whole, folder)
        is_done = summary.get("status") == "done" and summary["steps"] == whole.step
        if is_done and not differences(saved, spec, Role.RATES):
            if not resuming or saved.data.sources.keys() != spec.data.sources.keys():
                refuse_other_inputs(whole, spec, read_inputs())
            return Start("done", own)
        if whole.step > (limit := latest_usable_step(saved, spec)):
            earlier = folder.newest_whole(listener, limit)
            own = Origin(earlier, folder) if earlier else None

    inputs = read_inputs()
    if trained:
        refuse_other_inputs(trained, spec, inputs)
    if trunk := _best_trunk(trunks, spec, inputs, own.checkpoint.step if own else 0, listener):
        return Start("branched", own, trunk)
    return Start("resumed", own) if own else Start("fresh")


def _refuse_other_settings(
    folder: RunFolder, old: RunSpec, new: RunSpec, fixed: tuple[Role, ...]
) -> None:
    if changed := differences(old, new, *fixed):
        advice = "Choose another out=, or restore these settings."
        if not differences(old, new, Role.DEFINES):
            advice = f"Choose another out=, or reshape the run: {folder.resume_command} KEY=VALUE"
        raise InputError(
            f"{folder.path} holds a run with other settings:{listed(changed)}\n{advice}"
        )


def refuse_other_inputs(checkpoint: Checkpoint, spec: RunSpec, now: Inputs) -> None:
    then = checkpoint.inputs
    if pair := then.changed_text(now):
        moved = listed(differences(checkpoint.spec, spec, Role.LOCATION))
        raise InputError(
            f"The data has changed since this run began: its fingerprint was "
            f"{pair[0][:12]} and is now {pair[1][:12]}.{moved}\n"
            "Restore the text, point data.path at the original, or choose another out=."
            + (" A source that joins for the decay needs weight:0." if spec.data.sources else "")
        )
    if then.parent_differs(now):
        raise InputError(
            f"The weights of init_from={spec.init_from} have changed since this run began. "
            f"Choose another out=, or go on without them: {RunFolder.of(spec).resume_command}"
        )


def _best_trunk(
    trunks: Sequence[RunFolder], spec: RunSpec, inputs: Inputs, beyond: int, listener: Listener
) -> Origin | None:
    """The latest checkpoint of another run that this run would have written too."""
    best = None
    for trunk in trunks:
        if not (theirs := trunk.saved_spec()):
            continue
        limit = latest_usable_step(theirs, spec)
        if not any(beyond < step <= limit for step in trunk.checkpoint_steps()):
            continue
        found = trunk.newest_whole(listener, limit)
        if (
            found is not None
            and found.step > beyond
            and not found.inputs.changed_text(inputs)
            and found.inputs.tokenizer_sha256 in (None, inputs.tokenizer_sha256)
            and found.inputs.parent_sha256 == inputs.parent_sha256
            and not differences(found.spec, spec, Role.DEFINES)
            and not rounding_changes(found, spec, 1)
        ):
            best, beyond = Origin(found, trunk), found.step
    return best

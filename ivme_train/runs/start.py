"""Where a run starts: `decide` refuses or finds the checkpoint. Only `begin` writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ivme_train.config.identity import differences, listed
from ivme_train.config.roles import Role
from ivme_train.config.run import RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.runs import own_code
from ivme_train.runs.checkpoint import Checkpoint, Inputs
from ivme_train.runs.folder import TOKENIZER, RunFolder
from ivme_train.runs.history import (
    carried_records,
    latest_usable_step,
    rounding_changes,
    schedule_of,
)


@dataclass(frozen=True)
class Origin:
    """A checkpoint to go on from, and the run that it belongs to."""

    checkpoint: Checkpoint
    folder: RunFolder


@dataclass(frozen=True)
class Start:
    """The point from which a command trains."""

    kind: Literal["done", "fresh", "resumed", "branched"]
    own: Origin | None = None  # The last of the folder's own checkpoints that still serves.
    trunk: Origin | None = None  # A later checkpoint of another run, which a branch starts from.
    has_more_text: bool = False  # than the checkpoint was trained on

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint to load, or None for a fresh start."""
        origin = self.trunk or self.own
        return origin.checkpoint if origin else None

    @property
    def step(self) -> int:
        """The number of steps that are done already."""
        return self.checkpoint.step if self.checkpoint else 0


def decide(
    folder: RunFolder,
    spec: RunSpec,
    inputs: Inputs,
    listener: Listener,
    trunks: Sequence[RunFolder] = (),
    resuming: bool = False,
) -> Start:
    """Find the latest checkpoint that serves `spec`, or refuse to mix two runs. Nothing is written.

    `spec` has been compared with config.yaml already. `trunks` are other runs, which may have taken
    the same first steps. A resume that names other files or another length may bring more text.
    """
    saved = folder.saved_spec()
    resumable = folder.newest_whole(listener)
    trained = folder.newest_with_weights(Listener())
    has_more_text = False
    if saved and trained:  # config.yaml may have been edited since the checkpoint was saved.
        refuse_other_settings(folder, trained.spec, spec, (Role.DEFINES,))
        asks_for_more = resuming and bool(
            differences(trained.spec, spec, Role.LOCATION, Role.RATES)
        )
        has_more_text = asks_for_more and trained.inputs.grew_into(inputs)
        refuse_other_inputs(trained, spec, inputs, has_more_text)
        if latest_usable_step(trained.spec, saved) < trained.step:
            saved = trained.spec
        if has_more_text:  # The steps so far stand, although their batches were others.
            saved = RunSpec.of(saved, data=spec.data)

    own = None
    if saved and resumable:
        if is_done(folder, resumable) and not differences(saved, spec, Role.RATES):
            if has_more_text:
                raise InputError(
                    "The run is done, so it needs a greater length to train on the new text. "
                    f"Add steps={2 * resumable.step}."
                )
            return Start("done", Origin(resumable, folder))
        limit = latest_usable_step(saved, spec)
        usable = resumable if resumable.step <= limit else folder.newest_whole(listener, limit)
        own = Origin(usable, folder) if usable else None

    trunk = _best_trunk(trunks, spec, inputs, own.checkpoint.step if own else 0, listener)
    if trunk:
        return Start("branched", own, trunk)
    return Start("resumed", own, has_more_text=has_more_text) if own else Start("fresh")


def begin(start: Start, spec: RunSpec, inputs: Inputs, data: Dataset, listener: Listener) -> None:
    """Take the run's folder to the start that `decide` found, so that training can go on."""
    folder = RunFolder.of(spec)
    if start.checkpoint and start.checkpoint.from_earlier_release:
        listener.notice(
            "An earlier release began this run. It goes on with its weights, its optimizer state "
            "and its held-out text, but may no longer match that release bit for bit."
        )
    if not folder.exists():
        folder.write_spec(spec)  # This comes first, so that a kill leaves a run to resume.
    if not folder.read_tokenizer(data.tokenizer.sha256):
        if folder.checkpoint_steps():
            listener.warning(f"{folder.path / TOKENIZER} was missing or altered, and is restored.")
        folder.write_tokenizer(data.tokenizer)

    summary = folder.summary()
    is_extended = summary.get("status") == "done" and summary["steps"] != spec.steps
    folder.rewind(start.own.checkpoint.step if start.own else 0, is_extended, listener)
    folder.write_held_out(data.held_out)
    for target in own_code.own_targets(spec):
        folder.write_code(own_code.source_files(target))
    folder.write_spec(spec)
    origin = start.trunk or start.own
    records = carried_records(origin.folder.log, origin.checkpoint, spec) if origin else []
    folder.log.replace(records)
    if start.trunk:
        for checkpoint in _inherited_checkpoints(start.trunk, spec, listener):
            folder.adopt_checkpoint(checkpoint, spec, inputs)


def refuse_other_inputs(
    checkpoint: Checkpoint, spec: RunSpec, now: Inputs, has_more_text: bool = False
) -> None:
    """Raise InputError if the text or the parent's weights differ from the checkpoint's."""
    shard = checkpoint.inputs.changed_shard(now)
    if shard:
        raise InputError(
            f"The token file {shard} has changed or is gone since this run began. Restore it, "
            "point data.path at the original, or choose another out=."
        )
    changed = checkpoint.inputs.changed_text(now)
    if changed and not has_more_text:
        before, after = changed
        moved = listed(differences(checkpoint.spec, spec, Role.LOCATION))
        raise InputError(
            f"The data has changed since this run began: its fingerprint was "
            f"{before[:12]} and is now {after[:12]}.{moved}\n"
            "Restore the text, point data.path at the original, or choose another out=."
            f" To add text, keep all of the old, and give {RunFolder.of(spec).resume_command} "
            "a greater length."
        )
    if checkpoint.inputs.parent_differs(now):
        raise InputError(
            f"The weights of init_from={spec.init_from} have changed since this run began. "
            f"Choose another out=, or go on without them: {RunFolder.of(spec).resume_command}"
        )


def is_done(folder: RunFolder, newest: Checkpoint) -> bool:
    """Return whether the run has ended at this checkpoint, and its model can be opened.

    A run that has lost its summary or its tokenizer resumes at its last step, which writes them.
    """
    summary = folder.summary()
    has_ended = summary.get("status") == "done" and summary["steps"] == newest.step
    return has_ended and folder.read_tokenizer(newest.inputs.tokenizer_sha256) is not None


def refuse_other_settings(
    folder: RunFolder, old: RunSpec, new: RunSpec, fixed: tuple[Role, ...]
) -> None:
    """Raise InputError if a key with one of the `fixed` roles differs."""
    changed = differences(old, new, *fixed)
    if not changed:
        return
    advice = "Choose another out=, or restore these settings."
    if not differences(old, new, Role.DEFINES):
        advice = f"Choose another out=, or reshape the run: {folder.resume_command} KEY=VALUE"
    raise InputError(f"{folder.path} holds a run with other settings:{listed(changed)}\n{advice}")


def _best_trunk(
    trunks: Sequence[RunFolder], spec: RunSpec, inputs: Inputs, beyond: int, listener: Listener
) -> Origin | None:
    """Return the latest checkpoint after step `beyond` that this run would have written too."""
    best = None
    for trunk in trunks:
        trunk_spec = trunk.saved_spec()
        if not trunk_spec:
            continue
        limit = latest_usable_step(trunk_spec, spec)
        if not any(beyond < step <= limit for step in trunk.checkpoint_steps()):
            continue
        found = trunk.newest_whole(listener, limit)
        if (
            found is not None
            and found.step > beyond
            and not found.inputs.changed_text(inputs)
            and not found.inputs.changed_file(inputs)
            and found.inputs.tokenizer_sha256 in (None, inputs.tokenizer_sha256)
            and found.inputs.parent_sha256 == inputs.parent_sha256
            and not differences(found.spec, spec, Role.DEFINES)
            and not rounding_changes(found, spec, 1)
        ):
            best = Origin(found, trunk)
            beyond = found.step
    return best


def _inherited_checkpoints(trunk: Origin, spec: RunSpec, listener: Listener) -> list[Checkpoint]:
    """Return the checkpoints that the branch would have kept, had it taken those steps itself.

    They are the one at the start of its decay, the best one, and last the one that it starts from.
    """
    step = trunk.checkpoint.step
    found = []
    decay_start = schedule_of(spec).decay_start
    if decay_start < step:
        found.append(trunk.folder.newest_whole(listener, decay_start))
    best_step = trunk.folder.best_validation(step).get("step", 0)
    if best_step != step:
        found.append(trunk.folder.newest_with_weights(listener, best_step))
    return [*filter(None, found), trunk.checkpoint]

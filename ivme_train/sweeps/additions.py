"""Checks the jobs that a command adds to a sweep.

Their scores must compare with the earlier ones, so the common settings, the text and the parent
model may not change.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from pathlib import Path

from ivme_train.config.identity import THE_RUN, differences, listed, settings, varying_keys
from ivme_train.config.ignored import key_of
from ivme_train.config.roles import Role
from ivme_train.config.run import LENGTHS, Config
from ivme_train.errors import InputError
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.sweep_index import SavedJob
from ivme_train.sweeps.jobs import Job, swept_keys

INPUT_KEYS = ("data.", "tokenizer.", "model.vocab_size", "init_from")


def refuse_other_settings(path: Path, jobs: Sequence[Job], saved: Sequence[SavedJob]) -> None:
    """Raise if the new jobs differ from the saved ones in a setting that is not swept."""
    begun = [old for old in saved if old.config and old.folder.exists()]
    configs = [old.config for old in begun if old.config]
    if not configs:
        return
    new = jobs[0].request
    swept = swept_keys(jobs, begun) | set(varying_keys(configs)) | set(new.config.auto or ())
    if swept & set(LENGTHS) or new.config.minutes:  # Every length is saved as steps.
        swept |= set(LENGTHS)
        if new.config.warmup is None:
            swept.add("warmup")

    def common(overrides: list[str]) -> set[str]:
        return {o for o in overrides if key_of(o) not in (*swept, "out", "dry_run")}

    # A new option of a swept group, such as optim, brings settings of its own.
    sweeps_a_group = not swept <= set(new.config.flat)
    if sweeps_a_group and common(begun[0].overrides) == common(new.overrides):
        return
    changes = differences(configs[0], jobs[0].spec, *THE_RUN).items()
    changed = {key: pair for key, pair in changes if key not in swept}
    if changed:
        raise InputError(
            f"{path} holds a sweep with other settings:{listed(changed)}\n"
            "Choose another out=, or sweep over the old and the new value."
        )


def refuse_other_inputs(path: Path, jobs: Sequence[Job], saved: Sequence[SavedJob]) -> None:
    """Raise if the text or the parent's weights have changed since a saved job was trained."""
    swept = swept_keys(jobs, saved)

    def input_settings(config: Config) -> Hashable:
        values = settings(config, Role.DEFINES, also=swept).items()
        inputs = (item for item in values if item[0].startswith(INPUT_KEYS))
        return tuple(item for item in inputs if not item[0].endswith(".decay_weight"))

    distinct = {input_settings(job.spec): job for job in jobs}
    now = {key: job.run.inputs for key, job in distinct.items()}
    code = {name: files for job in jobs for name, files in job.run.inputs.code_sha256.items()}
    for old in saved:
        inputs = now.get(input_settings(old.config)) if old.config else None
        if inputs and old.config and old.inputs:
            file = old.inputs.changed_file(dataclasses.replace(inputs, code_sha256=code))
            if file:
                raise InputError(
                    f"{file} has changed since {old.folder.path} was trained with it. "
                    "Restore it, or choose another out=."
                )
            if inputs.changed_text(old.inputs):
                raise InputError(
                    f"The data's fingerprint has changed since {old.folder.path} was trained. "
                    "Restore the text, or choose another out=."
                )
            if old.inputs.parent_differs(inputs):
                raise InputError(
                    f"The weights of init_from={old.config.init_from} have changed since "
                    f"{old.folder.path} was trained. Choose another out=, or finish the "
                    f"sweep with the earlier weights: {RunFolder(path).resume_command}"
                )


def runtime_changes(finished: Sequence[Job]) -> str:
    """Describe the runtime settings that this command asks for and its finished jobs lacked."""
    changes = set()
    for job in finished:
        changed = differences(job.folder.spec(), job.request.config, Role.RUNTIME)
        for key, (old, new) in changed.items():
            if new not in ("auto", None):
                changes.add(f"{key} {old} -> {new}")
    return ", ".join(sorted(changes))

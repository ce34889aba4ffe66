"""A sweep's folder accumulates jobs. This says which may join it, and keeps sweep.json."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ivme_train.config.identity import THE_RUN, differences, listed, settings, varying_keys
from ivme_train.config.ignored import key_of
from ivme_train.config.roles import Role
from ivme_train.config.run import LENGTHS, Config
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import read_json, write_json
from ivme_train.planning.jobs import Earlier, Job, swept_keys
from ivme_train.runs.begin import set_aside
from ivme_train.runs.checkpoint import Inputs
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.sweep_index import SWEEP_FILE, Listed, is_intact, read_jobs, with_all_values

INPUT_KEYS = ("data.", "tokenizer.", "model.vocab_size", "init_from")


def read_earlier(path: Path) -> list[Earlier]:
    earlier = []
    for job in read_jobs(path):
        folder = RunFolder(path / job.dir)
        newest, summary = next(folder.checkpoints(Listener()), None), folder.summary()
        inputs = newest.inputs if newest else None
        if config := job.settings(path):
            if summary and not (inputs or config.data.sources):
                inputs = Inputs(summary["data"]["fingerprint"])
            earlier.append(Earlier(job, config, inputs))
    return earlier


def refuse_other_settings(path: Path, jobs: Sequence[Job], earlier: Sequence[Earlier]) -> None:
    """Values may be added to a sweep, but what its jobs have in common may not change."""
    if not (begun := [old for old in earlier if RunFolder(path / old.listed.dir).exists()]):
        return
    old, new = begun[0], jobs[0].request
    swept = swept_keys(jobs, begun) | set(varying_keys([old.config for old in begun]))
    if swept & set(LENGTHS) or new.config.minutes:  # which end as plain steps
        swept |= {*LENGTHS, *["warmup"] * (new.config.warmup is None)}
    swept |= set(new.config.auto or ())

    def common(overrides: list[str]) -> set[str]:
        return {o for o in overrides if key_of(o) not in (*swept, "out", "dry_run")}

    # A new option of a swept group, such as optim, brings settings of its own.
    sweeps_a_group = not swept <= set(new.config.flat)
    if sweeps_a_group and common(old.listed.overrides) == common(new.overrides):
        return
    changes = differences(old.config, jobs[0].spec, *THE_RUN).items()
    if changed := {key: pair for key, pair in changes if key not in swept}:
        raise InputError(
            f"{path} holds a sweep with other settings:{listed(changed)}\n"
            "Choose another out=, or sweep over the old and the new value."
        )


def refuse_other_inputs(path: Path, jobs: Sequence[Job], earlier: Sequence[Earlier]) -> None:
    swept = swept_keys(jobs, earlier)

    def named(config: Config) -> Hashable:
        values = settings(config, Role.DEFINES, also=swept).items()
        inputs = (item for item in values if item[0].startswith(INPUT_KEYS))
        return tuple(item for item in inputs if not item[0].endswith(".decay_weight"))

    alike = {named(job.spec): job for job in jobs}
    now = {key: job.run.inputs() for key, job in alike.items()}
    for old in earlier:
        if old.inputs and (inputs := now.get(named(old.config))):
            if inputs.changed_text(old.inputs):
                raise InputError(
                    f"The data's fingerprint has changed since {path / old.listed.dir} was "
                    "trained. Restore the text, or choose another out=."
                )
            if old.inputs.parent_differs(inputs):
                raise InputError(
                    f"The weights of init_from={old.config.init_from} have changed since "
                    f"{path / old.listed.dir} was trained. Choose another out=, or finish the "
                    f"sweep with the earlier weights: {RunFolder(path).resume_command}"
                )


def rounded_differently(finished: Sequence[Job]) -> str:
    """The runtime settings that this command asks for and its finished jobs did not have."""
    changes = {
        f"{key} {old} -> {new}"
        for job in finished
        for key, (old, new) in differences(
            job.folder.spec(), job.request.config, Role.RUNTIME
        ).items()
        if new not in ("auto", None)
    }
    return ", ".join(sorted(changes))


def write_index(
    path: Path, jobs: Sequence[Job], errors: Mapping[Path, str], listener: Listener
) -> None:
    """Lists this command's jobs after those of earlier commands."""
    asked = [
        Listed(
            dir=job.folder.path.relative_to(path).as_posix(),
            overrides=job.request.overrides,
            values=job.request.values,
            steps_requested=None if job.spec.minutes else job.spec.steps,
            config=job.config.to_dict(),
            error=errors.get(job.folder.path),
        )
        for job in jobs
    ]
    before = read_jobs(path)
    place = {job.dir: number for number, job in enumerate(before)}
    others = place.keys() - {job.dir for job in asked}
    entries = [*(job for job in before if job.dir in others), *asked]
    entries.sort(key=lambda job: place.get(job.dir, len(before)))
    for entry in entries:
        _add_outcome(entry, RunFolder(path / entry.dir))
    if not is_intact(path):
        set_aside(path / SWEEP_FILE, listener)
    index = {
        "steps_requested": sum(entry.steps_requested or 0 for entry in entries),
        "steps_computed": sum({entry.dir: entry.steps_computed for entry in entries}.values()),
        "jobs": [dict(entry) for entry in with_all_values(path, entries)],
    }
    add_to_index(path, index)


def add_to_index(path: Path, fields: dict[str, Any]) -> None:
    write_json(path / SWEEP_FILE, read_json(path / SWEEP_FILE) | fields)


def _add_outcome(entry: Listed, folder: RunFolder) -> None:
    summary = folder.summary()
    entry.status = summary.get("status", "stopped" if folder.exists() else "pending")
    if entry.status in ("done", "diverged"):
        entry.config, entry.error = None, None
    elif entry.error:
        entry.status = "failed"
    entry.error = entry.error or summary.get("error")
    entry.val_bpb, entry.weights_sha256 = summary.get("val_bpb"), summary.get("weights_sha256")
    entry.steps_computed = summary.get("steps", 0) - summary.get("inherited_steps", 0)
    if not entry.steps_requested and (spec := folder.saved_spec()) and not spec.minutes:
        entry.steps_requested = spec.steps

"""The fields that readers rely on in a run's log records and in its summary.

A run may come from anyone, so each record is checked. One that does not fit counts as missing.
"""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ValidationError

Record = dict[str, Any]
Summary = dict[str, Any]


class Form(BaseModel, strict=True, allow_inf_nan=False, defer_build=True):
    """The base of the forms. A value may have more fields than its form names."""

    @classmethod
    def fits(cls, value: object) -> bool:
        """Return whether a value has this form."""
        try:
            cls.model_validate(value)
        except ValidationError:
            return False
        return True


class GroupForm(Form):
    """The statistics of one parameter group in a training record."""

    optimizer: str
    lr: float | None
    grad_norm: float | None
    weight_rms: float | None
    update_rms: float | None
    update_ratio: float | None
    orthogonality_error: float | None = None


class TrainingForm(Form):
    """The record of a training step."""

    step: int
    phase: Literal["warmup", "stable", "decay"]
    loss: float | None
    grad_norm: float | None
    tokens_per_s: float
    groups: dict[str, GroupForm]
    layers: dict[str, GroupForm] = {}


class SourceForm(Form):
    """The score on one source of a mixture."""

    val_loss: float | None
    val_bpb: float | None
    epochs: float


class ValidationForm(Form):
    """The record of a validation."""

    step: int
    val_loss: float | None
    val_bpb: float | None
    sources: dict[str, SourceForm] = {}


class SampleForm(Form):
    """One prompt of `watch`, and the model's continuation."""

    prompt: str
    text: str


class WatchForm(Form):
    """The record of the samples and benchmark scores of `watch`."""

    step: int
    samples: list[SampleForm]
    tasks: dict[str, dict[str, float]]


class DataForm(Form):
    """The part of a summary that describes the text."""

    fingerprint: str
    val_bytes: int = 0


class HardwareForm(Form):
    """The part of a summary that describes the machine."""

    threads: int


class BlocksForm(Form):
    """A validation's loss and size for each block of the text."""

    nats: list[float | None]
    bytes: list[float]


class SummaryForm(Form):
    """A run's summary.json."""

    status: Literal["done", "stopped", "diverged", "failed"]
    steps: int
    val_loss: float | None
    val_bpb: float | None
    weights_sha256: str | None
    skipped_steps: int
    inherited_steps: int
    wall_seconds: float = 0
    train_seconds: float = 0
    sources: dict[str, SourceForm] = {}
    val_blocks: BlocksForm | None = None
    data: DataForm
    hardware: HardwareForm


def is_validation(record: Record) -> bool:
    """Return whether a record is that of a validation."""
    return "val_loss" in record


def is_watched(record: Record) -> bool:
    """Return whether a record holds the samples and benchmark scores of `watch`."""
    return "samples" in record


def is_record(value: object) -> bool:
    """Return whether a value is one of the three kinds of record."""
    if not isinstance(value, dict):
        return False
    if is_validation(value):
        return ValidationForm.fits(value)
    return (WatchForm if is_watched(value) else TrainingForm).fits(value)


def is_summary(value: Summary) -> bool:
    """Return whether a value is a summary. A finished run has scores if it had text to score."""
    if not SummaryForm.fits(value):
        return False
    is_scored = value["status"] == "done" and value["data"].get("val_bytes") != 0
    return not is_scored or None not in (value["val_loss"], value["val_bpb"])

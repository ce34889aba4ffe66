"""The forms of a run's log records and of its summary. What does not fit counts as missing."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ValidationError

Record = dict[str, Any]
Summary = dict[str, Any]


class Form(BaseModel, strict=True, allow_inf_nan=False, defer_build=True):
    """Names what readers rely on. Further fields pass."""

    @classmethod
    def fits(cls, value: object) -> bool:
        try:
            cls.model_validate(value)
        except ValidationError:
            return False
        return True


class GroupForm(Form):
    optimizer: str
    lr: float | None
    grad_norm: float | None
    weight_rms: float | None
    update_rms: float | None
    update_ratio: float | None
    orthogonality_error: float | None = None


class TrainingForm(Form):
    step: int
    phase: Literal["warmup", "stable", "decay"]
    loss: float | None
    grad_norm: float | None
    tokens_per_s: float
    groups: dict[str, GroupForm]
    layers: dict[str, GroupForm] = {}


class SourceForm(Form):
    val_loss: float | None
    val_bpb: float | None
    epochs: float


class ValidationForm(Form):
    step: int
    val_loss: float | None
    val_bpb: float | None
    sources: dict[str, SourceForm] = {}


class SampleForm(Form):
    prompt: str
    text: str


class WatchForm(Form):
    step: int
    samples: list[SampleForm]
    tasks: dict[str, dict[str, float]]


class DataForm(Form):
    fingerprint: str
    val_bytes: int = 0


class HardwareForm(Form):
    threads: int


class SummaryForm(Form):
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
    data: DataForm
    hardware: HardwareForm


def is_validation(record: Record) -> bool:
    return "val_loss" in record


def is_watched(record: Record) -> bool:
    """It holds the samples and benchmark scores of `watch`."""
    return "samples" in record


def is_record(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    if is_validation(value):
        return ValidationForm.fits(value)
    return (WatchForm if is_watched(value) else TrainingForm).fits(value)


def is_summary(value: Summary) -> bool:
    scored = value.get("status") != "done" or None not in map(value.get, ("val_loss", "val_bpb"))
    return scored and SummaryForm.fits(value)

"""Hints from a finished run's statistics. docs/benchmarks.md has the measurement behind each."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import median

from ivme_train.config.run import RunSpec
from ivme_train.runs.records import Record

# The hints were measured on short runs from random weights, and are given only for such runs.
MEASURED_STEPS = range(50, 5001)
STARVED_SHARE = 0.5


def rate_warnings(spec: RunSpec) -> list[str]:
    """Return what is known to be wrong with a run's rates before it trains."""
    is_muons_scale = spec.optim.main == "muon" and spec.optim.muon.scale == "shape"
    if spec.init_from and spec.lr * spec.lr_scale >= (0.01 if is_muons_scale else 2e-3):
        return [
            f"lr={spec.lr:g} suits random weights, and may undo what the model from init_from has "
            "learned. recipe=finetune has rates for this."
        ]
    if is_muons_scale and not spec.init_from and _starves_the_embedding(spec):
        return [
            f"adamw_lr={spec.adamw_lr:g} starves the embedding in a run this short. "
            "Try adamw_lr=3e-3, or optim=muon_tuned."
        ]
    return []


def _starves_the_embedding(spec: RunSpec) -> bool:
    """Return whether a short run gives the embedding a rate far below Muon's."""
    rule = spec.optim.groups.get("embedding")
    if not rule or rule.optimizer != "adamw":
        return False
    is_short = spec.steps < MEASURED_STEPS.stop if spec.steps else (spec.minutes or 0) <= 60
    return is_short and 0 < spec.peak_rate(rule) < min(3e-3, spec.lr * spec.lr_scale / 10)


def advice(spec: RunSpec, log: Iterable[Record]) -> list[str]:
    if spec.init_from or spec.steps not in MEASURED_STEPS:
        return []
    hints = []
    shares = [share for record in log if (share := _embedding_pace(record)) is not None]
    if (
        shares
        and median(shares) < STARVED_SHARE
        and 0 < (spec.adamw_lr or 0) * spec.lr_scale < 3e-3
    ):
        hints.append(
            f"The embedding looks starved: its updates were {median(shares):.0%} the size of the "
            "Muon groups'. Try adamw_lr=3e-3, or let ivme-train tune find the rates."
        )
    return hints


def _embedding_pace(record: Record) -> float | None:
    """The size of the embedding's update, as a share of the Muon groups'."""
    groups = record.get("groups", {})
    embedding = groups.get("embedding", {})
    body = [
        g["update_rms"] for g in groups.values() if g["optimizer"] == "muon" and g["update_rms"]
    ]
    if body and embedding.get("optimizer") == "adamw" and embedding["update_rms"]:
        return float(embedding["update_rms"] / median(body))
    return None

"""Decides when a run has diverged, and why. It sees every step, so `log_every` has no say."""

from __future__ import annotations

import math

import numpy as np

from ivme_train.data.dataset import Dataset
from ivme_train.runs.checkpoint import Progress
from ivme_train.training.trainer import Trainer

STRIKES_TO_DIVERGE = 20
# A healthy group's weights move by about this much, however small they were at the start.
USUAL_RMS = 0.1
BLOWN_UP = 10  # as `_growth` measures it


def _untrained_loss(progress: Progress, vocab_size: int) -> float:
    return max(math.log(vocab_size), progress.first_loss or 0)


def note_step(progress: Progress, loss: float, skipped: bool, vocab_size: int) -> None:
    """A good step takes back half a strike, so a spike is forgiven and steady failure is not."""
    if skipped:
        progress.skipped_steps += 1
    elif progress.first_loss is None:
        progress.first_loss = loss
    bad = skipped or loss > 1.2 * _untrained_loss(progress, vocab_size)
    progress.strikes = progress.strikes + 1 if bad else max(0.0, progress.strikes - 0.5)


def has_diverged(progress: Progress) -> bool:
    return progress.strikes >= STRIKES_TO_DIVERGE


def ended_badly(val_loss: float | None, progress: Progress, trainer: Trainer) -> bool:
    """Catches a run that died too late, or was too short, to earn its strikes."""
    if val_loss is None or progress.skipped_steps > progress.step / 2:
        return True
    vocab_size = trainer.spec.model.vocab_size
    if max(_growth(progress, trainer).values()) > BLOWN_UP:
        return val_loss > _unigram_loss(trainer.data)  # the head alone can learn that much
    repeats_text = max(trainer.loader.mixture.epochs(progress.step).values()) > 1
    has_memorised = repeats_text and not progress.strikes
    return val_loss > 1.05 * _untrained_loss(progress, vocab_size) and not has_memorised


def _unigram_loss(data: Dataset) -> float:
    """Of a model that knows only how common each token is, from the start of each source."""
    ids = np.concatenate([source.tokens("train")[: 2**20] for source in data.sources.values()])
    counts = np.unique(ids[ids >= 0], return_counts=True)[1]
    shares = counts / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def _growth(progress: Progress, trainer: Trainer) -> dict[str, float]:
    """Of each trained group's weights. Tables start at 0, so it is no plain ratio."""
    growth = {}
    for group, rms in trainer.weight_rms().items():
        if (first := progress.first_weight_rms.get(group)) is not None:
            growth[group] = abs(rms - first) / max(first, USUAL_RMS) if rms < math.inf else math.inf
    return growth


def diagnosis(progress: Progress, trainer: Trainer) -> tuple[str, str]:
    """The group to blame, and a message that names the setting to lower."""
    spec, growth = trainer.spec, _growth(progress, trainer)
    group = max(growth, key=lambda name: (growth[name], spec.peak_rates[name]))
    rule, rms = spec.optim.groups[group], trainer.weight_rms()[group]
    change = "overflowed"
    if math.isfinite(rms):
        change = f"went from an RMS of {progress.first_weight_rms[group]:.2g} to {rms:.2g}"
    factors = {f"optim.groups.{group}.lr_scale": rule.lr_scale, "lr_scale": spec.lr_scale}
    keys = [spec.rate_key(rule), *(key for key, factor in factors.items() if factor > 1)]
    settings = " or ".join(f"{key} (now {spec.flat[key]:g})" for key in keys)
    return group, (
        f"The run diverged by step {progress.step:,}. The weights of group '{group}' {change}. "
        f"Lower {settings}, or raise warmup."
    )

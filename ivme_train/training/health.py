"""Decides when a run has diverged, and why. It sees every step, so `log_every` has no say."""

from __future__ import annotations

import math

import numpy as np

from ivme_train.config.run import RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.events import Listener
from ivme_train.optim import statistics
from ivme_train.optim.groups import Group
from ivme_train.runs.checkpoint import Progress
from ivme_train.runs.records import Summary

STRIKES_TO_DIVERGE = 20
# A healthy group's weights move by about this much, however small they were at the start.
USUAL_RMS = 0.1
BLOWN_UP = 10  # as `_growth` measures it
UNIGRAM_TOKENS = 2**20  # that are counted from the start of each source


def weight_rms(groups: list[Group]) -> dict[str, float]:
    """Return the root mean square of each group's weights."""
    return statistics.weight_rms(groups, next(iter(groups[0].parameters.values())).device)


def note_start(progress: Progress, groups: list[Group]) -> None:
    """Remember the size of the trained weights before the run's first step."""
    if not progress.first_weight_rms:
        trained = [group.name for group in groups if group.rule.optimizer != "frozen"]
        rms = weight_rms(groups)
        progress.first_weight_rms = {name: rms[name] for name in trained}


def note_step(progress: Progress, loss: float, skipped: bool, vocab_size: int) -> None:
    """Count a strike for a step that was skipped or did worse than an untrained model.

    A good step takes back half a strike, so a spike is forgiven and steady failure is not.
    """
    if skipped:
        progress.skipped_steps += 1
    elif progress.first_loss is None:
        progress.first_loss = loss
    is_bad = skipped or loss > 1.2 * _untrained_loss(progress, vocab_size)
    progress.strikes = progress.strikes + 1 if is_bad else max(0.0, progress.strikes - 0.5)


def note_loss_scale(progress: Progress, scale: float, listener: Listener) -> None:
    """Remember fp16's loss scale after a step, and warn when it has fallen as far as it can."""
    if scale == 1 and progress.loss_scale > 1:
        listener.warning(
            "The fp16 loss scale has fallen to 1, so small gradients are being lost. "
            "Lower lr, or resume with precision=fp32."
        )
    progress.loss_scale = scale


def has_diverged(progress: Progress) -> bool:
    """Return whether the run has had too many bad steps to go on."""
    return progress.strikes >= STRIKES_TO_DIVERGE


def ended_badly(
    val_loss: float | None,
    progress: Progress,
    groups: list[Group],
    data: Dataset,
    last_loss: float,
    vocab_size: int,
) -> bool:
    """Return whether a run diverged too late, or was too short, to earn its strikes.

    `last_loss` is that of its last step.
    """
    if val_loss is None or progress.skipped_steps > progress.step / 2:
        return True
    if max(_growth(progress, groups).values()) > BLOWN_UP:
        return val_loss > _unigram_loss(data)  # the head alone can learn that much
    # A model that still does well on its training text has memorised it, or the texts are unlike.
    untrained = _untrained_loss(progress, vocab_size)
    trains_badly = progress.strikes > 0 or last_loss > untrained
    return trains_badly and val_loss > 1.05 * untrained


def diagnosis(progress: Progress, groups: list[Group], spec: RunSpec) -> Summary:
    """Return a diverged run's status, the group to blame, and a message that says what to lower."""
    growth = _growth(progress, groups)
    group = max(growth, key=lambda name: (growth[name], spec.peak_rates[name]))
    rule, rms = spec.optim.groups[group], weight_rms(groups)[group]
    change = "overflowed"
    if math.isfinite(rms):
        change = f"went from an RMS of {progress.first_weight_rms[group]:.2g} to {rms:.2g}"
    factors = {f"optim.groups.{group}.lr_scale": rule.lr_scale, "lr_scale": spec.lr_scale}
    keys = [spec.rate_key(rule), *(key for key, factor in factors.items() if factor > 1)]
    settings = " or ".join(f"{key} (now {spec.flat[key]:g})" for key in keys)
    message = (
        f"The run diverged by step {progress.step:,}. The weights of group '{group}' {change}. "
        f"Lower {settings}, or raise warmup."
    )
    return {"status": "diverged", "diverged_group": group, "error": message}


def _untrained_loss(progress: Progress, vocab_size: int) -> float:
    return max(math.log(vocab_size), progress.first_loss or 0)


def _unigram_loss(data: Dataset) -> float:
    """Return the loss of a model that knows only how common each token is."""
    scored = []
    for source in data.sources.values():
        ids, loss_mask = source.tokens("train")[:UNIGRAM_TOKENS], source.loss_mask("train")
        scored.append(ids[loss_mask[:UNIGRAM_TOKENS].astype(bool)] if loss_mask else ids)
    counts = np.unique(np.concatenate(scored), return_counts=True)[1]
    shares = counts / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def _growth(progress: Progress, groups: list[Group]) -> dict[str, float]:
    """Return how far the size of each trained group's weights has moved, beside its first size."""
    growth = {}
    for group, rms in weight_rms(groups).items():
        if group in progress.first_weight_rms:
            first = progress.first_weight_rms[group]
            change = abs(rms - first) if math.isfinite(rms) else math.inf
            growth[group] = change / max(first, USUAL_RMS)
    return growth

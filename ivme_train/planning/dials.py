"""The settings that a search turns: the scale of each, and how its best value moves with length."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from ivme_train.config.checks import Momentum
from ivme_train.config.identity import THE_RUN, declared_type, role
from ivme_train.config.ignored import ignored_overrides
from ivme_train.config.run import LENGTHS, Config
from ivme_train.errors import InputError, suggest

# The best value goes as the run's length to this power. For momentum it is 1 - momentum that does.
# AdamW's is from arXiv:2409.19913, and docs/tuning.md has the runs behind the others.
ADAMW_HORIZON, MUON_HORIZON = -0.3, -0.1
HORIZONS = {"momentum": -0.3, "decay_frac": 0.3, "weight_decay": -0.5, "warmup": 1.0}
# In fewer steps than this, the embedding must hurry away from its start, and its power is steeper.
HURRIED_STEPS, HURRIED_HORIZON = 400, -0.6
SMALLEST_FROM_ZERO = 0.02


@dataclass(frozen=True)
class Dial:
    """Position 0 is the run's own value, and each notch is a fixed factor."""

    key: str
    start: float
    horizon: float
    is_rate: bool = False
    is_whole: bool = False
    is_momentum: bool = False
    hurried_share: float = 0  # the share of the run that HURRIED_STEPS are

    def value(self, position: float, share: float = 1) -> float:
        """For a run that has this share of the full length."""
        notch = 3 if self.is_rate or self.key.endswith("weight_decay") else 2
        factor: float = notch**position * share**self.horizon
        if share < self.hurried_share:
            factor *= (share / min(1, self.hurried_share)) ** HURRIED_HORIZON
        if factor == 1:
            return self.start
        if self.is_momentum:
            return max(0.0, round(1 - _rounded((1 - self.start) * factor), 6))
        if self.start:
            value = self.start * factor
        else:
            value = max(0, notch**position - 1) * share**self.horizon
            value *= 1 if self.is_whole else SMALLEST_FROM_ZERO
        if self.is_whole:
            return round(value)
        return min(1.0, _rounded(value)) if self.key == "decay_frac" else _rounded(value)


def values_at(dials: Sequence[Dial], position: Sequence[float], share: float) -> dict[str, float]:
    """Muon's steps all have one size, so momentum only lines them up, and the best rate goes as
    the root of 1 - momentum. Turning both keeps the search in that valley."""
    notches = {dial.key: at for dial, at in zip(dials, position, strict=True)}
    if "lr" in notches:
        notches["lr"] += notches.get("optim.muon.momentum", 0) * math.log(2**0.5, 3)
    return {dial.key: dial.value(notches[dial.key], share) for dial in dials}


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def default_keys(config: Config, repeats_text: bool) -> list[str]:
    """Those that gain most come first. Short trials cannot see what weight decay does for a
    text that the whole run repeats."""
    decay = [] if repeats_text else [f"optim.{config.optim.main}.weight_decay"]
    custom = [f"optim.custom.{name}.lr" for name in config.optim.custom]
    keys = [
        "adamw_lr",
        *custom,
        "lr",
        "optim.muon.momentum",
        *["decay_frac"] * (not config.schedule.custom),
        *decay,
    ]
    return [key for key in keys if not ignored_overrides(config, [key])]


def dials(config: Config, keys: Sequence[str], steps: float) -> list[Dial]:
    numeric = {
        key: value
        for key, value in config.flat.items()
        if type(value) in (int, float) and role(key) in THE_RUN and key not in (*LENGTHS, "seed")
    }
    for key in keys:
        if key not in config.flat:
            raise InputError(f"--over names the unknown key {key}. {suggest(key, numeric)}")
        if key not in numeric:
            raise InputError(
                f"--over cannot tune {key}={config.flat[key]}. It takes settings of the model or "
                "the optimizer that have a number to start from. Sweep any other with -m."
            )
        for sentence in ignored_overrides(config, [key]):
            raise InputError(f"{sentence} Remove it from --over.")
    return [_dial(config, key, steps) for key in dict.fromkeys(keys)]


def _dial(config: Config, key: str, steps: float) -> Dial:
    name, start = key.rpartition(".")[2], config.flat[key]
    if name in ("lr", "adamw_lr", "lr_scale"):
        is_muons = key in ("lr", "lr_scale") and config.optim.main == "muon"
        horizon = MUON_HORIZON if is_muons else ADAMW_HORIZON
        hurried_share = HURRIED_STEPS / steps if key == "adamw_lr" else 0
        return Dial(key, start, horizon, is_rate=True, hurried_share=hurried_share)
    is_momentum = Momentum in (declared_type(key), *get_args(declared_type(key)))
    return Dial(key, start, HORIZONS.get(name, 0), False, isinstance(start, int), is_momentum)

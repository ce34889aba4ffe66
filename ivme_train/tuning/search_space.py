"""The hyperparameters that `tune` searches, and how the best value of each depends on length."""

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

# The best value is proportional to the run's length raised to these exponents. For a momentum,
# that holds for 1 - momentum. AdamW's is from arXiv:2409.19913, and docs/sweeps.md has the rest.
ADAMW_EXPONENT, MUON_EXPONENT = -0.3, -0.1
EXPONENTS = {"momentum": -0.3, "decay_frac": 0.3, "weight_decay": -0.5, "warmup": 1.0}
# In a very short run the embedding has few steps to leave its initial values, so adamw_lr must
# rise faster. Below this many steps, this is added to its exponent.
SHORT_RUN_STEPS, SHORT_RUN_EXPONENT = 400, -0.6
# A setting that starts at zero cannot be multiplied, so it grows in multiples of this.
UNIT_FROM_ZERO = 0.02


@dataclass(frozen=True)
class Hyperparameter:
    """A setting that is searched on a logarithmic scale, whose position 0 is the run's value."""

    key: str
    start: float
    exponent: float  # The best value goes with this power of the run's length.
    is_rate: bool = False
    is_integer: bool = False
    is_momentum: bool = False
    short_run_share: float = 0  # SHORT_RUN_STEPS as a share of the run, where that applies

    def value(self, position: float, share: float = 1) -> float:
        """Return the value at `position`, for a run that has this share of the full length."""
        base = 3 if self.is_rate or self.key.endswith("weight_decay") else 2
        factor: float = base**position * share**self.exponent
        if share < self.short_run_share:
            factor *= (share / min(1, self.short_run_share)) ** SHORT_RUN_EXPONENT
        if factor == 1:
            return self.start
        if self.is_momentum:
            return max(0.0, round(1 - _rounded((1 - self.start) * factor), 6))
        if self.start:
            value = self.start * factor
        else:
            value = max(0, base**position - 1) * share**self.exponent
            value *= 1 if self.is_integer else UNIT_FROM_ZERO
        if self.is_integer:
            return round(value)
        return min(1.0, _rounded(value)) if self.key == "decay_frac" else _rounded(value)


def values_at(
    space: Sequence[Hyperparameter], point: Sequence[float], share: float
) -> dict[str, float]:
    """Return each key's value at `point`, for a run that has this share of the full length.

    Muon's best rate is proportional to sqrt(1 - momentum), so it moves with the momentum: every
    Muon update has the same size, and more momentum only makes successive updates more alike.
    """
    positions = {parameter.key: at for parameter, at in zip(space, point, strict=True)}
    if "lr" in positions:
        positions["lr"] += positions.get("optim.muon.momentum", 0) * math.log(2**0.5, 3)
    return {parameter.key: parameter.value(positions[parameter.key], share) for parameter in space}


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def default_keys(config: Config, repeats_text: bool) -> list[str]:
    """Return the keys that are searched without --over, with those that gain most first."""
    keys = ["adamw_lr", *(f"optim.custom.{name}.lr" for name in config.optim.custom)]
    keys += ["lr", "optim.muon.momentum"]
    if config.decay_frac and not config.schedule.custom:  # A constant rate stays constant.
        keys.append("decay_frac")
    if not repeats_text:  # A short trial cannot show what weight decay does for repeated text.
        keys.append(f"optim.{config.optim.main}.weight_decay")
    return [key for key in keys if not ignored_overrides(config, [key])]


def search_space(config: Config, keys: Sequence[str], steps: float) -> list[Hyperparameter]:
    """Return a hyperparameter for each key, and refuse a key that cannot be tuned."""
    numeric = {
        key: value
        for key, value in config.flat.items()
        if type(value) in (int, float) and role(key) in THE_RUN and key not in (*LENGTHS, "seed")
    }
    for key in keys:
        if key not in config.flat:
            advice = suggest(
                key, numeric, "Name settings that are numbers, as in --over lr,warmup."
            )
            raise InputError(f"--over names the unknown key {key}. {advice}")
        if key not in numeric:
            raise InputError(
                f"--over cannot tune {key}={config.flat[key]}. It takes settings of the model or "
                "the optimizer that have a number to start from. Sweep any other with -m."
            )
        if sentences := ignored_overrides(config, [key]):
            raise InputError(f"{sentences[0]} Remove it from --over.")
    return [_hyperparameter(config, key, steps) for key in dict.fromkeys(keys)]


def _hyperparameter(config: Config, key: str, steps: float) -> Hyperparameter:
    name, start = key.rpartition(".")[2], config.flat[key]
    if name in ("lr", "adamw_lr", "lr_scale"):
        is_muon_rate = key in ("lr", "lr_scale") and config.optim.main == "muon"
        return Hyperparameter(
            key,
            start,
            MUON_EXPONENT if is_muon_rate else ADAMW_EXPONENT,
            is_rate=True,
            short_run_share=SHORT_RUN_STEPS / steps if key == "adamw_lr" else 0,
        )
    return Hyperparameter(
        key,
        start,
        EXPONENTS.get(name, 0),
        is_integer=isinstance(start, int),
        is_momentum=Momentum in (declared_type(key), *get_args(declared_type(key))),
    )

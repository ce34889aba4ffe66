"""The `repeats` section. conf/config.yaml has the meaning of each key."""

from __future__ import annotations

from dataclasses import dataclass

from ivme_train.config.checks import Fraction, NonNegative, Section


@dataclass(frozen=True)
class RepeatsConfig(Section):
    """The regularisation that is added as the text is repeated, at its strength after 8 epochs."""

    dropout: Fraction = 0.0
    body_decay: NonNegative = 0.0
    table_decay: NonNegative = 0.0

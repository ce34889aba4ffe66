"""What a setting means for a run's identity. Each field declares it once, in its annotation."""

from __future__ import annotations

import enum


class Role(enum.Enum):
    """How a change of a setting affects a run. A field that declares no role has DEFINES."""

    DEFINES = "changes what is learned"
    RATES = "reaches the weights only through each step's rate and batch"
    RUNTIME = "changes the rounding, not the mathematics"
    LOCATION = "says where the text is, which is known by its fingerprint and so may move"
    FREE = "never changes the weights"

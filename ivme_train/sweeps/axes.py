"""Tells apart the kinds of swept keys: rates, sizes of the model, and lengths of the run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ivme_train.config.run import LENGTHS
from ivme_train.runs.ranking import Row

SIZES = ("layers", "width", "heads", "kv_heads", "head_size", "ffn")

Values = dict[str, Any]


def is_rate(key: str) -> bool:
    """Return whether a key is a learning rate, or multiplies one."""
    return key.rpartition(".")[2] in ("lr", "adamw_lr", "lr_scale")


def is_size(key: str) -> bool:
    """Return whether a key sets the size of the model."""
    return key == "model" or key.removeprefix("model.") in SIZES


def is_length(key: str) -> bool:
    """Return whether a key sets the length of the run."""
    return key in LENGTHS


def is_number(value: Any) -> bool:
    """Return whether a setting's value is a number. True and false are not."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def grouped(rows: list[Row], ignored: Callable[[str], bool]) -> list[list[Row]]:
    """Group the rows that differ only in ignored keys, and keep their order within each group."""
    groups = defaultdict(list)
    for row in rows:
        kept = (item for item in row.values.items() if item[0] != "run" and not ignored(item[0]))
        groups[tuple(kept)].append(row)
    return list(groups.values())

"""Expands the overrides of a sweep into the overrides of each job.

Hydra's own expansion changes values. It keeps only the last of two mappings for one key, adds up a
range in binary floating point, and moves a range's ends to sort it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override

from ivme_train.errors import InputError

MAX_JOBS = 10_000
TOO_MANY_JOBS = f"This sweep has more than {MAX_JOBS:,} jobs. Sweep fewer values."


def sweep_parser(loader: ConfigLoader) -> OverridesParser:
    """Return Hydra's parser for overrides, with a range() that is exact in decimal."""
    parser = OverridesParser.create(config_loader=loader)
    parser.functions.functions["range"] = _exact_range
    return parser


def _exact_range(start: float, stop: float | None = None, step: float = 1) -> ChoiceSweep:
    """List a range's values, so that sort() and shuffle() can only change their order."""
    if stop is None:
        start, stop = 0, start
    if step == 0:
        raise ValueError("the step of a range cannot be 0")
    number = int if all(isinstance(value, int) for value in (start, stop, step)) else float
    first, end, stride = (Fraction(str(value)) for value in (start, stop, step))
    count = min(math.ceil((end - first) / stride), MAX_JOBS + 1)
    return ChoiceSweep(list=[number(first + index * stride) for index in range(count)])


def columns_of(overrides: Sequence[Override]) -> list[list[str]]:
    """Return, for each override that has an effect, its alternatives as KEY=VALUE.

    The jobs are the product of these columns. As in a single run, a later value replaces an earlier
    one for the same key, and a later mapping is merged into it.
    """
    columns: list[tuple[str, list[str]]] = []
    for override in overrides:
        key = override.get_key_element()
        values = _values(override)
        if not any(value.startswith("{") for value in values):
            columns = [column for column in columns if column[0] != key]
        columns.append((key, [f"{key}={value}" for value in values]))
    if math.prod(len(lines) for _, lines in columns) > MAX_JOBS:
        raise InputError(TOO_MANY_JOBS)
    return [lines for _, lines in columns]


def _values(override: Override) -> list[str]:
    """Return the override's one value, or the values that it sweeps, in Hydra's syntax."""
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if not override.is_discrete_sweep():
        raise InputError(f"{override.input_line} is not a list of values. Use A,B or range().")
    if override.key_or_group in ("out", "dry_run"):
        raise InputError(f"{override.key_or_group} belongs to the whole sweep. Give it one value.")
    values = list(override.sweep_string_iterator())
    if not values:
        raise InputError(f"{override.input_line} has no values. A range stops before its end.")
    return values


def shown_value(override: Override) -> Any:
    """Return the value as a leaderboard shows it: a list or a mapping becomes text."""
    value = override.value()
    return override.get_value_element_as_str() if isinstance(value, list | dict) else value

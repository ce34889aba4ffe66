"""What a ranking does and does not show: ties, edges of the range, and unequal terms."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ivme_train.config.run import LENGTHS
from ivme_train.reporting.advice import advice
from ivme_train.runs.ranking import Row, is_tie, seed_noise

TIES_NAMED = 3


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def saw_unequal_text(rows: list[Row]) -> bool:
    seen = [tokens for row in rows if row.scores and (tokens := row.entries[0].tokens)]
    return bool(seen) and max(seen) > 1.02 * min(seen)


def findings(rows: list[Row]) -> Iterator[str]:
    """For rows that were scored on one text, best first."""
    best, noise = rows[0].entries[0], seed_noise(rows)
    if rows[0].mean is None or best.is_trial:
        return
    if tied := [place for place, row in enumerate(rows, 1) if is_tie(rows[0], row, noise)][1:]:
        ranks = ", ".join(map(str, tied[:TIES_NAMED])) + " and more" * (len(tied) > TIES_NAMED)
        reason = "the seeds differ by" if noise[1] else "without swept seeds, we take the noise as"
        yield f"Rank 1 ties with {ranks}: {reason} {noise[0]:.2g} bits per byte."
    if "run" not in rows[0].values:
        optimizers = _by_optimizer(rows)
        for name, own in optimizers.items():
            whose = f" with {name}" * (len(optimizers) > 1)
            if whose and own[0].mean is not None:
                others = [item for item in own[0].values.items() if not _names_optimizer(item[0])]
                where = " at " * bool(others) + " ".join(f"{k}={v}" for k, v in others)
                yield f"Best{whose}: {own[0].mean:.4f}{where}."
            yield from _edges(own, noise, whose)
    if best.spec:
        yield from (f"Hint: {hint}" for hint in advice(best.spec, best.folder.log))


def _names_optimizer(key: str) -> bool:
    return key in ("optim", "recipe") or key.endswith(".optimizer")


def _by_optimizer(rows: list[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        name = " ".join(f"{k}={v}" for k, v in row.values.items() if _names_optimizer(k))
        groups[name].append(row)
    return groups


def _edges(rows: list[Row], noise: tuple[float, int], whose: str) -> Iterator[str]:
    """Only for a value that clearly beat every other, on equal terms."""
    best = rows[0]
    for key, value in best.values.items() if best.scores else ():
        tried = [row.values[key] for row in rows]
        rival = next((r for r in rows if r.values[key] != value and (r.scores or r.diverged)), None)
        # A longer run always wins, and some values cannot go further.
        at_limit = key in LENGTHS or value == 0 or (key == "decay_frac" and value == 1)
        if at_limit or not rival or not all(map(is_number, tried)):
            continue
        if saw_unequal_text([best, rival]) and not best.entries[0].summary.get("minutes"):
            yield (
                f"The values of {key}{whose} saw different amounts of text. To compare them, "
                "give the length as tokens= or minutes=."
            )
        elif value in (min(tried), max(tried)) and not is_tie(best, rival, noise):
            side = "lower" if value == min(tried) else "higher"
            yield f"The best {key}{whose}, {value}, is at the edge of the range. Add {side} values."

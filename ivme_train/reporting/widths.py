"""The best learning rate for each model width, which shows whether a rate carries over."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ivme_train.reporting.findings import by_optimizer
from ivme_train.runs.ranking import Row, is_tie, seed_noise

RATE_KEYS = ("lr", "lr_scale", "adamw_lr")


@dataclass(frozen=True)
class Scan:
    """The rates that were tried at one width, with one optimizer."""

    key: str
    width: int
    optimizer: str  # empty if there is only one
    rows: dict[float, Row]  # the best for each rate, best first

    @property
    def best(self) -> float | None:
        rate, row = next(iter(self.rows.items()))
        return None if row.mean is None else rate


def scans(rows: list[Row]) -> list[Scan]:
    """Empty unless one rate was varied at two widths or more."""
    if rows[0].entries[0].in_search:
        return []
    found, optimizers = [], by_optimizer([row for row in rows if row.scores or row.diverged])
    for key in RATE_KEYS:
        tried: dict[tuple[str, int], dict[float, Row]] = defaultdict(dict)
        for name, own in optimizers.items():
            for row in own:
                if (spec := row.entries[0].spec) and (rate := getattr(spec, key)):
                    line = name if len(optimizers) > 1 else "", spec.model.width
                    tried[line].setdefault(rate, row)
        varied = [
            Scan(key, width, name, rates)
            for (name, width), rates in sorted(tried.items())
            if len(rates) > 1
        ]
        if len({scan.width for scan in varied}) > 1:
            found += varied
    return found


def best_rates(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    """The headings and the cells of a table."""
    noise, cells = seed_noise(rows), []
    for scan in scans(rows):
        width = f"{scan.width} {scan.optimizer}".strip()
        if (rate := scan.best) is None:
            cells.append([width, "-", "-", f"every {scan.key} diverged"])
            continue
        best, note = scan.rows[rate], ""
        tied = [r for r, row in scan.rows.items() if r != rate and is_tie(best, row, noise)]
        if tied:
            note = "ties with " + ", ".join(f"{other:g}" for other in sorted(tied))
        elif rate in (min(scan.rows), max(scan.rows)):
            note = f"at the edge: add {'lower' if rate == min(scan.rows) else 'higher'} values"
        cells.append([width, f"{scan.key}={rate:g}", f"{best.mean:.4f}", note])
    return ["width", "best rate", "bits per byte", "note"], cells

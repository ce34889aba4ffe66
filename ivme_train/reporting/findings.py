"""Says what a ranking does and does not show: ties, edges of the range, and the best rates."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ivme_train.reporting.setup import bigram_score
from ivme_train.runs.entries import Entry
from ivme_train.runs.ranking import Row
from ivme_train.runs.sweep_index import TRIAL, UNTUNED, WINNER
from ivme_train.sweeps.axes import is_length, is_number, is_size
from ivme_train.sweeps.comparison import NOISE, compare, is_tie

TIES_NAMED = 3
RATE_KEYS = ("lr", "lr_scale", "adamw_lr")


def saw_unequal_text(rows: list[Row]) -> bool:
    """Return whether the finished runs' training tokens differ by more than 2%."""
    seen = [row.entries[0].tokens for row in rows if row.scores and row.entries[0].tokens]
    return bool(seen) and max(seen) > 1.02 * min(seen)


def findings(rows: list[Row]) -> Iterator[str]:
    """Yield sentences about a ranking. `rows` were scored on one text, and are best first."""
    if rows[0].mean is None:
        return
    yield from _against_bigrams(rows)
    yield from _better_earlier(rows)
    if rows[0].entries[0].in_search and "run" not in rows[0].values:
        yield from _search_findings(rows)
        return
    yield from _ties(rows)
    if "run" not in rows[0].values:
        optimizers = by_optimizer(rows)
        for name, own in optimizers.items():
            whose = f" with {name}" if len(optimizers) > 1 else ""
            if whose and own[0].mean is not None:
                others = [f"{k}={v}" for k, v in own[0].values.items() if not _names_optimizer(k)]
                where = f" at {' '.join(others)}" if others else ""
                yield f"Best{whose}: {own[0].mean:.4f}{where}."
            yield from _edges(own, whose)


def _against_bigrams(rows: list[Row]) -> Iterator[str]:
    """Give the yardstick, and name the ranks that are worse than that of their own tokens."""
    yardstick = bigram_score(rows[0].entries[0].summary)
    worse = [
        place
        for place, row in enumerate(rows, 1)
        if row.mean and row.mean > (bigram_score(row.entries[0].summary) or math.inf)
    ]
    if yardstick and 1 in worse:
        yield (
            f"Even rank 1 is worse than counting bigrams, which scores {yardstick:.4f} on this "
            "text. Train for longer, or try other rates."
        )
    elif yardstick:
        beaten = f" It beats rank {_listed(worse)}." if worse else ""
        yield f"Counting bigrams scores {yardstick:.4f} on this text.{beaten}"


def _better_earlier(rows: list[Row]) -> Iterator[str]:
    """Point out a run that ended behind rank 1, but whose best weights are better than its best."""

    def best_score(entry: Entry) -> float:
        score = entry.summary.get("best_val_bpb")
        return score if isinstance(score, float) else math.inf

    done = [entry for row in rows for entry in row.entries if entry.val_bpb and not entry.is_trial]
    if not done:
        return
    best = min(done, key=best_score)
    to_beat = min(best_score(rows[0].entries[0]), best.val_bpb or 0)
    if best_score(best) < to_beat - NOISE:
        yield (
            f"The ranking is by final score. Before it got worse, {best.label} scored "
            f"{best_score(best):.4f}, and its own folder keeps those weights."
        )


def _ties(rows: list[Row]) -> Iterator[str]:
    """Name the ranks that tie with the first, and say what the intervals leave out."""
    differences = {place: compare(row, rows[0]) for place, row in enumerate(rows[1:], 2)}
    tied = [place for place, found in differences.items() if found and found.verdict == "tie"]
    if tied:
        yield f"Rank 1 ties with {_listed(tied)}: the 95% interval of the difference holds 0."
    yield from dict.fromkeys(d.caveat for d in differences.values() if d and d.caveat)


def _listed(places: list[int]) -> str:
    named = ", ".join(map(str, places[:TIES_NAMED]))
    return f"{named} and more" if len(places) > TIES_NAMED else named


def _search_findings(rows: list[Row]) -> Iterator[str]:
    """Say what a search has gained over its starting settings."""
    winner, untuned, first = (
        next((row for row in rows if _dir(row).startswith(prefix)), None)
        for prefix in (WINNER, UNTUNED, f"{TRIAL}01-")
    )
    if winner and winner.diverged:
        yield "The trials' winner diverged at full length."
    if untuned is rows[0]:
        yield "At full length the starting settings are the best, so they are the result."
    elif winner and untuned:
        yield from _gain("At full length, tuning", winner, untuned)
    elif first and first.scores:
        # The trials of a second round are at least twice as long, and do not compare.
        limit = 1.5 * (first.entries[0].tokens or 0)
        trials = (row for row in rows if row.entries[0].is_trial)
        best = next(row for row in trials if (row.entries[0].tokens or 0) <= limit)
        if best is first:
            yield "No trial of the same length beat the starting settings."
        else:
            yield from _gain("In the trials, tuning", best, first)


def _gain(subject: str, tuned: Row, start: Row) -> Iterator[str]:
    difference = compare(tuned, start)
    if difference:
        verdict = "a tie" if difference.verdict == "tie" else difference.verdict
        yield (
            f"{subject} gained {-difference.mean:.4f} ± {difference.margin:.4f} bits per byte, "
            f"which is {verdict}. That 95% interval leaves out the noise between seeds."
        )


def _dir(row: Row) -> str:
    job = row.entries[0].job
    return job.dir if job else ""


def _names_optimizer(key: str) -> bool:
    return key in ("optim", "optim.main", "recipe") or key.endswith(".optimizer")


def by_optimizer(rows: list[Row]) -> dict[str, list[Row]]:
    """Group the rows by the settings that choose their optimizer, such as "optim=adamw"."""
    groups = defaultdict(list)
    for row in rows:
        named = [f"{k}={v}" for k, v in row.values.items() if _names_optimizer(k)]
        # Separate runs list every setting that differs, and the first of these says enough.
        name = " ".join(named[:1] if "run" in row.values else named)
        groups[name].append(row)
    return groups


def _edges(rows: list[Row], whose: str) -> Iterator[str]:
    """Point out a best value at the edge of its range, if it clearly won on equal terms."""
    best = rows[0]
    for key, value in best.values.items() if best.scores else ():
        tried = [row.values[key] for row in rows]
        rival = next((r for r in rows if r.values[key] != value and (r.scores or r.diverged)), None)
        # A longer run or a larger model buys more work, and some values cannot go further.
        at_limit = (
            is_length(key) or is_size(key) or value == 0 or (key == "decay_frac" and value == 1)
        )
        if at_limit or not rival or not all(map(is_number, tried)):
            continue
        if saw_unequal_text([best, rival]) and not best.entries[0].summary.get("minutes"):
            yield (
                f"The values of {key}{whose} saw different amounts of text. To compare them, "
                "give the length as tokens= or minutes=."
            )
        elif value in (min(tried), max(tried)) and not is_tie(best, rival):
            side = "lower" if value == min(tried) else "higher"
            yield f"The best {key}{whose}, {value}, is at the edge of the range. Add {side} values."


@dataclass(frozen=True)
class Scan:
    """The rates that were tried at one width, with one optimizer."""

    key: str
    width: int
    optimizer: str  # empty if there is only one
    rows: dict[float, Row]  # the best for each rate, best first

    @property
    def best(self) -> float | None:
        """The best rate, or None if every rate diverged."""
        rate, row = next(iter(self.rows.items()))
        return None if row.mean is None else rate


def scans(rows: list[Row]) -> list[Scan]:
    """Return the scans of each rate that was varied at two widths or more."""
    if rows[0].entries[0].in_search:
        return []
    found = []
    optimizers = by_optimizer([row for row in rows if row.scores or row.diverged])
    for key in RATE_KEYS:
        tried: dict[tuple[str, int], dict[float, Row]] = defaultdict(dict)
        for name, own in optimizers.items():
            for row in own:
                spec = row.entries[0].spec
                if spec and getattr(spec, key):
                    line = name if len(optimizers) > 1 else "", spec.model.width
                    tried[line].setdefault(getattr(spec, key), row)
        varied = [
            Scan(key, width, name, rates)
            for (name, width), rates in sorted(tried.items())
            if len(rates) > 1
        ]
        if len({scan.width for scan in varied}) > 1:
            found += varied
    return found


def best_rates(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    """Return the headings and the cells of a table of the best rate for each width."""
    cells = []
    for scan in scans(rows):
        width = f"{scan.width} {scan.optimizer}".strip()
        rate = scan.best
        if rate is None:
            cells.append([width, "-", "-", f"every {scan.key} diverged"])
            continue
        best, note = scan.rows[rate], ""
        tied = [r for r, row in scan.rows.items() if r != rate and is_tie(best, row)]
        if tied:
            note = "ties with " + ", ".join(f"{other:g}" for other in sorted(tied))
        elif rate in (min(scan.rows), max(scan.rows)):
            note = f"at the edge: add {'lower' if rate == min(scan.rows) else 'higher'} values"
        cells.append([width, f"{scan.key}={rate:g}", f"{best.mean:.4f}", note])
    return ["width", "best rate", "bits per byte", "note"], cells

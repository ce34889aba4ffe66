"""Puts the verdicts against a baseline, and the scaling laws, into tables and sentences."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ivme_train.errors import InputError
from ivme_train.reporting.terminal import Terminal, literal, number, plain_table
from ivme_train.runs.entries import Entry
from ivme_train.runs.ranking import by_validation_text, rank
from ivme_train.sweeps.axes import Values, is_length, is_rate, is_size
from ivme_train.sweeps.baseline import Comparison, compare_with_baseline, parse_baseline
from ivme_train.sweeps.scaling import TOO_FEW_POINTS, Estimate, Scaling, scalings


@dataclass(frozen=True)
class Section:
    """A table with sentences under it, which the terminal and the page both show."""

    title: str
    text_headings: list[str]
    number_headings: list[str]
    cells: list[list[str]]
    notes: list[str]


@dataclass(frozen=True)
class Verdicts:
    """What a report concludes beyond its ranking."""

    baseline: dict[str, str]  # the values that name it
    comparisons: list[Comparison]
    scalings: list[Scaling]

    @classmethod
    def of(
        cls, entries: list[Entry], baseline: Sequence[str] = (), flops: float | None = None
    ) -> Verdicts:
        """Compare the runs with the `baseline`, if one is named, and plan a run of `flops`."""
        named = parse_baseline(baseline)
        comparisons = compare_with_baseline(entries, named) if named else []
        full_length = [entry for entry in entries if not entry.is_trial]
        rankings = map(rank, by_validation_text(full_length))
        found = [scaling for rows in rankings for scaling in scalings(rows, flops)]
        if flops and not any(scaling.law for scaling in found):
            raise InputError(f"--flops plans a run from a fit. {TOO_FEW_POINTS}")
        return cls(named, comparisons, found)

    @property
    def baseline_name(self) -> str:
        """The baseline in words, with its values as the report shows them."""
        values = self.comparisons[0].baseline.values
        return _words({key: values.get(key, typed) for key, typed in self.baseline.items()})

    def to_dict(self) -> dict[str, Any]:
        """Return the verdicts as `report --json` prints them."""
        return {
            "comparisons": [comparison.to_dict() for comparison in self.comparisons],
            "scaling": [scaling.to_dict() for scaling in self.scalings],
        }

    def sections(self) -> list[Section]:
        """Return the table of the comparisons, if there are any, and one for each scaling law."""
        sections = [self._comparisons()] if self.comparisons else []
        sections += [_scaling(scaling) for scaling in self.scalings if scaling.law]
        if self.scalings and not self.comparisons and not any(s.law for s in self.scalings):
            sections.append(Section("", [], [], [], [TOO_FEW_POINTS]))
        return sections

    def setting(self, comparison: Comparison) -> str:
        """Name a setting by what tells it from the baseline, apart from its rates and its scale."""
        ours, theirs = comparison.row.values, comparison.baseline.values
        if "run" in ours and not (self.baseline.keys() <= ours.keys()):
            return str(ours["run"])
        changed = {key: ours[key] for key in self.baseline if ours.get(key) != theirs.get(key)}
        return _words(changed) or comparison.row.label

    def condition(self, comparison: Comparison) -> str:
        """Name the size, the length and any other values that both sides of a comparison have."""
        ours, theirs = comparison.row.values, comparison.baseline.values
        return _words(
            {
                key: value
                for key, value in ours.items()
                if key != "run"
                and key not in self.baseline
                and not is_rate(key)
                and value == theirs[key]
                and any(other.row.values[key] != value for other in self.comparisons)
            }
        )

    def _comparisons(self) -> Section:
        has_gains = any(c.tokens_saved is not None for c in self.comparisons)
        has_conditions = any(map(self.condition, self.comparisons))
        cells = []
        sides = set()
        sides_by_note = defaultdict(list)
        for comparison in self.comparisons:
            setting, condition = self.setting(comparison), self.condition(comparison)
            line = [condition] if has_conditions else []
            line += [setting, comparison.verdict, str(comparison.difference or "-")]
            if has_gains:
                saved = comparison.tokens_saved, comparison.time_saved
                line += [number(share, ".0%") for share in saved]
            cells.append(line)
            where = f" at {condition}" if condition else ""
            for side, own_notes in (
                (f"{setting}{where}", comparison.notes),
                (f"The baseline{where}", comparison.baseline_notes),
            ):
                sides.add(side)
                for note in own_notes:
                    sides_by_note[note].append(side)

        notes = []
        for note, named in sides_by_note.items():
            whose = "Every setting" if set(named) == sides else "; ".join(dict.fromkeys(named))
            notes.append(f"{whose}: {note}")
        notes.append(
            "A difference is in bits per byte, with its 95% interval. Below 0 is better. "
            + _rates_sentence(self)
        )
        if has_gains:
            notes.append("Tokens and time saved are on the way to the same loss.")
        notes += [c.difference.caveat for c in self.comparisons if c.difference]
        return Section(
            f"Against the baseline, {self.baseline_name}",
            [*(["at"] if has_conditions else []), "setting", "verdict"],
            ["difference", *(["tokens saved", "time saved"] if has_gains else [])],
            cells,
            list(dict.fromkeys(filter(None, notes))),
        )


def show_verdicts(terminal: Terminal, verdicts: Verdicts) -> None:
    """Print each section of the verdicts."""
    for section in verdicts.sections():
        table = plain_table(section.text_headings, section.number_headings)
        for line in section.cells:
            table.add_row(*map(literal, line))
        if section.cells:
            terminal.notice(f"\n{section.title}", "bold")
            terminal.console.print(table, "")
        for note in section.notes:
            terminal.notice(note)


def _rates_sentence(verdicts: Verdicts) -> str:
    values = verdicts.comparisons[0].row.values
    rates = [key for key in values if is_rate(key) and key not in verdicts.baseline]
    if rates:
        return f"Each side has its own best {' and '.join(rates)}."
    if any(map(is_rate, verdicts.baseline)):
        return ""
    return "No rate was swept, so neither side may be at its best. Sweep lr_scale=0.5,1,2 too."


def _scaling(scaling: Scaling) -> Section:
    assert scaling.law and scaling.plan
    plan = scaling.plan
    law = scaling.law.coefficients()
    cells = [
        _estimate_line("parameters", plan.params, ".3g"),
        _estimate_line("tokens", plan.tokens, ".3g"),
        *(_estimate_line(key, rate, ".2g") for key, rate in plan.rates.items()),
        _estimate_line("bits per byte", plan.loss, ".3f"),
    ]
    floor, a, b, alpha, beta = law.values()
    notes = [
        f"From {len(scaling.points)} points: bits per byte = {floor.value:.3g} + {a.value:.3g} / "
        f"params^{alpha.value:.2f} + {b.value:.3g} / tokens^{beta.value:.2f}. The exponents' "
        f"intervals are {alpha.low:.2f} to {alpha.high:.2f} and {beta.low:.2f} to {beta.high:.2f}.",
        "The intervals assume that this law holds beyond the sweep, on text that does not repeat.",
    ]
    if not plan.rates:
        notes.append("To predict a rate, sweep three values or more, with the best between others.")
    whose = f" with {_words(scaling.values)}" if scaling.values else ""
    title = f"The best run{whose} for {plan.flops:.3g} FLOPs"
    return Section(title, [""], ["best", "95% interval"], cells, notes)


def _estimate_line(name: str, estimate: Estimate, form: str) -> list[str]:
    return [name, format(estimate.value, form), f"{estimate.low:{form}} to {estimate.high:{form}}"]


def scaling_name(scaling: Scaling) -> str:
    """Name the setting whose scaling this is. The name is empty if there is only one."""
    return _words(scaling.values)


def _words(values: Values) -> str:
    """Return values as KEY=VALUE, without the sections that most keys of a comparison share."""
    words = []
    for key, value in values.items():
        is_plain = is_size(key) or is_length(key) or key.startswith("optim.muon.")
        words.append(f"{key.rpartition('.')[2] if is_plain else key}={value}")
    return " ".join(words)

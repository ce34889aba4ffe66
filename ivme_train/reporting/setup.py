"""Describes in words what a run was trained on and with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PureWindowsPath

from ivme_train.config.run import RunSpec
from ivme_train.runs.entries import Entry
from ivme_train.runs.records import Record, Summary

OPTIMIZER_NAMES = {"muon": "Muon", "adamw": "AdamW"}
PATHS_NAMED = 3


def setup(entry: Entry) -> dict[str, str]:
    """Return a run's facts by their headings. One that has not ended lacks the sizes."""
    spec = entry.spec
    if not spec:
        return {}
    data, parameters = entry.summary.get("data", {}), entry.summary.get("params")
    facts = {"Data": _data(spec)}
    tokens = data.get("train_tokens")
    if isinstance(tokens, int):
        facts["Training text"] = f"{tokens:,} tokens"
    if size := data.get("val_bytes"):
        paths = list(spec.data.val_path or ())
        paths += [path for source in spec.data.sources.values() for path in source.val_path or ()]
        origin = f"from {_names(paths)}" if paths else "held out"
        facts["Validation text"] = f"{size:,} bytes, {origin}"
        if overlap := overlap_words(entry.summary):
            facts["Overlap"] = overlap
    target = spec.model._target_
    facts["Model"] = (
        _names([target]) if target else f"depth {spec.model.layers}, width {spec.model.width}"
    )
    if spec.init_from:
        facts["Model"] += f", from {_names([spec.init_from])}"
    if isinstance(parameters, int):
        facts["Parameters"] = f"{parameters:,}"
    return facts | {"Optimizer": _optimizers(entry, spec)}


def bigram_score(summary: Summary) -> float | None:
    """Return the yardstick: the bits per byte of bigram counts on the run's validation text."""
    score = summary.get("bigram_val_bpb")
    return score if isinstance(score, float) else None


def overlap_words(summary: Summary) -> str:
    """Say how much held-out text was also trained on, and what became of it. Empty if none was."""
    size = summary.get("data", {}).get("overlap_bytes")
    if not (size and isinstance(size, int)):
        return ""
    words = f"{size:,} bytes that are also in the training text"
    if "clean_val_bpb" in summary:
        return f"{words} are in the score, and left out of the clean score"
    return f"{words} are left out of the score"


def common_setup(setups: Sequence[dict[str, str]]) -> dict[str, str]:
    """Return the facts on which all runs that have them agree."""
    values = defaultdict(set)
    for facts in setups:
        for name, value in facts.items():
            values[name].add(value)
    return {name: found.pop() for name, found in values.items() if len(found) == 1}


def _names(paths: Sequence[str]) -> str:
    """Name some paths by their last parts alone, because reports are passed on."""
    names = [PureWindowsPath(path).name if PureWindowsPath(path).root else path for path in paths]
    named = ", ".join(names[:PATHS_NAMED])
    return f"{named} and {len(names) - PATHS_NAMED:,} more" if names[PATHS_NAMED:] else named


def _data(spec: RunSpec) -> str:
    if not spec.data.sources:
        return _names(spec.data.path or ()) or "Python's standard library"
    sources = []
    for name, source in spec.data.sources.items():
        weight = "" if source.weight is None else f", weight {source.weight:g}"
        if source.decay_weight is not None:
            weight += f", {source.decay_weight:g} in the decay"
        sources.append(f"{name} ({_names(source.path)}{weight})")
    return "; ".join(sources)


def _optimizers(entry: Entry, spec: RunSpec) -> str:
    """Name each optimizer with its groups.

    They come from the log, because the settings also have rules for groups that this model lacks.
    """
    first: Record = next((record for record in entry.folder.log if "groups" in record), {})
    groups = defaultdict(list)
    for name, group in first.get("groups", {}).items():
        optimizer = group["optimizer"]
        target = spec.optim.custom.get(optimizer, {}).get("_target_")
        groups[_names([target]) if target else OPTIMIZER_NAMES.get(optimizer, optimizer)].append(
            name
        )
    if len(groups) < 2:
        return next(iter(groups), OPTIMIZER_NAMES[spec.optim.main])
    return "; ".join(f"{optimizer} for {', '.join(names)}" for optimizer, names in groups.items())

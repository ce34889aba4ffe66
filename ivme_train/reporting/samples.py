"""What the best runs wrote for each of watch.prompts, as HTML."""

from __future__ import annotations

from collections import defaultdict

from ivme_train.reporting.markup import escaped
from ivme_train.runs.ranking import Row

MOST_RUNS, MOST_STEPS = 6, 6


def samples_section(rows: list[Row]) -> str:
    """One run's steps stand side by side. Of several runs, the latest samples do."""
    # Every setting is shown once before any shows a second seed.
    entries = [row.entries[0] for row in rows] + [e for row in rows for e in row.entries[1:]]
    texts: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    shown = set[str]()
    for entry in entries:
        for record in entry.folder.log.watched() if len(shown) < MOST_RUNS else ():
            for sample in record["samples"]:
                texts[sample["prompt"]][entry.label][record["step"]] = sample["text"]
                shown.add(entry.label)
    parts = ["<h2>Samples</h2>"] if texts else []
    for prompt, runs in texts.items():
        cards = [card for run in runs.items() for card in _cards(*run, alone=len(shown) == 1)]
        parts.append(f'<h3 class="text">{escaped(prompt)}</h3><div class="cards">')
        parts += [*(f"<div>{card}</div>" for card in cards), "</div>"]
    return "".join(parts)


def _cards(label: str, texts: dict[int, str], alone: bool) -> list[str]:
    steps = list(texts)
    spaced = {steps[(len(steps) - 1) * i // (MOST_STEPS - 1)] for i in range(MOST_STEPS)}
    samples = [
        f'<small>step {step:,}</small><p class="text">{escaped(texts[step])}</p>'
        for step in sorted(spaced)
    ]
    if alone:
        return samples
    card = f"<b>{escaped(label)}</b>{samples.pop()}"
    if samples:
        card += f"<details><summary>Earlier steps</summary>{''.join(samples)}</details>"
    return [card]

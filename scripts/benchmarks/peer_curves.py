"""The usual stack's validation curves. They are stored with their commands, and trained once."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import filelock

from benchmarks.common import configured
from benchmarks.peer import data_of, score_llama, train_llama
from ivme_train.cache import cache_path
from ivme_train.config.ignored import key_of

STORE = Path(__file__).with_suffix(".json")
POINTS = 5  # on each curve
# These say where the text is or how fast the machine works. The text is known by its content.
NOT_STORED = ("data.path", "data.val_path", "threads")


def peer_score(settings: list[str]) -> float:
    """Return the usual stack's final bits per byte. Train it unless its curve is stored."""
    spec = configured(*settings)
    facts = data_of(spec).facts
    identity = {
        "text": {"bytes": facts.bytes, "val_digest": facts.val_digest},
        "command": " ".join(word for word in settings if key_of(word) not in NOT_STORED),
        "precision": spec.precision,
    }
    for entry in _stored():
        if identity.items() <= entry.items():
            return float(entry["val_bpb"][str(spec.steps)])

    assert spec.steps
    scored_steps = {spec.steps * point // POINTS for point in range(1, POINTS + 1)}
    curve = {}

    def score(step: int, model: Any) -> None:
        if step in scored_steps:
            curve[step] = round(score_llama(model, spec), 4)

    train_llama(spec, lambda: None, score)
    with filelock.FileLock(cache_path("locks", str(STORE))):
        entries = [*_stored(), identity | {"val_bpb": curve}]
        STORE.write_text(json.dumps(entries, indent=2) + "\n", encoding="utf-8")
    return curve[spec.steps]


def _stored() -> list[dict[str, Any]]:
    return list(json.loads(STORE.read_bytes()))

"""The usual stack's validation curves. They are stored with their commands, and trained once.

A curve follows from the model, the batches and the optimizer, whichever code computes it. So our
own trainer does, in under half the time. A test shows that it ends where the usual stack ends.
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import filelock

from benchmarks.common import configured
from benchmarks.peer import data_of
from ivme_train import train
from ivme_train.cache import cache_path
from ivme_train.config.ignored import key_of
from ivme_train.runs.records import Record, is_validation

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
    curve: dict[int, float] = {}

    def note(record: Record) -> None:
        if is_validation(record):
            curve[record["step"]] = round(record["val_bpb"], 4)

    with tempfile.TemporaryDirectory() as out:
        train([*settings, f"eval_every={spec.steps // POINTS}", f"out={out}"], note, quiet=True)
    with filelock.FileLock(cache_path("locks", str(STORE))):
        entries = [*_stored(), identity | {"val_bpb": curve}]
        STORE.write_text(json.dumps(entries, indent=2) + "\n", encoding="utf-8")
    return curve[spec.steps]


def _stored() -> list[dict[str, Any]]:
    return list(json.loads(STORE.read_bytes()))

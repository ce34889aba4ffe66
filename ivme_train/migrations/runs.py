"""Brings a run's state.json and summary.json to today's form."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ivme_train.migrations.config import migrate_config


def migrate_checkpoint(state: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the content of a checkpoint's state.json in today's form.

    A counter or a hash that it lacks takes its default in Progress or Inputs, which means unknown.
    """
    if isinstance(state.get("config"), dict):
        state["config"] = migrate_config(state["config"], version)
    if version == 1:
        state["from_earlier_release"] = True
        progress = state.get("progress", {})
        progress.setdefault("wall_seconds", progress.get("timed_seconds", 0.0))
        # These releases normalized all that they tokenized, and their tokenizers did not.
        progress["nfc_text"] = state.get("config", {}).get("data", {}).get("format") != "tokens"
    return state


def migrate_summary(summary: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a run's summary with the fields that earlier releases left out.

    A summary stores no format version, because users read it as it is. Its fields are only ever
    added to.
    """
    data = summary.get("data")
    if not isinstance(data, dict):
        return summary
    summary.setdefault("wall_seconds", summary.get("train_seconds", 0.0))
    summary.setdefault("val_bytes", data.get("val_bytes"))
    for name in ("val_bpb_stderr", "best_step", "best_val_bpb", "minutes"):
        summary.setdefault(name, None)
    # The first release recorded only the size of its validation text, so that has to identify it.
    data.setdefault("val_digest", f"{data.get('val_bytes')} bytes")
    return summary


def tokenizer_settings_file(folder: Path) -> Path:
    """Return the path of a folder's tokenizer settings, which one release called manners.json."""
    earlier_name = folder / "manners.json"
    current_name = folder / "tokenizer_settings.json"
    return earlier_name if earlier_name.exists() and not current_name.exists() else current_name

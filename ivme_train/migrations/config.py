"""Brings a stored config to today's keys.

A config is stored in config.yaml, in each checkpoint, and for the jobs of a sweep or a search.
The tables name keys by their dotted paths, and are applied in the order in which they stand here.
"""

from __future__ import annotations

from typing import Any

from ivme_train.migrations.retired_options import without_retired_options

# Keys that have another name today: {old key: new key}.
RENAMED: dict[str, str] = {}

# Keys that a stored config may lack, each with the value that gives the behaviour of the releases
# without it. The schema's defaults are then free to change.
ADDED: dict[str, Any] = {
    "lr_scale": 1.0,
    "softmax_samples": None,
    "weight_average": False,
    "stats": "groups",
    "eval_from": None,
    "tf32": False,
    "model.pattern": "a",
    "model.dropout": 0.0,
    "data.shift_windows": False,
    "data.special_tokens": False,
    "optim.muon.coefficients": "quintic",
    "optim.muon.cautious_decay": False,
    "optim.muon.momentum_warmup": 0,
    "tokenizer.digits": False,
    "counts.init": False,
    "counts.induction_head": False,
    "counts.neighbors": 0,
    "repeats.dropout": 0.0,
    "repeats.body_decay": 0.0,
    "repeats.table_decay": 0.0,
}

# Keys that are gone. If a value of one changed what a run learned, translate it in
# `migrate_config` before it is dropped.
REMOVED: tuple[str, ...] = (
    "steps_from_data",
    "data.version",
)

# The first releases stored this as the steps of a run in minutes that had not fixed its length.
_OPEN_STEPS = 10**12


def migrate_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a stored config with today's keys. `config` may be changed in place."""
    if version == 1:
        if config.get("minutes") and config.get("steps") == _OPEN_STEPS:
            config["steps"] = None
        _restore_open_text_field(config.get("data", {}))
        config = without_retired_options(config)

    for old_key, new_key in RENAMED.items():
        section, name = _locate(config, old_key)
        if name in section:
            new_section, new_name = _locate(config, new_key, create=True)
            new_section[new_name] = section.pop(name)
    for key, value in ADDED.items():
        section, name = _locate(config, key, create=True)
        section.setdefault(name, value)
    for key in REMOVED:
        section, name = _locate(config, key)
        section.pop(name, None)
    return config


def _restore_open_text_field(data: dict[str, Any]) -> None:
    """Turn the filled-in default of data.text_field back into the null that was asked for."""
    knew_preference = data.get("version", 1) >= 3
    preferred = data.get("prefer_conversations")
    data["prefer_conversations"] = None if knew_preference else False
    if data.get("text_field") == "text" and (preferred or not knew_preference):
        data["text_field"] = None


def _locate(config: dict[str, Any], key: str, create: bool = False) -> tuple[dict[str, Any], str]:
    """Return the mapping that holds a dotted key, and the key's name in it.

    The mapping is a detached, empty one if the config has no such section, or has something else in
    its place. The schema reports that afterwards.
    """
    *parents, name = key.split(".")
    section: Any = config
    for parent in parents:
        section = section.setdefault(parent, {}) if create else section.get(parent)
        if not isinstance(section, dict):
            return {}, name
    return section, name

"""Overrides that the chosen options would ignore."""

from __future__ import annotations

from collections.abc import Iterable

from ivme_train.config.run import Config
from ivme_train.errors import InputError


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def ignored_overrides(config: Config, overrides: Iterable[str]) -> list[str]:
    """A sentence for each override that the chosen options would ignore."""
    trained = [rule for rule in config.optim.groups.values() if rule.optimizer != "frozen"]
    rate_keys = set(map(config.rate_key, trained))
    wsd = config.schedule.name == "wsd"
    unused: dict[str, tuple[object, str]] = {
        "adamw_lr": ("adamw_lr" not in rate_keys, "every trained group takes its rate from lr"),
        "lr": ("lr" not in rate_keys, "every trained group takes its rate from adamw_lr"),
        "optim.muon": (not config.optim.uses("muon"), "no group uses Muon"),
        "optim.adamw": (not config.optim.uses("adamw"), "no group uses AdamW"),
        "decay_frac": (not wsd, "schedule=cosine decays over the whole run"),
        "schedule.decay_shape": (not wsd, "schedule=cosine has its own shape"),
        "model.vocab_size": (config.tokenizer.name, "the given tokenizer decides it"),
        "tokenizer.sample_bytes": (config.tokenizer.name, "no tokenizer is trained"),
        "model": (config.init_from, "init_from decides the model"),
        "tokenizer": (config.init_from, "init_from decides the tokenizer"),
        "data.val_fraction": (config.data.val_path, "data.val_path is the validation text"),
        "data.val_max_bytes": (config.data.val_path, "data.val_path is the validation text"),
    }
    sentences = []
    for key in map(key_of, overrides):
        for prefix, (applies, reason) in unused.items():
            if applies and (key == prefix or key.startswith(f"{prefix}.")):
                sentences.append(f"{key} has no effect: {reason}.")
    return sentences


def refuse_ignored(config: Config, overrides: Iterable[str]) -> None:
    if sentences := ignored_overrides(config, overrides):
        raise InputError(f"{sentences[0]} Remove that override.")

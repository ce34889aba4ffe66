"""Finds the overrides that the chosen options would ignore, so that they can be refused."""

from __future__ import annotations

from collections.abc import Iterable

from ivme_train.config.model import ModelConfig
from ivme_train.config.run import Config
from ivme_train.errors import InputError


def key_of(override: str) -> str:
    """Return the key of an override, without its value and without Hydra's + or ~."""
    return override.partition("=")[0].lstrip("+~")


def idle_groups(model: ModelConfig) -> set[str]:
    """Return the names of the built-in split rules for parts that this model lacks."""
    present = {
        "attention": "a" in model.pattern,
        "convolution": "c" in model.pattern,
        "taps": "c" in model.pattern,
    }
    return {name for name, there in present.items() if not there}


def ignored_overrides(config: Config, overrides: Iterable[str]) -> list[str]:
    """Return a sentence for each override that the chosen options would ignore."""
    idle = set() if config.init_from or config.model._target_ else idle_groups(config.model)
    rules = [rule for name, rule in config.optim.groups.items() if name not in idle]
    trained = [rule for rule in rules if rule.optimizer != "frozen"]
    optimizers = {rule.optimizer for rule in trained}
    rate_keys = set(map(config.rate_key, trained))
    muon = config.optim.muon
    muon_decays = any(
        muon.weight_decay if rule.weight_decay is None else rule.weight_decay
        for rule in trained
        if rule.optimizer == "muon"
    )
    wsd = config.schedule.name == "wsd"
    # For a key or a section: whether it has no effect in this config, and why.
    unused: dict[str, tuple[object, str]] = {
        "adamw_lr": ("adamw_lr" not in rate_keys, "no trained group takes its rate from it"),
        "lr": ("lr" not in rate_keys, "no trained group takes its rate from it"),
        "optim.muon": ("muon" not in optimizers, "no group uses Muon"),
        "optim.muon.ns_steps": (
            isinstance(muon.coefficients, tuple) and len(muon.coefficients) != muon.ns_steps,
            "the list in optim.muon.coefficients has one triple for each step",
        ),
        "optim.muon.cautious_decay": (
            muon.cautious_decay and not muon_decays,
            "Muon's groups have a weight_decay of 0",
        ),
        "optim.adamw": ("adamw" not in optimizers, "no group uses AdamW"),
        **{
            f"optim.custom.{name}": (
                name not in optimizers,
                f"no group uses it, as optim.groups.mlp.optimizer={name} would",
            )
            for name in config.optim.custom
        },
        "model.arguments": (not config.model._target_, "model._target_ names no class"),
        **{f"optim.groups.{name}": (True, "the model has no such part") for name in idle},
        "decay_frac": (not wsd, "schedule=cosine decays over the whole run"),
        "schedule.decay_shape": (not wsd, "schedule=cosine has its own shape"),
        **{
            f"data.sources.{name}.decay_weight": (
                not (wsd and config.decay_frac),
                "this schedule has no decay phase, as wsd with decay_frac=0.2 would",
            )
            for name in config.data.sources
        },
        "model.vocab_size": (config.tokenizer.name, "the given tokenizer decides it"),
        "tokenizer.digits": (config.tokenizer.name, "no tokenizer is trained"),
        "tokenizer.sample_bytes": (config.tokenizer.name, "no tokenizer is trained"),
        "model": (config.init_from, "init_from decides the model"),
        "tokenizer": (config.init_from, "init_from decides the tokenizer"),
        "watch.every": (not config.watch.is_on, "there are no watch.prompts or watch.tasks"),
        "counts.init": (config.init_from, "init_from decides the first weights"),
        "counts.induction_head": (
            config.init_from or not config.counts.init,
            "it is part of counts.init",
        ),
        "counts.weight": (not config.counts.neighbors, "counts.neighbors=0 has no soft targets"),
        "counts.fade_tokens": (
            not config.counts.neighbors,
            "counts.neighbors=0 has no soft targets",
        ),
        "repeats.dropout": (not config.model.is_ivme, "a model._target_ has its own dropout"),
        "most_epochs": (not config.minutes, "it limits only a length in minutes"),
        "eval_from": (not config.eval_every, "eval_every=null validates only at the end"),
        "data.val_fraction": (config.data.val_path, "data.val_path is the validation text"),
        "data.val_max_bytes": (config.data.val_path, "data.val_path is the validation text"),
    }
    sentences = []
    for key in map(key_of, overrides):
        # These two also apply to a parent's model. Naming its class is how a user trusts it.
        if key in ("model.dropout", "model._target_"):
            continue
        for prefix, (applies, reason) in unused.items():
            if applies and (key == prefix or key.startswith(f"{prefix}.")):
                sentences.append(f"{key} has no effect: {reason}.")
    return sentences


def refuse_ignored(config: Config, overrides: Iterable[str]) -> None:
    """Raise InputError if the chosen options would ignore one of these overrides."""
    if sentences := ignored_overrides(config, overrides):
        raise InputError(f"{sentences[0]} Remove that override.")

"""Rewrites a stored config that has model and optimizer options which the schema has dropped."""

from __future__ import annotations

import copy
from typing import Any

RETIRED_MODEL = "ivme_train.migrations.retired_model.RetiredTransformer"
RETIRED_OPTIMIZER = "ivme_train.migrations.retired_optimizer.RowwiseAdagrad"
MODEL_DEFAULTS = {"activation": "swiglu", "mixing": 0, "ngrams": 1, "ngram_rows": 65536}
ROWWISE_DEFAULTS = {"lr": 0.02, "beta": 0.99}


def without_retired_options(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config without those keys. If it used one, a built-in `_target_` takes over."""
    config = copy.deepcopy(config)
    model, optim = config.get("model"), config.get("optim")
    if not (isinstance(model, dict) and isinstance(optim, dict)):
        return config  # The schema reports the damage.

    model.pop("blocked_attention", None)
    options = {key: model.pop(key, default) for key, default in MODEL_DEFAULTS.items()}
    has_tables = options["ngrams"] > 1
    is_users_class = bool(model.get("_target_"))
    is_retired = (
        has_tables
        or options["mixing"]
        or options["activation"] != "swiglu"
        or "m" in model.get("pattern", "")
    )
    if is_retired and not is_users_class:
        model |= {"_target_": RETIRED_MODEL, "arguments": options}

    if "rowwise" in optim:
        rowwise = ROWWISE_DEFAULTS | optim.pop("rowwise")
        rules = optim["groups"]
        is_built_in_rule = "ngrams.weight" in rules.get("ngrams", {}).get("match", ())
        if is_built_in_rule and not (has_tables or is_users_class):
            del rules["ngrams"]
        if any(rule["optimizer"] == "rowwise" for rule in rules.values()):
            optim.setdefault("custom", {})["rowwise"] = {"_target_": RETIRED_OPTIMIZER} | rowwise
    return config

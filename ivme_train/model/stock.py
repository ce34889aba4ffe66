"""Which stock class of transformers and llama.cpp, if any, computes the same as a model."""

from __future__ import annotations

import dataclasses
from typing import Any

from ivme_train.config.model import ModelConfig

# What all three classes express. Any other option, a future one included, must be off.
_EXPRESSED = {"layers", "width", "heads", "kv_heads", "ffn", "vocab_size", "context", "qk_norm"}
_EXPRESSED |= {"rope_theta", "norm_eps", "tie_embeddings"}
_NO_EFFECT_ON_LOGITS = {"init_std", "dropout", "ngram_rows", "arguments", "blocked_attention"}


def beyond_stock(config: ModelConfig) -> dict[str, Any]:
    """The settings that no stock class has."""
    off = {field.name: field.default for field in dataclasses.fields(config)} | {"xsa": False}
    if config._target_:
        return {"model._target_": config._target_}
    kinds = set(config.layer_kinds)
    if kinds == {"a"} or (kinds == {"a", "c"} and config.qk_norm):  # LFM2 always has QK-norm.
        off["pattern"] = config.pattern
    if kinds == {"a"}:
        off["head_size"] = config.head_size
    if kinds == {"a"} and not config.qk_norm:
        off["rope_scaling"] = config.rope_scaling
    return {
        f"model.{name}": getattr(config, name)
        for name, value in off.items()
        if name not in _EXPRESSED | _NO_EFFECT_ON_LOGITS and getattr(config, name) != value
    }


def stock_class(config: ModelConfig) -> str | None:
    if beyond_stock(config):
        return None
    return "lfm2" if "c" in config.layer_kinds else "qwen3" if config.qk_norm else "llama"

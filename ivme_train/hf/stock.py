"""How the İvme transformer maps onto the stock classes of transformers and llama.cpp.

Without options it is a Llama. With QK-norm it is a Qwen3, and with convolutions as well an LFM2.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ivme_train.config.checks import check
from ivme_train.config.model import ModelConfig
from ivme_train.model.transformer import KERNEL_SIZE

# Our settings that all three classes have, with their names there.
_CONFIG_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn": "intermediate_size",
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
    "init_std": "initializer_range",
}
_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_ONLY_SUPPORTED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
_LLAMA_DEFAULTS = {
    "max_position_embeddings": 2048,
    "rope_theta": 10000.0,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "initializer_range": 0.02,
}
_QWEN3_DEFAULTS = _LLAMA_DEFAULTS | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "head_dim": 128,
}

# The parts of our weights' dotted names, with their names there.
_NAME_PARTS = {
    "embed": "model.embed_tokens",
    "blocks": "model.layers",
    "norm": "model.norm",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attn": "self_attn",
    "out": "o_proj",
} | {name: f"{name}_proj" for name in ("q", "k", "v", "gate", "up", "down")}
_LFM2_NAME_PARTS = _NAME_PARTS | {
    "norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "conv_norm": "operator_norm",
    "mlp_norm": "ffn_norm",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "out": "out_proj",
    "in_gate": "in_proj",
    "taps": "conv",
    "mlp": "feed_forward",
    "gate": "w1",
    "down": "w2",
    "up": "w3",
}
# LFM2 stores these three matrices of a convolution as one.
_FUSED_IN_LFM2 = ("in_gate", "out_gate", "value")


def stock_class(config: ModelConfig) -> str | None:
    """Return the type of the stock model that computes the same logits, if there is one."""
    if beyond_stock(config):
        return None
    if "c" in config.layer_kinds:
        return "lfm2"
    return "qwen3" if config.qk_norm else "llama"


def beyond_stock(config: ModelConfig) -> dict[str, Any]:
    """Return the model's settings that no stock class can express."""
    if config._target_:
        return {"model._target_": config._target_}
    allowed = {*_CONFIG_KEYS, "qk_norm", "dropout", "arguments"}
    kinds = set(config.layer_kinds)
    if kinds == {"a"}:
        allowed |= {"pattern", "head_size"}
        if not config.qk_norm:
            allowed.add("rope_scaling")
    elif kinds == {"a", "c"} and config.qk_norm:  # LFM2 always has QK-norm.
        allowed.add("pattern")
    # Every other option must be off. So an option that is added later is never lost in an export.
    settings = dataclasses.asdict(config)
    return {
        f"model.{key}": value for key, value in settings.items() if value and key not in allowed
    }


def stock_settings(config: ModelConfig) -> dict[str, Any]:
    """Return the config.json of a model that has a stock class."""
    kind = str(stock_class(config))
    settings = {"model_type": kind, "architectures": [f"{kind.capitalize()}ForCausalLM"]}
    return settings | common_settings(config) | _settings_of_kind(kind, config)


def common_settings(config: ModelConfig) -> dict[str, Any]:
    """Return the model's sizes under the names that transformers gives them."""
    settings = {theirs: getattr(config, ours) for ours, theirs in _CONFIG_KEYS.items()}
    return settings | {"num_key_value_heads": config.key_value_heads, "head_dim": config.head_dim}


def _settings_of_kind(kind: str, config: ModelConfig) -> dict[str, Any]:
    if kind == "lfm2":
        layer_types = {"a": "full_attention", "c": "conv"}
        return {
            "norm_eps": config.norm_eps,
            "layer_types": [layer_types[letter] for letter in config.layer_kinds],
            "conv_L_cache": KERNEL_SIZE,
            "conv_bias": False,
            "block_auto_adjust_ff_dim": False,
        }
    if config.rope_scaling:
        scaling = dict(zip(_LLAMA3_ROPE, config.rope_scaling, strict=True))
        return _ONLY_SUPPORTED | {"rope_scaling": {"rope_type": "llama3", **scaling}}
    return _ONLY_SUPPORTED


def llama_name(name: str, parts: dict[str, str] = _NAME_PARTS) -> str:
    """Return the name that one of our weights has in a Llama or a Qwen3."""
    return ".".join(parts.get(part, part) for part in name.split("."))


def stock_weights(config: ModelConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return our weights under the names and in the layout of the model's stock class."""
    if stock_class(config) != "lfm2":
        return {llama_name(name): weight for name, weight in weights.items()}
    converted = {}
    for name, weight in weights.items():
        layer = name.split(".")[-2]
        if layer == "in_gate":
            weight = torch.cat([weights[name.replace(layer, part)] for part in _FUSED_IN_LFM2])
        elif layer in _FUSED_IN_LFM2:
            continue
        elif layer == "taps":
            weight = weight.permute(2, 1, 0).contiguous()
        converted[llama_name(name, _LFM2_NAME_PARTS)] = weight
    return converted


def from_llama_config(settings: dict[str, Any], origin: str) -> ModelConfig | None:
    """Return our config for a config.json, or None if our model would give other logits."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if settings.get("model_type") not in ("llama", "qwen3") or not isinstance(rope, dict):
        return None
    kind = rope.get("rope_type", rope.get("type", "default"))
    is_plain = (
        kind in ("default", "llama3")
        and all(layer == "full_attention" for layer in settings.get("layer_types") or ())
        # At the top level, this key overrides that of the RoPE scaling.
        and "original_max_position_embeddings" not in settings
    )
    defaults = _QWEN3_DEFAULTS if settings["model_type"] == "qwen3" else _LLAMA_DEFAULTS
    settings = defaults | settings | rope
    required = _ONLY_SUPPORTED | {"use_sliding_window": False, "partial_rotary_factor": 1}
    if not is_plain or any(settings.get(key, value) != value for key, value in required.items()):
        return None
    values = {ours: settings.get(theirs) for ours, theirs in _CONFIG_KEYS.items()}
    options = {
        "qk_norm": settings["model_type"] == "qwen3",
        "xsa": False,
        "head_size": settings.get("head_dim"),
        "rope_scaling": [rope.get(key) for key in _LLAMA3_ROPE] if kind == "llama3" else None,
    }
    config: ModelConfig = check(ModelConfig, values | options, f"{origin}: model")
    is_usual = config.head_dim * config.heads == config.width
    return dataclasses.replace(config, head_size=None) if is_usual else config

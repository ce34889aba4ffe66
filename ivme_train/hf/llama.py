"""How this model maps onto transformers' Llama and Qwen3 in both directions, and onto LFM2."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ivme_train.config.checks import check
from ivme_train.config.model import ModelConfig
from ivme_train.model.stock import stock_class
from ivme_train.model.transformer import KERNEL_SIZE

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
_OWN_OPTIONS = ("layer_kinds", "qk_norm", "xsa", "activation", "mixing", "ngrams", "ngram_rows")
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
_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_ONLY_SUPPORTED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


def llama_name(name: str, parts: dict[str, str] = _NAME_PARTS) -> str:
    return ".".join(parts.get(part, part) for part in name.split("."))


def stock_weights(config: ModelConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the names that the class of `to_llama_config` gives them."""
    if not stock_class(config):
        return {f"model.{name}": weight for name, weight in weights.items()}
    if stock_class(config) != "lfm2":
        return {llama_name(name): weight for name, weight in weights.items()}
    theirs = {}
    for name, weight in weights.items():
        if name.endswith(".in_gate.weight"):
            parts = (name.replace("in_gate", part) for part in ("in_gate", "out_gate", "value"))
            weight = torch.cat([weights[part] for part in parts])
        elif name.endswith(".taps.weight"):
            weight = weight.permute(2, 1, 0).contiguous()
        elif name.endswith((".out_gate.weight", ".value.weight")):
            continue
        theirs[llama_name(name, _LFM2_NAME_PARTS)] = weight
    return theirs


def to_llama_config(config: ModelConfig) -> dict[str, Any]:
    """For a model without a stock class, these are the settings of modeling_ivme.py."""
    kind = stock_class(config) or "ivme"
    settings = (
        {"model_type": kind, "architectures": [f"{kind.capitalize()}ForCausalLM"]}
        | {theirs: getattr(config, ours) for ours, theirs in _CONFIG_KEYS.items()}
        | {"num_key_value_heads": config.key_value_heads, "head_dim": config.head_dim}
    )
    if config.rope_scaling:
        scaling = dict(zip(_LLAMA3_ROPE, config.rope_scaling, strict=True))
        settings["rope_stretch" if kind == "ivme" else "rope_scaling"] = {
            "rope_type": "llama3"
        } | scaling
    if kind == "ivme":
        classes = {"AutoConfig": "IvmeConfig", "AutoModelForCausalLM": "IvmeForCausalLM"}
        settings["auto_map"] = {auto: f"modeling_ivme.{own}" for auto, own in classes.items()}
        settings["rope_base"] = settings.pop("rope_theta")  # transformers would move it.
        derived = [name for name, value in vars(ModelConfig).items() if isinstance(value, property)]
        own = dataclasses.asdict(config) | {name: getattr(config, name) for name in derived}
        return settings | {name: own[name] for name in _OWN_OPTIONS} | {"ivme": own}
    if kind == "lfm2":
        types = {"a": "full_attention", "c": "conv"}
        return settings | {
            "norm_eps": config.norm_eps,
            "layer_types": [types[letter] for letter in config.layer_kinds],
            "conv_L_cache": KERNEL_SIZE,
            "conv_bias": False,
            "block_auto_adjust_ff_dim": False,
        }
    return settings | _ONLY_SUPPORTED


def from_llama_config(settings: dict[str, Any], origin: str) -> ModelConfig | None:
    """None unless our model gives the same logits as transformers does with these settings."""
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

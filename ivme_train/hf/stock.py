"""How the İvme transformer maps onto the stock classes of transformers and llama.cpp.

Without options it is a Llama. With QK-norm it is a Qwen3, and with convolutions as well an LFM2.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from ivme_train.config.checks import check
from ivme_train.config.model import ModelConfig
from ivme_train.model.build import empty_model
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


def weights_from_stock(config: ModelConfig, stock: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a Llama's, a Qwen3's or an LFM2's weights under our names and in our layout."""
    parts = _LFM2_NAME_PARTS if "c" in config.layer_kinds else _NAME_PARTS
    weights = {}
    for name, _ in empty_model(config).named_parameters():
        layer = name.split(".")[-2]
        if layer in _FUSED_IN_LFM2:
            fused = stock[llama_name(name.replace(layer, "in_gate"), parts)]
            weight = fused.chunk(len(_FUSED_IN_LFM2))[_FUSED_IN_LFM2.index(layer)]
        else:
            weight = stock[llama_name(name, parts)]
        if layer == "taps":
            weight = weight.permute(2, 1, 0)
        weights[name] = weight.clone(memory_format=torch.contiguous_format)
    return weights


def config_from_stock(settings: dict[str, Any], origin: str) -> ModelConfig | None:
    """Return our config for a stock model, or None if ours would give other logits.

    `settings` is its config as transformers has read it, with every default filled in.
    """
    kind, rope = settings["model_type"], settings.get("rope_parameters") or {}
    letters = {"full_attention": "a", "conv": "c"}
    layer_types = settings.get("layer_types") or ["full_attention"]
    required = _ONLY_SUPPORTED | {
        "use_sliding_window": False,
        "partial_rotary_factor": 1,
        "conv_bias": False,
        "conv_L_cache": KERNEL_SIZE,
    }
    settings = settings | rope
    is_plain = (
        kind in ("llama", "qwen3", "lfm2")
        and rope.get("rope_type") in ("default", "llama3")
        and set(layer_types) <= letters.keys()
        and ("conv" in layer_types) == (kind == "lfm2")
        and all(settings.get(key, value) == value for key, value in required.items())
    )
    if not is_plain:
        return None
    values = {ours: settings.get(theirs) for ours, theirs in _CONFIG_KEYS.items()} | {
        "pattern": _shortest_pattern("".join(letters[layer] for layer in layer_types)),
        "qk_norm": kind != "llama",
        "xsa": False,
        "head_size": settings.get("head_dim"),
    }
    if rope["rope_type"] == "llama3":
        values["rope_scaling"] = [rope.get(key) for key in _LLAMA3_ROPE]
    if kind == "lfm2":
        values |= {"norm_eps": settings["norm_eps"], "ffn": _lfm2_ffn(settings)}
    config: ModelConfig = check(ModelConfig, values, f"{origin}: model")
    is_usual = config.head_dim * config.heads == config.width
    return dataclasses.replace(config, head_size=None) if is_usual else config


def _shortest_pattern(kinds: str) -> str:
    """Return the shortest model.pattern that gives these layers."""
    endings = (kinds[-length:] for length in range(1, len(kinds) + 1))
    return next(pattern for pattern in endings if (pattern * len(kinds)).endswith(kinds))


def _lfm2_ffn(settings: dict[str, Any]) -> int:
    """Return the hidden width of an LFM2's MLP, which its config may ask to have adjusted."""
    size = int(settings["intermediate_size"])
    if not settings["block_auto_adjust_ff_dim"]:
        return size
    size, multiple = int(2 * size / 3), int(settings["block_multiple_of"])
    if settings["block_ffn_dim_multiplier"] is None:
        return size
    return multiple * math.ceil(int(settings["block_ffn_dim_multiplier"] * size) / multiple)

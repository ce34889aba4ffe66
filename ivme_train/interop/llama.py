"""How this model maps onto transformers' Llama and Qwen3, in both directions."""

from __future__ import annotations

from typing import Any

from ivme_train.config.checks import check
from ivme_train.config.sections import ModelConfig
from ivme_train.errors import InputError

_NAME_PARTS = {
    "embed": "model.embed_tokens",
    "blocks": "model.layers",
    "norm": "model.norm",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attn": "self_attn",
    "out": "o_proj",
} | {name: f"{name}_proj" for name in ("q", "k", "v", "gate", "up", "down")}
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
_THEIR_DEFAULTS = {
    "max_position_embeddings": 2048,
    "rope_theta": 10000.0,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "initializer_range": 0.02,
}
_ONLY_SUPPORTED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


def llama_name(name: str) -> str:
    return ".".join(_NAME_PARTS.get(part, part) for part in name.split("."))


def architecture(config: ModelConfig) -> str:
    if config.xsa:
        raise InputError(
            "This model uses XSA (model.xsa=true), which no stock architecture can express. "
            "Train with model.xsa=false to export. sample and eval work with XSA."
        )
    return "qwen3" if config.qk_norm else "llama"


def to_llama_config(config: ModelConfig) -> dict[str, Any]:
    kind = architecture(config)
    return (
        {"model_type": kind, "architectures": [f"{kind.capitalize()}ForCausalLM"]}
        | {theirs: getattr(config, ours) for ours, theirs in _CONFIG_KEYS.items()}
        | {"num_key_value_heads": config.key_value_heads, "head_dim": config.head_dim}
        | _ONLY_SUPPORTED
    )


def from_llama_config(settings: dict[str, Any], origin: str) -> ModelConfig:
    def refuse(what: str) -> InputError:
        return InputError(
            f"{origin} has {what}, which is not supported. init_from needs a Llama or Qwen3 with "
            "plain RoPE, SwiGLU, no biases and unquantised weights."
        )

    if settings.get("model_type") not in ("llama", "qwen3"):
        raise refuse(f"the architecture {settings.get('model_type')}")
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise refuse(f"RoPE scaling (rope_scaling of type {kind})")
    plain = {"use_sliding_window": False, "quantization_config": None, "partial_rotary_factor": 1}
    settings = _THEIR_DEFAULTS | settings | rope
    for key, supported in (_ONLY_SUPPORTED | plain).items():
        if settings.get(key, supported) != supported:
            raise refuse(f"{key}={settings[key]}")
    values = {ours: settings.get(theirs) for ours, theirs in _CONFIG_KEYS.items()}
    options = {
        "qk_norm": settings["model_type"] == "qwen3",
        "xsa": False,
    }
    config: ModelConfig = check(ModelConfig, values | options, f"{origin}: model")
    if settings.get("head_dim") not in (None, config.head_dim):
        raise refuse(f"head_dim={settings['head_dim']}, not hidden_size / num_attention_heads")
    return config

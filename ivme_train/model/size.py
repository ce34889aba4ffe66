"""A model's parameters and FLOPs, counted without building it."""

from __future__ import annotations

from ivme_train.config.model import ModelConfig

CONVOLUTION_TAPS = 3
# The makers' dense bf16 rates, in TFLOP/s. The first name that matches counts.
GPU_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def _layers(config: ModelConfig, kind: str) -> int:
    repeats, rest = divmod(config.layers, len(config.pattern))
    return repeats * config.pattern.count(kind) + config.pattern[::-1][:rest].count(kind)


def body_matrices(config: ModelConfig) -> int:
    """The parameters in the blocks' matrices."""
    attention = 2 * (config.heads + config.key_value_heads) * config.head_dim
    mlp = config.ffn * (3 if config.activation == "swiglu" else 2)
    mixers = _layers(config, "a") * attention + _layers(config, "c") * 4 * config.width
    return config.width * (mixers + config.layers * mlp)


def table_parameters(config: ModelConfig) -> int:
    return (config.ngrams - 1) * config.ngram_rows * config.width


def parameter_count(config: ModelConfig) -> int:
    norms = 2 * config.layers - _layers(config, "m")
    vectors = 1 + norms * (1 + config.mixing) + _layers(config, "c") * CONVOLUTION_TAPS
    vectors += config.vocab_size * (2 - config.tie_embeddings)
    head_gains = _layers(config, "a") * 2 * config.head_dim * config.qk_norm
    return body_matrices(config) + table_parameters(config) + vectors * config.width + head_gains


def flops_per_token(
    config: ModelConfig, seq_len: int, causal: bool = False, scored: int = 0
) -> int:
    """Forward and backward, as the PaLM paper counts them (arXiv:2204.02311, appendix B).

    By that convention attention counts in full, unless `causal` halves it. `scored` is the size
    of the shortlist, if there is one.
    """
    attention = (
        (6 if causal else 12) * _layers(config, "a") * config.heads * config.head_dim * seq_len
    )
    return 6 * (body_matrices(config) + config.width * (scored or config.vocab_size)) + attention


def training_bytes(config: ModelConfig, tokens: int, keys_kept: int, value_bytes: int) -> int:
    """Roughly: weights, gradients, two moments and a copy, then the tokens' activations."""
    tables = table_parameters(config)
    values = config.layers * (12 * config.width + 4 * config.ffn)
    values += _layers(config, "a") * config.heads * keys_kept
    return 4 * (5 * (parameter_count(config) - tables) + 4 * tables) + value_bytes * tokens * values


def peak_flops(hardware_name: str) -> float | None:
    return next((1e12 * rate for name, rate in GPU_PEAKS.items() if name in hardware_name), None)

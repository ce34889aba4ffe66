"""A model's parameters and FLOPs, counted without building it."""

from __future__ import annotations

from ivme_train.config.sections import ModelConfig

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


def _block_matrices(config: ModelConfig) -> int:
    kv_width = config.key_value_heads * config.head_dim
    return config.width * (2 * config.width + 2 * kv_width + 3 * config.ffn)


def parameter_count(config: ModelConfig) -> int:
    gains = 2 * config.width + 2 * config.head_dim * config.qk_norm
    embeddings = config.vocab_size * config.width * (2 - config.tie_embeddings)
    return config.layers * (_block_matrices(config) + gains) + embeddings + config.width


def flops_per_token(config: ModelConfig, seq_len: int, causal: bool = False) -> int:
    """Forward and backward, as the PaLM paper counts them (arXiv:2204.02311, appendix B).

    By that convention attention counts in full, unless `causal` halves it.
    """
    matrices = config.layers * _block_matrices(config) + config.width * config.vocab_size
    return 6 * matrices + (6 if causal else 12) * config.layers * config.width * seq_len


def peak_flops(hardware_name: str) -> float | None:
    return next((1e12 * rate for name, rate in GPU_PEAKS.items() if name in hardware_name), None)

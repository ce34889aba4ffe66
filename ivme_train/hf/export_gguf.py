"""A GGUF file for llama.cpp.

It is written directly, because llama.cpp's converter knows tokenizers by their hashes and so
rejects a newly trained one.
"""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from ivme_train.config.model import ModelConfig
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import import_extra
from ivme_train.hf.adapter import architecture
from ivme_train.hf.gguf_tokenizer import add_tokenizer, tokenizer_refusal
from ivme_train.hf.llama import stock_weights
from ivme_train.model.stock import beyond_stock, stock_class
from ivme_train.model.transformer import KERNEL_SIZE, rope_stretch
from ivme_train.runs.trained import Trained

Q8_BLOCK = 32
COMPANIONS_KEY = "ivme.companion_sha256"
# Converters and llama-quantize order their keys otherwise, so a user's own GGUF differs here.
_FIRST_KEYS = ["architecture", "name", "file_type", "quantization_version"]


def companion_hashes(path: Path) -> list[str] | None:
    """Those of the files that were exported beside it. None if we did not write this file."""
    reader = import_extra("gguf", "gguf").GGUFReader
    try:
        fields = reader(path).fields
    except (ValueError, IndexError, KeyError):
        return None
    keys = [key for key in fields if not key.startswith("GGUF.")]
    if keys[: len(_FIRST_KEYS)] != [f"general.{key}" for key in _FIRST_KEYS]:
        return None
    return fields[COMPANIONS_KEY].contents() if COMPANIONS_KEY in fields else []


def gguf_refusal(config: ModelConfig, tokenizer: Tokenizer) -> str | None:
    """Why llama.cpp could not run this model, if it could not."""
    if kind := architecture(config):
        return f"llama.cpp's own converter makes that of a {kind}, from the hf export."
    if options := beyond_stock(config):
        named = ", ".join(f"{key}={value}".lower() for key, value in options.items())
        return f"llama.cpp has no model with {named}{' (XSA)' if config.xsa else ''}."
    return tokenizer_refusal(tokenizer)


def write_gguf(trained: Trained, path: Path, dtype: str, companions: list[str]) -> None:
    gguf = import_extra("gguf", "gguf")
    config = trained.model.config
    kind = str(stock_class(config))
    writer = gguf.GGUFWriter(path, kind)
    writer.add_name(trained.folder.path.name.encode(errors="replace").decode())
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{dtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.ffn)
    writer.add_head_count(config.heads)
    if kind == "lfm2":  # A layer without key heads is a convolution.
        heads = [config.key_value_heads if layer == "a" else 0 for layer in config.layer_kinds]
        writer.add_head_count_kv(heads)
        writer.add_shortconv_l_cache(KERNEL_SIZE)
    else:
        writer.add_head_count_kv(config.key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_array(COMPANIONS_KEY, companions)
    for_chat = bool(trained.checkpoint.inputs.has_chats)
    add_tokenizer(gguf, writer, trained.tokenizer, config.vocab_size, for_chat)
    if config.rope_scaling:
        frequencies = config.rope_theta ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        writer.add_tensor(
            "rope_freqs.weight", rope_stretch(frequencies, *config.rope_scaling).numpy()
        )

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config.layers)
    for name, weight in stock_weights(config, trained.model.state_dict()).items():
        if kind == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _with_adjacent_rope_pairs(weight, config.head_dim)
        fits_blocks = weight.size(-1) % Q8_BLOCK == 0
        stored = "F32" if weight.ndim != 2 else dtype.upper() if fits_blocks else "F16"
        quantization = gguf.GGMLQuantizationType[stored]
        gguf_name = names.get_name(name, try_suffixes=[".weight"])
        values = (weight.flatten(1) if weight.ndim == 3 else weight).numpy()
        writer.add_tensor(gguf_name, gguf.quantize(values, quantization), raw_dtype=quantization)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _with_adjacent_rope_pairs(weight: Tensor, head_dim: int) -> Tensor:
    """llama.cpp's Llama rotates dimensions 2i and 2i + 1 together. Its Qwen3 does as we do."""
    return weight.view(-1, 2, head_dim // 2, weight.size(1)).transpose(1, 2).reshape(weight.shape)

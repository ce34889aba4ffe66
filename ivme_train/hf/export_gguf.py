"""Writes a GGUF file for llama.cpp.

We write it directly, because llama.cpp's converter knows tokenizers by their hashes and so
rejects a newly trained one.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ivme_train.config.model import ModelConfig
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import import_extra
from ivme_train.hf.adapter import architecture
from ivme_train.hf.gguf_tokenizer import add_tokenizer, tokenizer_refusal
from ivme_train.hf.stock import beyond_stock, stock_class, stock_weights
from ivme_train.model.transformer import KERNEL_SIZE, rope_stretch
from ivme_train.runs.trained import Trained

Q8_BLOCK = 32  # q8_0 quantises a row in blocks of this many weights.
COMPANIONS_KEY = "ivme.companion_sha256"
# Converters and llama-quantize order their keys otherwise, so a user's own GGUF differs here.
_FIRST_KEYS = ["architecture", "name", "file_type", "quantization_version"]


def companion_hashes(path: Path) -> list[str] | None:
    """Return the hashes of the files exported beside this GGUF, or None if we did not write it."""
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
    """Return why llama.cpp could not run this model, or None if it could."""
    kind = architecture(config)
    if kind:
        return f"llama.cpp's own converter makes that of a {kind}, from the hf export."
    options = beyond_stock(config)
    if options:
        named = ", ".join(f"{key}={str(value).lower()}" for key, value in options.items())
        return f"llama.cpp has no model with {named}{' (XSA)' if config.xsa else ''}."
    return tokenizer_refusal(tokenizer)


def write_gguf(trained: Trained, path: Path, dtype: str, companions: list[str]) -> None:
    """Write the model as "f16" or "q8_0". `companions` are the hashes of the files beside it."""
    gguf = import_extra("gguf", "gguf")
    config = trained.model.config
    writer = gguf.GGUFWriter(path, stock_class(config))
    writer.add_name(trained.folder.path.name.encode(errors="replace").decode())
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{dtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    writer.add_array(COMPANIONS_KEY, companions)
    for_chat = bool(trained.checkpoint.inputs.has_chats)
    add_tokenizer(gguf, writer, trained.tokenizer, config.vocab_size, for_chat)
    _add_weights(gguf, writer, config, trained.model.state_dict(), dtype)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_shape(writer: Any, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.ffn)
    writer.add_head_count(config.heads)
    if stock_class(config) == "lfm2":  # A layer without key heads is a convolution.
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


def _add_weights(
    gguf: Any, writer: Any, config: ModelConfig, weights: dict[str, Tensor], dtype: str
) -> None:
    if config.rope_scaling:  # llama.cpp takes Llama 3's scaling as one factor for each frequency.
        frequencies = config.rope_theta ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        factors = rope_stretch(frequencies, *config.rope_scaling)
        writer.add_tensor("rope_freqs.weight", factors.numpy())

    kind = str(stock_class(config))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config.layers)
    for name, weight in stock_weights(config, weights).items():
        if kind == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _with_adjacent_rope_pairs(weight, config.head_dim)
        quantization = gguf.GGMLQuantizationType[_stored_type(weight, dtype)]
        gguf_name = names.get_name(name, try_suffixes=[".weight"])
        values = (weight.flatten(1) if weight.ndim == 3 else weight).numpy()
        writer.add_tensor(gguf_name, gguf.quantize(values, quantization), raw_dtype=quantization)


def _stored_type(weight: Tensor, dtype: str) -> str:
    """Return the type to store a weight in. Only rows of whole blocks can be quantised."""
    if weight.ndim != 2:
        return "F32"
    return dtype.upper() if weight.size(-1) % Q8_BLOCK == 0 else "F16"


def _with_adjacent_rope_pairs(weight: Tensor, head_dim: int) -> Tensor:
    """Reorder each head's rows for llama.cpp's Llama, which rotates dimension 2i with 2i + 1."""
    return weight.view(-1, 2, head_dim // 2, weight.size(1)).transpose(1, 2).reshape(weight.shape)

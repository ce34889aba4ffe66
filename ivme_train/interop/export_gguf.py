"""A GGUF file for llama.cpp.

It is written directly, because llama.cpp's converter knows tokenizers by their hashes and so
rejects a newly trained one.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor

from ivme_train.config.sections import ModelConfig
from ivme_train.data.tokenizer import UNUSED_PREFIX, end_id
from ivme_train.errors import import_extra
from ivme_train.interop.llama import stock_weights
from ivme_train.model.size import CONVOLUTION_TAPS
from ivme_train.model.stock import beyond_stock, stock_class
from ivme_train.runs.trained import Trained

# Each chain of pre-tokenizers that llama.cpp implements, and its name there.
PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}
Q8_BLOCK = 32
# No other program that we know of opens a file with these keys in this order.
_OUR_HEADER = re.compile(
    rb"GGUF.{28}general\.architecture.{20,28}general\.name.{20,280}general\.file_type"
    rb".{16}general\.quantization_version.{20,22}\.vocab_size",
    re.DOTALL,
)


def is_our_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_OUR_HEADER.match(file.read(1024)))


def gguf_refusal(config: ModelConfig, tokenizer: Tokenizer) -> str | None:
    """Why llama.cpp could not run this model, if it could not."""
    if options := beyond_stock(config):
        named = ", ".join(f"{key}={value}".lower() for key, value in options.items())
        return f"llama.cpp has no model with {named}{' (XSA)' * config.xsa}."
    if not _pre_tokenizer(json.loads(tokenizer.to_str())):
        return "llama.cpp needs a byte-level BPE that splits words as GPT-2 or SmolLM does."
    return None


def write_gguf(trained: Trained, path: Path, dtype: str) -> None:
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
    if kind == "lfm2":  # a layer without key heads is a convolution
        writer.add_head_count_kv([config.key_value_heads * (k == "a") for k in config.layer_kinds])
        writer.add_shortconv_l_cache(CONVOLUTION_TAPS)
    else:
        writer.add_head_count_kv(config.key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    _add_tokenizer(gguf, writer, trained.tokenizer, config.vocab_size)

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


def _pre_tokenizer(saved: dict[str, Any]) -> str | None:
    outer = saved["pre_tokenizer"] or {"type": None}
    chain = outer.get("pretokenizers", [outer])
    name = PRE_TOKENIZERS.get(tuple(part["type"] for part in chain))
    is_standard = all(
        part.get("use_regex", True)
        and part.get("individual_digits", True)
        and not part.get("add_prefix_space")
        for part in chain
    )
    is_plain_bpe = saved["model"]["type"] == "BPE" and not saved["normalizer"]
    return name if is_standard and is_plain_bpe else None


def _add_tokenizer(gguf: Any, writer: Any, tokenizer: Tokenizer, size: int) -> None:
    saved, end = json.loads(tokenizer.to_str()), end_id(tokenizer)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(saved))
    tokens = [tokenizer.id_to_token(i) or f"{UNUSED_PREFIX}{i}|>" for i in range(size)]
    types = ["UNUSED" if token.startswith(UNUSED_PREFIX) else "NORMAL" for token in tokens]
    for added in saved["added_tokens"]:
        types[added["id"]] = "CONTROL" if added["special"] else "USER_DEFINED"
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType[name] for name in types])
    # llama.cpp insists on a merge, so a tokenizer of bytes gets one that can never apply.
    merges = saved["model"]["merges"] or [[tokens[end], tokens[end]]]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(end)
    writer.add_eos_token_id(end)
    writer.add_add_bos_token(False)

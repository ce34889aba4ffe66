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

from ivme_train.data.tokenizer import UNUSED_PREFIX, end_id
from ivme_train.errors import InputError, import_extra
from ivme_train.interop.llama import architecture, llama_name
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


def write_gguf(trained: Trained, path: Path, dtype: str) -> None:
    gguf = import_extra("gguf", "gguf")
    config = trained.model.config
    kind = architecture(config)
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
    writer.add_head_count_kv(config.key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    _add_tokenizer(gguf, writer, trained.tokenizer, config.vocab_size)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config.layers)
    for name, weight in trained.model.state_dict().items():
        if kind == "llama" and name.endswith(("attn.q.weight", "attn.k.weight")):
            weight = _with_adjacent_rope_pairs(weight, config.head_dim)
        fits_blocks = weight.size(-1) % Q8_BLOCK == 0
        stored = "F32" if weight.ndim == 1 else dtype.upper() if fits_blocks else "F16"
        quantization = gguf.GGMLQuantizationType[stored]
        gguf_name = names.get_name(llama_name(name), try_suffixes=[".weight"])
        writer.add_tensor(
            gguf_name, gguf.quantize(weight.numpy(), quantization), raw_dtype=quantization
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _with_adjacent_rope_pairs(weight: Tensor, head_dim: int) -> Tensor:
    """llama.cpp's Llama rotates dimensions 2i and 2i + 1 together. Its Qwen3 does as we do."""
    return weight.view(-1, 2, head_dim // 2, weight.size(1)).transpose(1, 2).reshape(weight.shape)


def _pre_tokenizer(saved: dict[str, Any]) -> str:
    outer = saved["pre_tokenizer"] or {"type": None}
    chain = outer.get("pretokenizers", [outer])
    name = PRE_TOKENIZERS.get(tuple(part["type"] for part in chain))
    is_standard = all(
        part.get("use_regex", True)
        and part.get("individual_digits", True)
        and not part.get("add_prefix_space")
        for part in chain
    )
    if not (name and is_standard) or saved["normalizer"] or saved["model"]["type"] != "BPE":
        raise InputError(
            "GGUF export needs a byte-level BPE that splits words as GPT-2 or SmolLM does, and "
            "this run's tokenizer is not one. Use --format hf."
        )
    return name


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

"""A tokenizer in llama.cpp's terms. It has a few fixed ways to split text, known by name."""

from __future__ import annotations

import json
import re
from typing import Any

from ivme_train.data.tokenize.tokenizer import UNUSED_PREFIX, Tokenizer

SENTENCEPIECE = "sentencepiece"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Each chain of normalizers and pre-tokenizers, and its name there.
CHAINS: dict[tuple[str | None, ...], str] = {
    ("ByteLevel words",): "gpt-2",
    ("Digits", "ByteLevel words"): "smollm",
    (_LLAMA3_WORDS, "ByteLevel"): "llama-bpe",
    (_LLAMA3_WORDS.replace("{1,3}", ""), "ByteLevel"): "qwen2",
    ("Prepend ▁", "Replace ▁"): SENTENCEPIECE,
    ("Metaspace ▁",): SENTENCEPIECE,
}
GENERATION_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def _step(part: dict[str, Any]) -> str | None:
    """Any setting that llama.cpp lacks makes it a step that is in no chain."""
    match part:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "ByteLevel words" if part.get("use_regex", True) else "ByteLevel"
        case {"type": "Digits", "individual_digits": True}:
            return "Digits"
        case {"type": "Split", "pattern": {"Regex": str(words)}, "behavior": "Isolated"}:
            return words
        case {"type": "Prepend", "prepend": "▁"}:
            return "Prepend ▁"
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return "Replace ▁"
        case {
            "type": "Metaspace",
            "replacement": "▁",
            "split": False,
            "prepend_scheme": "first" | "always",
        }:
            return "Metaspace ▁"
    return None


def _chain_name(saved: dict[str, Any]) -> str | None:
    parts: list[dict[str, Any]] = []
    for key, inner in (("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers")):
        parts += saved[key].get(inner, [saved[key]]) if saved[key] else []
    name = CHAINS.get(tuple(_step(part) for part in parts if part["type"] != "NFC"))
    model = saved["model"]
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    has_bytes = name != SENTENCEPIECE or model.get("byte_fallback")
    return name if model["type"] == "BPE" and has_bytes and not has_affixes else None


def tokenizer_refusal(tokenizer: Tokenizer) -> str | None:
    if not _chain_name(json.loads(tokenizer.json)) or len(tokenizer.begin_ids) > 1:
        return "llama.cpp needs a BPE like ours, GPT-2's, SmolLM's, Llama's or Qwen's."
    return None


def add_tokenizer(gguf: Any, writer: Any, tokenizer: Tokenizer, size: int) -> None:
    backend = tokenizer.backend
    saved = json.loads(backend.to_str())
    tokens = [backend.id_to_token(i) or f"{UNUSED_PREFIX}{i}|>" for i in range(size)]
    types = ["UNUSED" if token.startswith(UNUSED_PREFIX) else "NORMAL" for token in tokens]
    merges = saved["model"]["merges"]
    if (name := _chain_name(saved)) == SENTENCEPIECE:
        # It merges whichever pair makes the token with the highest score.
        first = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(first.get(token, len(merges))) for token in tokens])
        is_byte = re.compile(r"<0x[0-9A-F]{2}>").fullmatch
        types = [
            "BYTE" if is_byte(token) else kind for token, kind in zip(tokens, types, strict=True)
        ]
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(name)
        # llama.cpp insists on a merge, so a tokenizer of bytes gets one that can never apply.
        writer.add_token_merges(
            [" ".join(pair) for pair in merges or [[tokens[tokenizer.end_id]] * 2]]
        )
    for added in saved["added_tokens"]:
        if types[added["id"]] != "BYTE":
            types[added["id"]] = "CONTROL" if added["special"] else "USER_DEFINED"
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType[kind] for kind in types])
    for key, token in tokenizer.named_tokens.items():
        getattr(writer, f"add_{key}_id")(backend.token_to_id(token))
    writer.add_add_bos_token(bool(tokenizer.begin_ids))
    if template := tokenizer.settings.chat_template:
        writer.add_chat_template(template)
        writer.add_eot_token_id(tokenizer.stop_ids[0])
    for key, theirs in GENERATION_KEYS.items():
        value = tokenizer.settings.generation.get(key)
        if isinstance(value, int | float) and (
            add := getattr(writer, f"add_sampling_{theirs}", None)
        ):
            add(value)

"""Describes a tokenizer to llama.cpp.

llama.cpp does not read tokenizer.json. It has a few fixed ways to split text into words, which it
knows by name, so we must recognise ours as one of them.
"""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from ivme_train.data.tokenize.loading import SINGLE_DIGIT_PATTERNS, WORD_PATTERNS
from ivme_train.data.tokenize.template import render_chat
from ivme_train.data.tokenize.tokenizer import UNUSED_PREFIX, Tokenizer

SENTENCEPIECE = "sentencepiece"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Each sequence of normalizers and pre-tokenizers that llama.cpp has, with its name there.
CHAINS: dict[tuple[str | None, ...], str] = {
    ("ByteLevel words",): "gpt-2",
    (*WORD_PATTERNS, "ByteLevel"): "deepseek-v3",
    (*SINGLE_DIGIT_PATTERNS, "ByteLevel"): "qwen35",
    ("Digits", "ByteLevel words"): "smollm",
    (_LLAMA3_WORDS, "ByteLevel"): "llama-bpe",
    (_LLAMA3_WORDS.replace("{1,3}", ""), "ByteLevel"): "qwen2",
    ("Prepend ▁", "Replace ▁"): SENTENCEPIECE,
    ("Metaspace ▁",): SENTENCEPIECE,
}
GENERATION_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def _step(part: dict[str, Any]) -> str | None:
    """Return a normalizer or a pre-tokenizer as CHAINS spells it, or None if llama.cpp lacks it."""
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
    """Return llama.cpp's name for the way that this tokenizer.json splits text, if it has one."""
    parts: list[dict[str, Any]] = []
    for key, inner in (("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers")):
        parts += saved[key].get(inner, [saved[key]]) if saved[key] else []
    name = CHAINS.get(tuple(_step(part) for part in parts if part["type"] != "NFC"))
    model = saved["model"]
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    has_bytes = name != SENTENCEPIECE or model.get("byte_fallback")
    return name if model["type"] == "BPE" and has_bytes and not has_affixes else None


def is_qwens(tokenizer: Tokenizer) -> bool:
    """Return whether the tokenizer normalizes and splits text as Qwen's does."""
    return tokenizer.normalizes_to_nfc and _chain_name(json.loads(tokenizer.json)) == "qwen2"


def tokenizer_refusal(tokenizer: Tokenizer) -> str | None:
    """Return why llama.cpp could not reproduce this tokenizer, or None if it could."""
    if not _chain_name(json.loads(tokenizer.json)) or len(tokenizer.begin_ids) > 1:
        return "llama.cpp needs a BPE like ours, GPT-2's, SmolLM's, Llama's or Qwen's."
    return None


class PromptStyle(NamedTuple):
    """What llama.cpp adds to every prompt, whether that is a conversation or plain text."""

    adds_bos: bool
    adds_space: bool  # At the start, and also after each special token.
    template_prefix: str = ""


def prompt_style(tokenizer: Tokenizer, for_chat: bool) -> PromptStyle:
    """Return the style under which conversations, or else plain text, get the ids of training."""
    is_sentencepiece = _chain_name(json.loads(tokenizer.json)) == SENTENCEPIECE
    if not for_chat:
        return PromptStyle(bool(tokenizer.begin_ids), is_sentencepiece)

    def encode(text: str) -> list[int]:
        return list(tokenizer.prompt_backend.encode(text, add_special_tokens=False).ids)

    prompt = render_chat(tokenizer, [{"role": "user", "content": "a"}], prompting=True)
    adds_bos = bool(tokenizer.begin_ids) and encode(prompt)[:1] == tokenizer.begin_ids
    end = tokenizer.special_tokens[tokenizer.end_id]
    adds_space = is_sentencepiece and encode(f"{end}a")[1:] == encode("a")
    markers = (token.content for token in tokenizer.backend.get_added_tokens_decoder().values())
    if is_sentencepiece and not adds_space and not prompt.startswith((" ", *markers)):
        # This tokenizer puts a space before the whole text alone, so the template must do that.
        return PromptStyle(adds_bos, adds_space, " ")
    return PromptStyle(adds_bos, adds_space)


def add_tokenizer(gguf: Any, writer: Any, tokenizer: Tokenizer, size: int, for_chat: bool) -> None:
    """Add the vocabulary, padded to `size`, and the settings for prompting and generating."""
    _add_vocabulary(gguf, writer, tokenizer, size)
    _add_special_ids(writer, tokenizer)
    style = prompt_style(tokenizer, for_chat)
    writer.add_add_bos_token(style.adds_bos)
    writer.add_add_space_prefix(style.adds_space)
    if tokenizer.settings.chat_template:
        prefix = f"{{{{ '{style.template_prefix}' }}}}" if style.template_prefix else ""
        writer.add_chat_template(prefix + tokenizer.settings.chat_template)
    for key, their_key in GENERATION_KEYS.items():
        value = tokenizer.settings.generation.get(key)
        if isinstance(value, int | float):
            getattr(writer, f"add_sampling_{their_key}")(value)


def _add_vocabulary(gguf: Any, writer: Any, tokenizer: Tokenizer, size: int) -> None:
    saved = json.loads(tokenizer.backend.to_str())
    tokens = [tokenizer.backend.id_to_token(i) or f"{UNUSED_PREFIX}{i}|>" for i in range(size)]
    types = ["UNUSED" if token.startswith(UNUSED_PREFIX) else "NORMAL" for token in tokens]
    merges = saved["model"]["merges"]
    chain = _chain_name(saved)
    if chain == SENTENCEPIECE:
        # This kind merges whichever pair makes the token with the highest score.
        first_rank = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(first_rank.get(token, len(merges))) for token in tokens])
        for index, token in enumerate(tokens):
            if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                types[index] = "BYTE"
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(chain)
        # llama.cpp insists on a merge, so a tokenizer of bytes gets one that can never apply.
        end = tokens[tokenizer.end_id]
        writer.add_token_merges([" ".join(pair) for pair in merges or [(end, end)]])
    for added in saved["added_tokens"]:
        if types[added["id"]] != "BYTE":
            types[added["id"]] = "CONTROL" if added["special"] else "USER_DEFINED"
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType[kind] for kind in types])


def _add_special_ids(writer: Any, tokenizer: Tokenizer) -> None:
    for key, token in tokenizer.named_tokens.items():
        getattr(writer, f"add_{key}_id")(tokenizer.backend.token_to_id(token))
    # Generation ends at the EOS token, and at those for the end of a turn and of a message.
    eos = tokenizer.backend.token_to_id(tokenizer.named_tokens["eos_token"])
    other_stops = [stop for stop in tokenizer.stop_ids if stop != eos]
    adders = (writer.add_eot_token_id, writer.add_eom_token_id)
    for add, stop in zip(adders, other_stops, strict=False):
        add(stop)

"""Trains a tokenizer, or loads one with its companion files."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from ivme_train.config.checks import check
from ivme_train.data.read.hub import model_file
from ivme_train.data.tokenize.tokenizer import (
    END_OF_TEXT,
    UNUSED_PREFIX,
    Tokenizer,
    TokenizerSettings,
    parse_backend,
)
from ivme_train.errors import InputError
from ivme_train.files import read_json
from ivme_train.migrations import migrate
from ivme_train.migrations.runs import tokenizer_settings_file

NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
BYTE_VOCAB_SIZE = 257  # The 256 bytes and the end token.
_LONG_RUN = re.compile(r"\S{256}|\s{256}")

# llama.cpp splits text only in ways that it knows by name. These two keep combining marks with
# their letters. The first is its "deepseek-v3", in which it does not count ~ as a symbol.
WORD_PATTERNS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|(?:~|[^\r\n\p{L}\p{P}\p{S}])?[\p{L}\p{M}]+"
    r"| ?[\p{P}\p{S}&&[^~]]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
# This is its "qwen35", in which every digit stands alone.
SINGLE_DIGIT_PATTERNS = (
    r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+"
    r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)


def train_bpe(
    texts: Iterable[str], vocab_size: int, markers: Sequence[str] = (), patterns: Sequence[str] = ()
) -> Tokenizer:
    """Train a byte-level BPE that splits words by each of `patterns` in turn, or as GPT-2 does.

    If the text runs out of merges, unused entries fill the vocabulary, so that the model's size
    does not depend on the text.
    """
    least = BYTE_VOCAB_SIZE + len(markers)
    if vocab_size < least:
        raise InputError(
            f"model.vocab_size={vocab_size} cannot hold the 256 bytes and the end token. "
            f"Use {least} or more."
        )
    backend = tokenizers.Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not patterns)
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes]) if splits else to_bytes
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT, *markers],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_with_short_words(texts), trainer)
    saved = json.loads(backend.to_str())
    vocab = saved["model"]["vocab"]
    vocab |= {f"{UNUSED_PREFIX}{index}|>": index for index in range(len(vocab), vocab_size)}
    return Tokenizer(Tokenizer(json.dumps(saved)).backend.to_str())


def _with_short_words(texts: Iterable[str]) -> Iterator[str]:
    """Cut the texts inside very long words, on which training would take quadratic time."""
    for text in texts:
        start = 0
        for run in _LONG_RUN.finditer(text):
            yield text[start : run.end()]
            start = run.end()
        yield text[start:]


def load_tokenizer(name: str) -> Tokenizer:
    """Load `bytes`, a tokenizer.json, a folder that holds one, or a Hugging Face name."""
    if name == "bytes":
        return train_bpe([], BYTE_VOCAB_SIZE)
    path = Path(name).expanduser()
    if path.is_dir():
        return _from_files(path / "tokenizer.json", path.joinpath)
    if not path.exists() and path.suffix != ".json":
        problem = f"tokenizer.name={name} is not 'bytes' or a tokenizer.json"
        fetch = functools.partial(model_file, name, problem=problem)
        return _from_files(fetch("tokenizer.json"), fetch)
    # The files beside one with another name may belong to another tokenizer.
    return _from_files(path, path.with_name if path.name == "tokenizer.json" else path.joinpath)


def _from_files(path: Path, beside: Callable[[str], Path]) -> Tokenizer:
    """Load a tokenizer.json. `beside` gives the path of a companion file, or raises InputError."""

    def companion(file: str) -> Path:
        with contextlib.suppress(InputError):
            return beside(file)
        return path / file  # No such file can exist.

    try:
        text = path.read_bytes().decode("utf-8-sig")
        ours = companion(tokenizer_settings_file(path.parent).name)
        if ours.is_file():  # It lies in one of our runs.
            stored = migrate("tokenizer_settings", read_json(ours), ours)
            settings = check(TokenizerSettings, stored, ours.name)
        else:
            settings = _makers_settings(parse_backend(text), companion)
        tokenizer = Tokenizer(text, settings)
        return Tokenizer(tokenizer.backend.to_str(), replace(settings, is_checked=True))
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the tokenizer {path}: {error}. Check the path.") from error
    except InputError as error:
        raise InputError(f"Cannot use {path}: {error}") from error


def _makers_settings(
    backend: tokenizers.Tokenizer, companion: Callable[[str], Path]
) -> TokenizerSettings:
    """Gather the settings from the files that transformers saves beside a tokenizer."""
    config = read_json(companion("special_tokens_map.json"))
    for key, value in read_json(companion("tokenizer_config.json")).items():
        if value is not None:
            config[key] = value
    spelled = {key: _content(config.get(key)) for key in NAMED_TOKENS}
    named = {k: token for k, token in spelled.items() if backend.token_to_id(token) is not None}
    generation = read_json(companion("generation_config.json"))
    found = {
        "begin": _begin_tokens(backend, config, named),
        "end": named.get("eos_token"),
        "chat_template": _chat_template(config, companion("chat_template.jinja")),
        "named": named,
        "generation": {
            key: value
            for key, value in generation.items()
            if not key.startswith("_") and "version" not in key
        },
    }
    checked: TokenizerSettings = check(TokenizerSettings, found, "its settings")
    return checked


def _begin_tokens(
    backend: tokenizers.Tokenizer, config: dict[str, Any], named: dict[str, str]
) -> list[str]:
    """Return the tokens that come before a text. add_bos_token overrules tokenizer.json."""
    backend.no_padding()
    probe = backend.encode("a")
    is_added = probe.special_tokens_mask
    begin: list[str] = probe.tokens[: is_added.index(0)] if 0 in is_added else []
    if "add_bos_token" not in config:
        return begin
    if not config["add_bos_token"]:
        return []
    return begin or ([named["bos_token"]] if "bos_token" in named else [])


def _chat_template(config: dict[str, Any], file: Path) -> Any:
    """Return the chat template: that of its own file, or else the config's default one."""
    if file.is_file():
        return file.read_text("utf-8-sig") or None
    template = config.get("chat_template")
    if isinstance(template, list):  # There are several, each with a name.
        template = next((t.get("template") for t in template if t.get("name") == "default"), None)
    return template or None


def _content(token: Any) -> str:
    """Return the text of a token, which a config gives either as text or as a mapping."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else ""

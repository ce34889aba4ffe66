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
    END_TOKENS,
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
            text = _with_all_tokens(text, companion)
            settings = _makers_settings(parse_backend(text), companion)
        tokenizer = Tokenizer(text, settings)
        return Tokenizer(tokenizer.backend.to_str(), replace(settings, is_checked=True))
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the tokenizer {path}: {error}. Check the path.") from error
    except InputError as error:
        raise InputError(f"Cannot use {path}: {error}") from error


def _with_all_tokens(text: str, companion: Callable[[str], Path]) -> str:
    """Return the tokenizer.json with the tokens that only its companion files list.

    The library gives a new token the vocabulary's length as its id, whatever ids are in use. So
    each gap in the ids is filled here, and every token then keeps an id of its own.
    """
    backend = parse_backend(text)
    saved = json.loads(backend.to_str())
    ids = backend.get_vocab(with_added_tokens=False)
    added = {token["content"]: token for token in json.loads(text).get("added_tokens", [])}
    for token in _listed_tokens(companion):
        added.setdefault(token["content"], token)
    tokens = {number: token for token, number in ids.items()}
    for content, token in added.items():
        token["id"] = ids.get(content, token["id"])
        owner = tokens.setdefault(token["id"], content)
        if owner != content:
            raise InputError(
                f"{content} and {owner} both have the id {token['id']}. Give each token its own."
            )
    vocab = saved["model"]["vocab"]
    last_gap = max(set(range(max(tokens, default=0))) - tokens.keys(), default=-1)
    if isinstance(vocab, dict):
        for number in range(max([last_gap, *vocab.values()]) + 1):
            vocab.setdefault(tokens.get(number, f"{UNUSED_PREFIX}{number}|>"), number)
    saved["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    return json.dumps(saved)


def _listed_tokens(companion: Callable[[str], Path]) -> list[dict[str, Any]]:
    """Return the added tokens of added_tokens.json and tokenizer_config.json."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    try:
        listed = {
            int(number): flags | {"content": content}
            for content, number in read_json(companion("added_tokens.json")).items()
        }
        config = read_json(companion("tokenizer_config.json"))
        for number, token in (config.get("added_tokens_decoder") or {}).items():
            own_flags = {key: bool(token.get(key)) for key in flags}
            listed[int(number)] = own_flags | {"content": token["content"]}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"its list of added tokens is not valid ({error!r}).") from error
    return [token | {"id": number} for number, token in listed.items()]


def without_spare_tokens(tokenizer: Tokenizer, rows: int) -> Tokenizer:
    """Drop added tokens that have no row in a model's embedding, if nothing uses them.

    Gemma 3's text models have such a token, which stands for an image.
    """
    saved, settings = json.loads(tokenizer.json), tokenizer.settings
    used = [*settings.begin, settings.end]
    spare = {
        token["content"]
        for token in saved["added_tokens"]
        if token["id"] >= rows
        and token["content"] not in used
        and token["content"] not in (settings.chat_template or "")
    }
    if not spare:
        return tokenizer
    saved["added_tokens"] = [t for t in saved["added_tokens"] if t["content"] not in spare]
    vocab = saved["model"]["vocab"]
    if isinstance(vocab, dict):
        saved["model"]["vocab"] = {
            token: number
            for token, number in vocab.items()
            if number < rows or not (token in spare or token.startswith(UNUSED_PREFIX))
        }
    named = {key: token for key, token in settings.named.items() if token not in spare}
    return Tokenizer(parse_backend(json.dumps(saved)).to_str(), replace(settings, named=named))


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
    generation = {
        key: value
        for key, value in read_json(companion("generation_config.json")).items()
        if not key.startswith("_") and "version" not in key
    }

    # A model's config may name further stop tokens. It often has a default id that means nothing
    # for this tokenizer, so only added tokens count.
    added = backend.get_added_tokens_decoder()
    stops = _eos_ids(generation)
    more = [
        i for i in _eos_ids(read_json(companion("config.json"))) if i in added and i not in stops
    ]
    if more:
        stops += more
        generation["eos_token_id"] = stops
    end = named.get("eos_token")
    if not end and all(backend.token_to_id(token) is None for token in END_TOKENS):
        end = next((added[number].content for number in stops if number in added), None)

    found = {
        "begin": _begin_tokens(backend, config, named),
        "end": end,
        "chat_template": _chat_template(config, companion("chat_template.jinja")),
        "named": named,
        "generation": generation,
    }
    checked: TokenizerSettings = check(TokenizerSettings, found, "its settings")
    return checked


def _eos_ids(config: dict[str, Any]) -> list[int]:
    """Return a config's eos_token_id, which may be one id or several, as a list."""
    ids = config.get("eos_token_id")
    return [i for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int)]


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

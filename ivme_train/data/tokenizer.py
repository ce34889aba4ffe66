"""Trains or loads a tokenizer. Every tokenizer here has an end-of-document token."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ivme_train.errors import InputError
from ivme_train.files import checksum

END_OF_TEXT = "<|endoftext|>"
END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
UNUSED_PREFIX = "<|unused_"
BYTE_VOCAB_SIZE = 257
# BPE training takes time quadratic in a word's length.
_LONG_RUN = re.compile(r"\S{256}|\s{256}")


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """A byte-level BPE that splits words as GPT-2 does, which llama.cpp can reproduce.

    If the text runs out of merges, unused entries fill the vocabulary, so that the model's size
    does not depend on the text.
    """
    if vocab_size < BYTE_VOCAB_SIZE:
        raise InputError(
            f"model.vocab_size={vocab_size} cannot hold the 256 bytes and the end token. "
            f"Use {BYTE_VOCAB_SIZE} or more."
        )
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_with_short_words(texts), trainer)
    saved = json.loads(tokenizer.to_str())
    vocab = saved["model"]["vocab"]
    vocab |= {f"{UNUSED_PREFIX}{index}|>": index for index in range(len(vocab), vocab_size)}
    return from_json(json.dumps(saved), "the trained tokenizer")


def _with_short_words(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        start = 0
        for run in _LONG_RUN.finditer(text):
            yield text[start : run.end()]
            start = run.end()
        yield text[start:]


def load_tokenizer(name: str) -> Tokenizer:
    """`bytes`, a tokenizer.json, a folder that holds one, or a Hugging Face name."""
    if name == "bytes":
        return train_bpe([], BYTE_VOCAB_SIZE)
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "tokenizer.json"
    elif not path.exists() and path.suffix != ".json":
        path = _download(name)
    try:
        return from_json(path.read_bytes().decode("utf-8-sig"), str(path))
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the tokenizer {path}: {error}. Check the path.") from error


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "tokenizer.json"))
    except Exception as error:
        raise InputError(
            f"tokenizer.name={name} is not 'bytes', a tokenizer.json, or a Hugging Face model "
            f"that can be reached and has one: {error}"
        ) from error


def from_json(text: str, origin: str) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise InputError(f"{origin} is not a valid tokenizer.json: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    end_token = next((t for t in END_TOKENS if tokenizer.token_to_id(t) is not None), END_OF_TEXT)
    tokenizer.add_special_tokens([end_token])
    tokenizer.encode_special_tokens = True  # "<|endoftext|>" inside a document stays text
    return tokenizer


@functools.lru_cache(maxsize=4)
def tokenizer_sha256(text: str) -> str:
    """Of the content, however the JSON is laid out."""
    return checksum(json.loads(text))


def end_id(tokenizer: Tokenizer) -> int:
    return int(next(i for i in map(tokenizer.token_to_id, END_TOKENS) if i is not None))


def vocab_size(tokenizer: Tokenizer) -> int:
    return int(max(tokenizer.get_vocab().values())) + 1

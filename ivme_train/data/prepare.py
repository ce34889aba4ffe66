"""Text to memory-mapped tokens, once. Cache entries are named by content."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
from tokenizers import Tokenizer

from ivme_train.config.sections import DataConfig, TokenizerConfig
from ivme_train.data.encode import write_tokens
from ivme_train.data.location import cache_folder, cache_path
from ivme_train.data.split import SplitText
from ivme_train.data.tokenizer import UNUSED_PREFIX, from_json, load_tokenizer, train_bpe
from ivme_train.data.tokens import DamagedCache, Tokens
from ivme_train.errors import InputError, IvmeError
from ivme_train.events import Listener
from ivme_train.files import (
    atomic,
    discard,
    read_json,
    remove_partials,
    sealed,
    unsealed,
    write_json,
)

# Checking this many takes milliseconds. The rest are checked as training reads them.
TOKENS_CHECKED_AT_ONCE = 2**25


@dataclass(frozen=True)
class Dataset:
    """Plain data, so that a sweep can hand its jobs exactly the text that it checked."""

    tokenizer_json: str
    folder: Path
    dtype: str
    facts: dict[str, Any]  # `data` in summary.json
    notes: list[str]  # what was left out, for the user to see

    @property
    def tokenizer(self) -> Tokenizer:
        return from_json(self.tokenizer_json, "The tokenizer")

    def tokens(self, split: str) -> Tokens:
        return Tokens(self.folder / f"{split}.bin", self.dtype, self.facts[f"{split}_tokens"])

    def is_intact(self) -> bool:
        try:
            for split in ("train", "val"):
                self.tokens(split)[:TOKENS_CHECKED_AT_ONCE]
        except (OSError, ValueError, DamagedCache):
            return False
        return True


def prepare(
    config: DataConfig,
    tokenizing: TokenizerConfig,
    vocab_size: int,
    listener: Listener,
    tokenizer_json: str | None = None,
) -> Dataset:
    """A given tokenizer, such as a resumed run's own, takes the place of the configured one."""
    try:
        text = SplitText(config, listener)
        tokenizer_json = tokenizer_json or _tokenizer_json(tokenizing, vocab_size, text, listener)
        tokenizer = from_json(tokenizer_json, "The tokenizer")
        entry = cache_path("tokens", text.identity, json.loads(tokenizer_json))
        with _exclusive(entry, listener):
            folder, notes = entry / "data", _notes(text, tokenizer)
            facts = unsealed(read_json(folder / "facts.json"))
            if not (facts and Dataset("", folder, facts["dtype"], facts, []).is_intact()):
                facts = _tokenise(text, tokenizer, folder, listener)
    except OSError as error:
        raise IvmeError(
            f"Cannot write the token cache in {cache_folder()}: {error.strerror}. "
            "Make room there, or set IVME_CACHE to another folder."
        ) from error
    if not facts["val_tokens"]:
        raise InputError("The tokenizer finds no tokens in the validation text. Choose another.")
    survey, dtype = text.readings[0].survey, facts.pop("dtype")
    totals = {"documents": survey.documents, "bytes": survey.bytes, "val_digest": text.val_digest}
    return Dataset(tokenizer_json, folder, dtype, totals | facts, notes)


@contextlib.contextmanager
def _exclusive(entry: Path, listener: Listener) -> Iterator[None]:
    entry.mkdir(exist_ok=True)
    lock = filelock.FileLock(entry / ".lock")
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        with listener.task("Waiting for another process that prepares the same data"):
            lock.acquire()
    try:
        remove_partials(entry)
        yield
    finally:
        lock.release()


def _tokenizer_json(config: TokenizerConfig, size: int, text: SplitText, listener: Listener) -> str:
    if config.name:
        return str(load_tokenizer(config.name).to_str())
    entry = cache_path("tokenizers", text.identity, size, config.sample_bytes)
    with _exclusive(entry, listener):
        if not (cached := unsealed(read_json(entry / "trained.json"))):
            with listener.task("Training the tokenizer", text.bytes) as advance:
                trained = train_bpe(text.training_sample(config.sample_bytes, advance), size)
            cached = {"tokenizer": trained.to_str()}
            write_json(entry / "trained.json", sealed(cached))
    return str(cached["tokenizer"])


def _tokenise(
    text: SplitText, tokenizer: Tokenizer, folder: Path, listener: Listener
) -> dict[str, Any]:
    if folder.exists():
        discard(folder)
    with atomic(folder) as partial, listener.task("Tokenising", text.bytes) as advance:
        partial.mkdir()
        facts = write_tokens(text.pieces(advance), tokenizer, partial)
        write_json(partial / "facts.json", sealed(facts))
    return facts


def _notes(text: SplitText, tokenizer: Tokenizer) -> list[str]:
    notes = [note for reading in text.readings for note in reading.skip_notes()]
    if text.readings[0].survey.capped:
        notes.append("Stopped reading at data.max_bytes. Raise it to use more of the text.")
    if unused := sum(token.startswith(UNUSED_PREFIX) for token in tokenizer.get_vocab()):
        notes.append(
            f"The text is too small to fill the vocabulary: {unused:,} entries are unused."
        )
    return notes

"""Text to memory-mapped tokens, once. Each source has a cache entry, named by its content."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from ivme_train.config.data import TokenizerConfig
from ivme_train.data.cache import cache_folder, cache_path
from ivme_train.data.dataset import Dataset, Source
from ivme_train.data.ready_tokens import from_shards
from ivme_train.data.split.validation import SplitText
from ivme_train.data.texts import Texts, in_source
from ivme_train.data.tokenize.chats import write_chats
from ivme_train.data.tokenize.encode import write_tokens
from ivme_train.data.tokenize.loading import (
    SINGLE_DIGIT_PATTERNS,
    WORD_PATTERNS,
    load_tokenizer,
    train_bpe,
)
from ivme_train.data.tokenize.template import CHATML_MARKERS, for_chat_training, with_chatml
from ivme_train.data.tokenize.tokenizer import UNUSED_PREFIX, Tokenizer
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


def prepare(
    texts: Texts,
    tokenizing: TokenizerConfig,
    vocab_size: int,
    seq_len: int,
    listener: Listener,
    tokenizer: Tokenizer | None = None,
) -> Dataset:
    """A given tokenizer, such as a resumed run's own, takes the place of the configured one."""
    tokenizer = tokenizer or (load_tokenizer(tokenizing.name) if tokenizing.name else None)
    tokenizer = tokenizer or next((own.tokenizer for own, _ in texts.prepared.values()), None)
    if not tokenizer and any(part.format == "tokens" for part in texts.parts.values()):
        raise InputError(
            "Token files do not name their tokenizer. Add tokenizer.name, such as "
            "tokenizer.name=openai-community/gpt2."
        )
    sources = {}
    try:
        tokenizer = tokenizer or _trained(texts, tokenizing, vocab_size, listener)
        tokenizer = tokenizer.with_settings(reads_special=texts.config.special_tokens)
        if texts.has_chats and tokenizer.settings.chat_template and texts.config.version > 2:
            tokenizer = for_chat_training(tokenizer)
        for name, part in texts.parts.items():
            with in_source(name):
                if name in texts.prepared:
                    folder, own_name = texts.prepared[name]
                    sources[name] = folder.source(own_name, tokenizer, seq_len, listener)
                elif name in texts.split:
                    sources[name] = _from_text(texts.split[name], tokenizer, seq_len, listener)
                else:
                    sources[name] = from_shards(texts.shard_files(name), part, tokenizer)
    except OSError as error:
        raise IvmeError(
            f"Cannot write the token cache in {cache_folder()}: {error.strerror}. "
            "Make room there, or set IVME_CACHE to another folder."
        ) from error
    if unused := sum(token.startswith(UNUSED_PREFIX) for token in tokenizer.backend.get_vocab()):
        note = f"The text is too small to fill the vocabulary: {unused:,} entries are unused."
        sources[name].notes.append(note)
    return Dataset(tokenizer, sources)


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


def _trained(texts: Texts, config: TokenizerConfig, size: int, listener: Listener) -> Tokenizer:
    """Each source has an equal claim on the sample, and a small one leaves the rest to others."""
    by_size = sorted(texts.split.values(), key=lambda text: (text.bytes, text.identity))
    identities = [text.identity for text in by_size]

    def sample(advance: Callable[[int], None]) -> Iterator[str]:
        room = config.sample_bytes
        for left, text in zip(itertools.count(len(by_size), -1), by_size, strict=False):
            yield from text.training_sample(room // left, advance)
            room -= min(room // left, text.readings[0].survey.bytes)

    patterns: tuple[str, ...] = WORD_PATTERNS if texts.config.version > 2 else ()
    if config.digits:
        patterns = SINGLE_DIGIT_PATTERNS
    markers = CHATML_MARKERS if texts.has_chats else ()
    entry = cache_path("tokenizers", *identities, size, config.sample_bytes, *patterns)
    with _exclusive(entry, listener):
        if not (cached := unsealed(read_json(entry / "trained.json"))):
            with listener.task("Training the tokenizer", sum(t.bytes for t in by_size)) as advance:
                trained = train_bpe(sample(advance), size, markers, patterns)
            write_json(entry / "trained.json", sealed(cached := {"tokenizer": trained.json}))
    tokenizer = Tokenizer(cached["tokenizer"])
    return with_chatml(tokenizer) if texts.has_chats else tokenizer


def _from_text(text: SplitText, tokenizer: Tokenizer, seq_len: int, listener: Listener) -> Source:
    if text.is_chat and not tokenizer.settings.chat_template:
        raise InputError(
            "These are conversations, and this run has no chat template. Start a new one from it, "
            "with recipe=finetune init_from=RUN."
        )
    packing: object = text.is_chat and seq_len
    if text.is_chat and text.version > 2:
        packing = seq_len, text.version
    entry = cache_path("tokens", text.identity, tokenizer.sha256, packing)
    folder = entry / "data"

    def source(stored: dict[str, Any]) -> Source:
        survey, facts = text.readings[0].survey, dict(stored)
        dtype, notes, warnings = map(facts.pop, ("dtype", "notes", "warnings"))
        notes = [note for reading in text.readings for note in reading.notes()] + notes
        if survey.capped:
            notes.append("Stopped reading at data.max_bytes. Raise it to use more.")
        warnings = [line for reading in text.readings for line in reading.warnings()] + warnings
        totals = {"documents": survey.documents, "bytes": survey.bytes}
        return Source(
            folder, dtype, totals | facts | {"val_digest": text.val_digest}, notes, warnings
        )

    with _exclusive(entry, listener):
        if not (
            (facts := unsealed(read_json(folder / "facts.json"))) and source(facts).is_intact()
        ):
            if folder.exists():
                discard(folder)
            with atomic(folder) as partial, listener.task("Tokenizing", text.bytes) as advance:
                partial.mkdir()
                pieces = text.pieces(advance)
                if text.is_chat:
                    rules: dict[str, Any] = {"version": text.version, "share": text.share}
                    facts = write_chats(pieces, tokenizer, partial, seq_len, **rules)
                else:
                    facts = write_tokens(pieces, tokenizer, partial)
                write_json(partial / "facts.json", sealed(facts))
    if not facts["val_tokens"]:
        raise InputError("The tokenizer finds no tokens in the validation text. Choose another.")
    return source(facts)

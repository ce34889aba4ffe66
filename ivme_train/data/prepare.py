"""Text to memory-mapped tokens, once. Each source has a cache entry, named by its content."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from ivme_train.config.data import TokenizerConfig
from ivme_train.data.cache import cache_folder, cache_path
from ivme_train.data.dataset import Dataset, Facts, Source
from ivme_train.data.split.record import HeldOutRecord, Passage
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
from ivme_train.files import atomic, discard, read_json, remove_partials, write_json

DESCRIPTION = "source.json"  # beside the token files of a cache entry


def prepare(
    texts: Texts,
    tokenizing: TokenizerConfig,
    vocab_size: int,
    seq_len: int,
    listener: Listener,
    tokenizer: Tokenizer | None = None,
) -> Dataset:
    """Return the tokens of every source, from the cache if they are there.

    A given tokenizer, such as a resumed run's own, takes the place of the configured one.
    """
    try:
        tokenizer = tokenizer or _choose_tokenizer(texts, tokenizing, vocab_size, listener)
        tokenizer = _adapt(tokenizer, texts)
        sources = {}
        for name in texts.parts:
            with in_source(name):
                source = _prepare_source(texts, name, tokenizer, seq_len, listener)
            sources[name] = _as_recorded(source, texts.held_out, tokenizer)
    except OSError as error:
        raise IvmeError(
            f"Cannot write the token cache in {cache_folder()}: {error.strerror}. "
            "Make room there, or set IVME_CACHE to another folder."
        ) from error
    if unused := sum(token.startswith(UNUSED_PREFIX) for token in tokenizer.backend.get_vocab()):
        note = f"The text is too small to fill the vocabulary: {unused:,} entries are unused."
        sources[name].notes.append(note)
    return Dataset(tokenizer, sources, texts.held_out.reading_rules if texts.held_out else None)


def _choose_tokenizer(
    texts: Texts, config: TokenizerConfig, vocab_size: int, listener: Listener
) -> Tokenizer:
    """Return the tokenizer that is named, or a prepared folder's, or else a newly trained one."""
    if config.name:
        return load_tokenizer(config.name)
    for folder, _ in texts.prepared.values():
        return folder.tokenizer
    if any(part.format == "tokens" for part in texts.parts.values()):
        raise InputError(
            "Token files do not name their tokenizer. Add tokenizer.name, such as "
            "tokenizer.name=openai-community/gpt2."
        )
    return _train_tokenizer(texts, config, vocab_size, listener)


def _train_tokenizer(
    texts: Texts, config: TokenizerConfig, vocab_size: int, listener: Listener
) -> Tokenizer:
    """Train a BPE on a sample of the training text.

    Each source has an equal claim on the sample, and a small one leaves the rest to the others.
    """
    by_size = sorted(texts.split.values(), key=lambda text: (text.bytes, text.identity))

    def sample(advance: Callable[[int], None]) -> Iterator[str]:
        room = config.sample_bytes
        for index, text in enumerate(by_size):
            claim = room // (len(by_size) - index)
            yield from text.training_sample(claim, advance)
            room -= min(claim, text.main.survey.bytes)

    patterns = SINGLE_DIGIT_PATTERNS if config.digits else WORD_PATTERNS
    markers = CHATML_MARKERS if texts.has_chats else ()
    identities = [text.identity for text in by_size]
    entry = cache_path("tokenizers", identities, vocab_size, config.sample_bytes, patterns)
    with _locked(entry, listener):
        cached = read_json(entry / "trained.json")
        if not cached:
            with listener.task("Training the tokenizer", sum(t.bytes for t in by_size)) as advance:
                trained = train_bpe(sample(advance), vocab_size, markers, patterns)
            cached = {"tokenizer": trained.json}
            write_json(entry / "trained.json", cached)
    tokenizer = Tokenizer(cached["tokenizer"])
    return with_chatml(tokenizer) if texts.has_chats else tokenizer


def _adapt(tokenizer: Tokenizer, texts: Texts) -> Tokenizer:
    """Return the tokenizer with the settings that these texts need. A run's own stays as it is."""
    if texts.held_out and texts.held_out.tokenizer_sha256 == tokenizer.sha256:
        return tokenizer
    tokenizer = tokenizer.with_settings(reads_special=texts.config.special_tokens)
    if texts.has_chats and tokenizer.settings.chat_template:
        return for_chat_training(tokenizer)
    return tokenizer


def _prepare_source(
    texts: Texts, name: str, tokenizer: Tokenizer, seq_len: int, listener: Listener
) -> Source:
    if name in texts.prepared:
        folder, own_name = texts.prepared[name]
        return folder.source(own_name, tokenizer, seq_len, listener)
    if name in texts.split:
        return _from_text(texts.split[name], tokenizer, seq_len, listener)
    return texts.ready_tokens(name, tokenizer).source(texts.held_out)


def _as_recorded(source: Source, held_out: HeldOutRecord | None, tokenizer: Tokenizer) -> Source:
    """Give a source the hashes that its run knows it by, which another release may have made."""
    recorded = held_out.find(source.text_sha256) if held_out else None
    if not held_out or not recorded:
        return source
    facts, notes = dataclasses.replace(source.facts, val_digest=recorded.val_digest), source.notes
    if held_out.tokenizer_sha256 == tokenizer.sha256 and recorded.fingerprint != facts.fingerprint:
        facts = dataclasses.replace(facts, fingerprint=recorded.fingerprint)
        notes = [
            *notes,
            "The text and its held-out part are the run's own, but its token files are not as "
            "they were when it began, so it may not match an unbroken run bit for bit.",
        ]
    return dataclasses.replace(source, facts=facts, notes=notes)


def _from_text(text: SplitText, tokenizer: Tokenizer, seq_len: int, listener: Listener) -> Source:
    if text.is_chat and not tokenizer.settings.chat_template:
        raise InputError(
            "These are conversations, and this run has no chat template. Start a new one from it, "
            "with recipe=finetune init_from=RUN."
        )
    entry = cache_path("tokens", text.identity, tokenizer.sha256, text.is_chat and seq_len)
    with _locked(entry, listener):
        folder = entry / "data"
        source = _read_entry(folder) or _write_entry(folder, text, tokenizer, seq_len, listener)
    if not source.facts.val_tokens:
        raise InputError("The tokenizer finds no tokens in the validation text. Choose another.")

    survey = text.main.survey
    notes = [line for reading in text.readings for line in reading.notes()] + source.notes
    if survey.capped:
        notes.append("Stopped reading at data.max_bytes. Raise it to use more.")
    warnings = [line for reading in text.readings for line in reading.warnings()]
    return dataclasses.replace(
        source,
        facts=dataclasses.replace(source.facts, documents=survey.documents, bytes=survey.bytes),
        notes=notes,
        warnings=warnings + source.warnings,
        text_sha256=text.sha256,
        passages=source.passages or text.passages,
    )


def _read_entry(folder: Path) -> Source | None:
    """Return the source in a cache entry, or None if any of its files is missing."""
    stored = read_json(folder / DESCRIPTION)
    if not stored:
        return None
    stored["facts"] = Facts(**stored["facts"])
    stored["passages"] = tuple(Passage(*passage) for passage in stored["passages"])
    source = Source(folder, **stored)
    return source if source.is_intact() else None


def _write_entry(
    folder: Path, text: SplitText, tokenizer: Tokenizer, seq_len: int, listener: Listener
) -> Source:
    """Tokenize a text into a cache entry, which appears only once it is complete."""
    if folder.exists():
        discard(folder)
    with atomic(folder) as partial, listener.task("Tokenizing", text.bytes) as advance:
        partial.mkdir()
        if text.is_chat:
            source = write_chats(
                text.pieces(advance), tokenizer, partial, seq_len, True, text.share
            )
        else:
            source = write_tokens(text.pieces(advance), tokenizer, partial)
        stored = {key: getattr(source, key) for key in ("dtype", "notes", "warnings", "passages")}
        write_json(partial / DESCRIPTION, stored | {"facts": source.facts.to_dict()})
    return dataclasses.replace(source, folder=folder)


@contextlib.contextmanager
def _locked(entry: Path, listener: Listener) -> Iterator[None]:
    """Keep other processes out of a cache entry, so that it is built only once."""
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

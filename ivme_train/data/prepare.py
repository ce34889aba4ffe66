"""Text to memory-mapped tokens, once. Each source has a cache entry, named by its content."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from ivme_train.config.data import DataConfig, TokenizerConfig
from ivme_train.data.cache import cache_folder, cache_path
from ivme_train.data.dataset import Dataset, Source
from ivme_train.data.portable import prepared_source
from ivme_train.data.read import shards
from ivme_train.data.split.selection import token_span_edges
from ivme_train.data.split.validation import SplitText, listings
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
    checksum,
    discard,
    read_json,
    remove_partials,
    sealed,
    unsealed,
    write_json,
)

BYTES_A_TOKEN = 4  # roughly, for limits in bytes on ready-made tokens


class Texts:
    """The sources of a config. Each is surveyed when it is first needed."""

    def __init__(self, config: DataConfig, listener: Listener) -> None:
        self.config, self.parts, self._listener = config, config.parts(), listener
        self.prepared = {n: found for n, p in self.parts.items() if (found := prepared_source(p))}
        self._named = {
            p for c in self.parts.values() for p in (*(c.path or ()), *(c.val_path or ()))
        }

    @functools.cached_property
    def split(self) -> dict[str, SplitText]:
        """Of the sources that are not tokens already."""
        texts = {}
        for name, part in sorted(self.parts.items()):
            with _in_source(name):
                if part.format != "tokens" and name not in self.prepared:
                    texts[name] = SplitText(part, self._listener, self._named)
        return texts

    @property
    def has_chats(self) -> bool:
        is_prepared_chat = ("val_stored" in facts for facts in self._prepared_facts())
        return any(text.is_chat for text in self.split.values()) or any(is_prepared_chat)

    @property
    def bytes(self) -> int:
        """Of the training text."""
        ready = self.parts.keys() - self.split.keys() - self.prepared.keys()
        size = sum(path.stat().st_size for name in ready for path in self.shard_files(name)[0])
        size = size * BYTES_A_TOKEN // 2 + sum(facts["bytes"] for facts in self._prepared_facts())
        return size + sum(text.readings[0].survey.bytes for text in self.split.values())

    @property
    def longest_bytes(self) -> int:
        """Tokens count as one long document."""
        if len(self.split) < len(self.parts):
            return self.bytes
        surveys = (reading.survey for text in self.split.values() for reading in text.readings)
        return max(survey.longest or survey.bytes for survey in surveys)

    def _prepared_facts(self) -> list[dict[str, Any]]:
        return [folder.entry(name)["facts"] for folder, name in self.prepared.values()]

    def shard_files(self, name: str) -> list[list[Path]]:
        """For training, and for validation."""
        if not self.parts[name].path:
            raise InputError("data.format=tokens needs data.path. Name the .bin files.")
        both = []
        for listing in listings(self.parts[name], self._listener, self._named):
            files = listing.files if listing else []
            kept = (f for f in files if f.named_by_user or f.name.lower().endswith(shards.SUFFIXES))
            paths = (file.fetch() for file in kept)
            both.append([*{p.with_suffix(".bin") if p.suffix == ".idx" else p: 0 for p in paths}])
        return both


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
            with _in_source(name):
                if name in texts.prepared:
                    folder, own_name = texts.prepared[name]
                    sources[name] = folder.source(own_name, tokenizer, seq_len, listener)
                elif name in texts.split:
                    sources[name] = _from_text(texts.split[name], tokenizer, seq_len, listener)
                else:
                    sources[name] = _from_shards(texts.shard_files(name), part, tokenizer)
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
def _in_source(name: str) -> Iterator[None]:
    """So that advice names the source's own keys."""
    try:
        yield
    except InputError as error:
        raise InputError(with_own_keys(str(error), name)) from error


def with_own_keys(message: str, source: str) -> str:
    for key in ("path", "val_path", "format", "text_field", "encoding", "separator", "max_bytes"):
        if source:
            message = message.replace(f"data.{key}", f"data.sources.{source}.{key}")
    return message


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


def _from_shards(files: list[list[Path]], config: DataConfig, tokenizer: Tokenizer) -> Source:
    try:
        train, val = (
            shards.ShardTokens(
                [shards.open_shard(path, config.token_bits, tokenizer.size) for path in paths],
                tokenizer.size,
            )
            for paths in files
        )
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    end = min(len(train), (config.max_bytes or 2**63) // BYTES_A_TOKEN)
    if end < 2 or (config.val_path and not len(val)):
        raise InputError(
            "data.path or data.val_path has no .bin, .npy or .ds files with tokens in them."
        )
    edges = [0, end]  # between the runs of training and validation tokens, which alternate
    if not len(val):
        count = max(1, int(min(end * config.val_fraction, config.val_max_bytes / BYTES_A_TOKEN)))
        edges[1:1] = token_span_edges(end, count) if config.version > 2 else [end - count, end]
        val = train.spans(edges[1:-1])
    train = train.spans(edges)
    fingerprints = train.fingerprint(), val.fingerprint()
    measured = cache_path("shards", fingerprints[1], tokenizer.sha256)
    if not (known := unsealed(read_json(measured))):
        blocks = (val[at : at + 2**20].tolist() for at in range(0, len(val), 2**20))
        size = sum(len(tokenizer.backend.decode(ids).encode()) for ids in blocks)
        write_json(measured, sealed(known := {"val_bytes": max(1, size)}))
    facts = known | {
        "documents": len({shard.path for shard in train.shards}),
        "bytes": round(known["val_bytes"] * (1 + len(train) / len(val))),
        "train_tokens": len(train),
        "val_tokens": len(val),
        "val_documents": len({shard.path for shard in val.shards}),
        "val_duplicates": 0,
        "fingerprint": checksum(fingerprints),
        "val_digest": fingerprints[1],
    }
    note = "Ready-made tokens: each file counts as a document, and the bytes are estimated."
    return Source(files[0][0].parent, "", facts, [note], [], {"train": train, "val": val})

"""Text to memory-mapped tokens, once. Each source has a cache entry, named by its content."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock

from ivme_train.cache import cache_folder, cache_path
from ivme_train.config.data import TokenizerConfig
from ivme_train.data.dataset import Dataset, Facts, Source
from ivme_train.data.held_out_text import (
    VAL_TEXT,
    as_held_out_text,
    has_val_text,
    keeping_val_text,
    leave_out,
    overlap_of,
)
from ivme_train.data.read.corpus import Piece
from ivme_train.data.ready_tokens import tokens_as_text
from ivme_train.data.split.division import carried_overlap, decide
from ivme_train.data.split.overlap import TrainingText, merged
from ivme_train.data.split.record import SourceRecord, Span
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
        cuts = bool(texts.held_out and texts.held_out.cuts_conversations)
        encoder = Encoder(tokenizer, seq_len, cuts, listener)
        sources, records = {}, {}
        for name in texts.parts:
            with in_source(name):
                sources[name], records[name] = _prepare_source(texts, name, encoder)
        sources = _without_overlap(sources, records, texts, encoder)
        for name, recorded in records.items():
            if recorded:
                sources[name] = _with_hashes(sources[name], recorded, texts, tokenizer)
    except OSError as error:
        raise IvmeError(
            f"Cannot write the token cache in {cache_folder()}: {error.strerror}. "
            "Make room there, or set IVME_CACHE to another folder."
        ) from error
    if unused := sum(token.startswith(UNUSED_PREFIX) for token in tokenizer.backend.get_vocab()):
        note = f"The text is too small to fill the vocabulary: {unused:,} entries are unused."
        sources[name].notes.append(note)
    return Dataset(tokenizer, sources, texts.held_out)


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
    texts: Texts, name: str, encoder: Encoder
) -> tuple[Source, SourceRecord | None]:
    """Return a source with all of its held-out text, and the run's record of it if it has one."""
    if name in texts.split:
        return _from_text(texts.split[name], encoder), texts.split[name].recorded
    if name in texts.prepared:
        folder, own_name = texts.prepared[name]
        source = folder.source(own_name, encoder.tokenizer, encoder.seq_len, encoder.listener)
    else:
        ready = texts.ready_tokens(name, encoder.tokenizer)
        division = decide(ready, texts.held_out, texts.inheritance, encoder.listener)
        source = ready.split(division.passages)
    return source, texts.held_out.find(source.text_sha256) if texts.held_out else None


def _from_text(text: SplitText, encoder: Encoder) -> Source:
    if text.is_chat and not encoder.tokenizer.settings.chat_template:
        raise InputError(
            "These are conversations, and this run has no chat template. Start a new one from it, "
            "with recipe=finetune init_from=RUN."
        )
    source = encoder.encode(text.identity, text.pieces, text.is_chat, text.bytes)
    if source.facts.val_bytes and not source.facts.val_tokens:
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
        passages=text.passages,
        scored_whole=bool(text.text.config.val_path),
    )


def _without_overlap(
    sources: dict[str, Source],
    records: dict[str, SourceRecord | None],
    texts: Texts,
    encoder: Encoder,
) -> dict[str, Source]:
    """Leave out of each source's score what any source or ancestor trains on.

    What a run's record says stays, so that all the scores of a run are on the same text.
    """
    tokenizer, sources, unchecked = encoder.tokenizer, dict(sources), {}
    for name, source in sources.items():
        recorded = records[name]
        if recorded:
            overlap = _expected_overlap(recorded, source)
            has_grown = recorded.text_sha256 != source.text_sha256
            sources[name] = dataclasses.replace(
                source,
                overlap=source.overlap if overlap is None else overlap,
                scored_whole=recorded.scored_whole and not has_grown,
            )
        if (not recorded or sources[name].overlap is None) and has_val_text(source):
            unchecked[name] = as_held_out_text(source, tokenizer)

    ancestors = texts.ancestors() if unchecked else ()
    training = [text for ancestor in ancestors for text in ancestor.training]
    folders = {source.folder.parent for source in sources.values()}
    # A prepared folder's sources were compared with each other when it was made.
    if len(folders) > 1 or any(sources[name].overlap is None for name in unchecked):
        training += training_texts(sources, texts, tokenizer)
    chosen = [name for name in unchecked if not sources[name].scored_whole]
    found = overlap_of(unchecked, training, encoder.listener, without_repeats=chosen)

    for name, source in sources.items():
        spans = merged([*(source.overlap or ()), *found.get(name, ())])
        if name not in unchecked and has_val_text(source):
            spans = merged(
                [*spans, *_overlap_with_newcomers(name, sources, records, texts, encoder)]
            )
        tokenize = functools.partial(encoder.encode_val_text, is_chat=source.is_chat)
        sources[name] = leave_out(source, spans, tokenizer, tokenize)
    for ancestor in ancestors:
        sources[name].warnings.extend(ancestor.warnings())
    return sources


def _expected_overlap(recorded: SourceRecord, source: Source) -> tuple[Span, ...] | None:
    """Return what a source must leave out to score the same text as its run has so far."""
    if recorded.text_sha256 == source.text_sha256:
        return recorded.overlap
    return carried_overlap(recorded, source.passages)


def _overlap_with_newcomers(
    name: str,
    sources: dict[str, Source],
    records: dict[str, SourceRecord | None],
    texts: Texts,
    encoder: Encoder,
) -> list[Span]:
    """Return the spans of a recorded source's held-out text that newly added sources train on.

    Between two texts there are none, since the new one holds its copies out. Tokens cannot.
    """
    newcomers = {}
    for other, source in sources.items():
        recorded = records[other]
        is_new = not recorded or recorded.text_sha256 != source.text_sha256
        if is_new and not (name in texts.split and other in texts.split):
            newcomers[other] = source
    held_out = {name: as_held_out_text(sources[name], encoder.tokenizer)}
    training = training_texts(newcomers, texts, encoder.tokenizer)
    return overlap_of(held_out, training, encoder.listener)[name]


def training_texts(
    sources: dict[str, Source], texts: Texts, tokenizer: Tokenizer
) -> list[TrainingText]:
    """Return what each source trains on, to be compared with held-out text."""
    return [
        texts.split[name].text.training_text(source.passages)
        if name in texts.split
        else tokens_as_text(source.unfiltered or source, tokenizer)
        for name, source in sources.items()
    ]


def _with_hashes(
    source: Source, recorded: SourceRecord, texts: Texts, tokenizer: Tokenizer
) -> Source:
    """Give a source the hashes that its run knows it by, which another release may have made."""
    facts, notes = source.facts, source.notes
    if source.scored_whole or source.overlap == _expected_overlap(recorded, source):
        facts = dataclasses.replace(facts, val_digest=recorded.val_digest)
    has_own_tokenizer = texts.held_out and texts.held_out.tokenizer_sha256 == tokenizer.sha256
    is_same_text = recorded.text_sha256 == source.text_sha256
    if has_own_tokenizer and is_same_text and recorded.fingerprint != facts.fingerprint:
        facts = dataclasses.replace(facts, fingerprint=recorded.fingerprint)
        notes = [
            *notes,
            "The text and its held-out part are the run's own, but its token files are not as "
            "they were when it began, so it may not match an unbroken run bit for bit.",
        ]
    return dataclasses.replace(source, facts=facts, notes=notes)


Pieces = Callable[[Callable[[int], None]], Iterable[tuple[Piece, bool]]]


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Tokenizes texts into entries of the cache, each of which appears only once it is complete."""

    tokenizer: Tokenizer
    seq_len: int
    cuts_conversations: bool
    listener: Listener

    def encode(self, identity: object, pieces: Pieces, is_chat: bool, size: int | None) -> Source:
        """Return the tokens of a text of `size` bytes. `pieces` reads it, reporting progress."""
        packing = (self.seq_len, self.cuts_conversations) if is_chat else None
        entry = cache_path("tokens", [identity, self.tokenizer.sha256, packing])
        folder = entry / "data"
        with _locked(entry, self.listener):
            if source := _read_entry(folder):
                return source
            if folder.exists():
                discard(folder)
            with atomic(folder) as partial, self.listener.task("Tokenizing", size) as advance:
                partial.mkdir()
                text = keeping_val_text(pieces(advance), partial)
                if packing:
                    source = write_chats(text, self.tokenizer, partial, *packing)
                else:
                    source = write_tokens(text, self.tokenizer, partial)
                stored = {key: getattr(source, key) for key in ("dtype", "notes", "warnings")}
                stored |= {"facts": source.facts.to_dict()}
                stored |= {"val_text_bytes": (partial / VAL_TEXT).stat().st_size}
                write_json(partial / DESCRIPTION, stored)
        return dataclasses.replace(source, folder=folder)

    def encode_val_text(self, identity: object, pieces: Iterable[Piece], is_chat: bool) -> Source:
        """Return a source that has nothing but these pieces, all for validation."""
        return self.encode(identity, lambda _: ((piece, True) for piece in pieces), is_chat, None)


def _read_entry(folder: Path) -> Source | None:
    """Return the source in a cache entry, or None if any of its files is missing or short."""
    stored, text = read_json(folder / DESCRIPTION), folder / VAL_TEXT
    if not stored or not text.exists() or text.stat().st_size != stored.pop("val_text_bytes"):
        return None
    source = Source(folder, facts=Facts(**stored.pop("facts")), **stored)
    return source if source.is_intact() else None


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

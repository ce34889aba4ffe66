"""How large a text is before it is tokenized: measured by reading it, or estimated from files."""

from __future__ import annotations

import bisect
import contextlib
import heapq
import itertools
import math
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from ivme_train.config.data import DataConfig
from ivme_train.data.portable import prepared_source
from ivme_train.data.read import hub, shards
from ivme_train.data.read.conversations import Conversation
from ivme_train.data.read.corpus import PIECE_CHARS, Corpus, Piece
from ivme_train.data.read.formats import holds_text
from ivme_train.data.read.listing import Listing, LocalFile, SourceFile
from ivme_train.data.read.reader import Reader
from ivme_train.data.split.stretches import TOKEN_BYTES
from ivme_train.data.split.validation import SourceText, listings
from ivme_train.data.texts import Texts, in_source
from ivme_train.data.tokenize.chats import encode_piece
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError, IvmeError
from ivme_train.events import Listener

MOST_BYTES_PER_TOKEN = 4.4  # which a vocabulary of 10,000 reaches
FEWEST_BYTES_TO_DOWNLOAD = 10_000
HUB_SECONDS = 4.0  # that an estimate waits for the Hub's list of files
SAMPLED_FILES = 8  # of each suffix
SAMPLED_BYTES = 2**17  # of each such file's text
RENDERED_CONVERSATIONS = 16
# Rough bytes of text in a byte of a compressed file.
EXPANSION = {
    ".parquet": 1.7,
    **dict.fromkeys((".gz", ".tgz", ".zip"), 2.5),
    **dict.fromkeys((".zst", ".zstd"), 2.8),
    **dict.fromkeys((".bz2", ".xz"), 3.4),
}


def bytes_per_token(vocab_size: int) -> float:
    """Estimate the bytes of text in a token. It is a fit to BPEs on English prose."""
    return min(MOST_BYTES_PER_TOKEN, max(1, 0.6 * math.log2(vocab_size) - 3.6))


@dataclass(frozen=True)
class TextSize:
    """The size of one source, with any part of it that will be held out for validation."""

    text_bytes: int
    longest_bytes: int  # of one document, or of one conversation as JSON
    has_chats: bool = False
    ready_tokens: int | None = None  # their number, if the source is tokens already
    download_bytes: int = 0  # of the files that have yet to be downloaded
    is_guess: bool = False  # the Hub did not answer, so the sizes follow from the source's weight

    def tokens(self, vocab_size: int) -> float:
        """Return about how many tokens the source has under a vocabulary of this size."""
        return self.ready_tokens or max(1, self.text_bytes / bytes_per_token(vocab_size))

    def longest_tokens(self, vocab_size: int) -> float:
        """Return about how many tokens the longest document has."""
        return self.tokens(vocab_size) * self.longest_bytes / max(1, self.text_bytes)


def is_on_hub(config: DataConfig) -> bool:
    """Return whether any of the source's paths is on the Hugging Face Hub."""
    return any(path.startswith(hub.PREFIX) for path in config.path or ())


def bytes_needed(config: DataConfig, name: str, tokens: float) -> int:
    """Return the bytes of text that cover a source's share of a run of so many tokens."""

    def share(weights: dict[str, float | None]) -> float:
        # The sources without a weight divide a weight of 1, and any of them may have most of it.
        pooled = 1 if None in weights.values() else 0
        own = weights.get(name, 0)
        return (1 if own is None else own) / (pooled + sum(filter(None, weights.values())))

    largest = max(share(config.weights(decaying)) for decaying in (False, True))
    # Rounding up leaves room for validation, and for text whose tokens are longer.
    needed = tokens * largest * math.ceil(MOST_BYTES_PER_TOKEN)
    return max(FEWEST_BYTES_TO_DOWNLOAD, round(needed))


def measure_sources(config: DataConfig, listener: Listener) -> dict[str, TextSize]:
    """Return the exact size of each source, for which its text is downloaded and read."""
    sizes = {}
    named_paths = Texts(config, listener).named_paths
    for name, part in config.parts().items():
        with in_source(name):
            if _is_tokenized(part):
                sizes[name] = _count_ready_tokens(part, listener)
            else:
                text = SourceText(part, listener, named_paths, Reader())
                longest = max(reading.survey.longest for reading in text.readings)
                sizes[name] = TextSize(text.size, longest, text.is_chat)
    return sizes


def estimate_sources(config: DataConfig, tokens: float) -> dict[str, TextSize]:
    """Estimate the size of each source from its files' sizes and the start of a few local files.

    If the Hub is slow or down, its sources are taken to be as large as a run of `tokens` needs.
    """
    parts = config.parts()
    sizes: dict[str, TextSize] = {}

    def ask_hub(name: str) -> None:
        with contextlib.suppress(IvmeError):
            sizes[name] = _estimate(parts[name])

    # Daemon threads, because a request that hangs must not keep the command from ending.
    remote = [name for name, part in parts.items() if is_on_hub(part)]
    threads = [threading.Thread(target=ask_hub, args=[name], daemon=True) for name in remote]
    deadline = time.monotonic() + HUB_SECONDS
    for thread in threads:
        thread.start()
    for name, part in parts.items():
        if name not in remote:
            with in_source(name):
                sizes[name] = _estimate(part)
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))

    def guess(name: str) -> TextSize:
        text_bytes = parts[name].max_bytes or bytes_needed(config, name, tokens)
        first_path = (parts[name].path or [""])[0]
        download_bytes = round(text_bytes / _expansion(first_path, parts[name]))
        return TextSize(text_bytes, text_bytes, download_bytes=download_bytes, is_guess=True)

    return {name: sizes.get(name) or guess(name) for name in parts}


def longest_conversation(config: DataConfig, tokenizer: Tokenizer, most_bytes: int | None) -> int:
    """Return the tokens of a source's longest conversation, with all that its template adds.

    It reads at most `most_bytes`, and renders only those with the most bytes or the most turns.
    """
    training, validation = listings(config, Listener(), ())
    corpora = [Corpus(training, config, most_bytes or config.max_bytes)]
    if validation:
        corpora.append(Corpus(validation, config, most_bytes))
    by_bytes: list[tuple[int, Piece]] = []
    by_turns: list[tuple[int, Piece]] = []
    for corpus in corpora:
        for piece in corpus.pieces(PIECE_CHARS, lambda _: None):
            turns = len(Conversation.from_json(piece.text))
            for heap, size in ((by_bytes, len(piece.text.encode())), (by_turns, turns)):
                heapq.heappush(heap, (size, piece))
                if len(heap) > RENDERED_CONVERSATIONS:
                    heapq.heappop(heap)
    pieces = {piece for _, piece in by_bytes + by_turns}
    return max(len(encode_piece(tokenizer, piece)[0]) for piece in sorted(pieces))


def _is_tokenized(config: DataConfig) -> bool:
    return config.format == "tokens" or prepared_source(config) is not None


def _count_ready_tokens(config: DataConfig, listener: Listener) -> TextSize:
    """Return the size of prepared tokens or of token files, which count as one long document."""
    texts = Texts(config, listener)
    prepared = prepared_source(config)
    if prepared:
        folder, name = prepared
        facts = folder.entry(name)["facts"]
        tokens = facts["train_tokens"] + facts["val_tokens"]
        return TextSize(facts["bytes"], facts["bytes"], texts.has_chats, tokens)
    try:
        files = [LocalFile(str(path)) for path in texts.shard_files("")[0]]
        tokens = sum(shards.count_tokens(file, config.token_bits) for file in files)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if config.max_bytes:
        tokens = min(tokens, config.max_bytes // TOKEN_BYTES)
    text_bytes = round(tokens * MOST_BYTES_PER_TOKEN)
    return TextSize(text_bytes, text_bytes, ready_tokens=tokens)


def _estimate(config: DataConfig) -> TextSize:
    """Estimate the size of one source, without a download."""
    if _is_tokenized(config) and not is_on_hub(config):
        return _count_ready_tokens(config, Listener())
    training, validation = listings(config, Listener(), ())
    limit = config.max_bytes or math.inf

    local_files = [file for file in training.files if not isinstance(file, hub.HubFile)]
    local = [_sample_files(files, config) for files in _by_suffix(local_files)]
    text_bytes = float(sum(size.text_bytes for size in local))
    longest_bytes = max((size.longest_bytes for size in local), default=0)

    needed = list(validation.files) if validation else []
    for file in training.files:
        if isinstance(file, hub.HubFile) and text_bytes < limit:
            needed.append(file)
            if config.format == "tokens" or holds_text(file, config):
                text_bytes += file.size * _expansion(file.name, config)
    text_bytes = round(min(text_bytes, limit))
    return TextSize(
        text_bytes,
        min(longest_bytes, text_bytes) or text_bytes,
        has_chats=any(size.has_chats for size in local),
        download_bytes=sum(file.size for file in needed if not file.is_downloaded()),
    )


def _by_suffix(files: Sequence[SourceFile]) -> list[list[SourceFile]]:
    groups = defaultdict(list)
    for file in files:
        # Without its digits, so that part.001 and part.002 are of one kind.
        groups[re.sub(r"\d", "", PurePath(file.name).suffix.lower())].append(file)
    return list(groups.values())


def _sample_files(files: Sequence[SourceFile], config: DataConfig) -> TextSize:
    """Estimate the text in files of one kind, from those that lie at evenly spaced bytes."""
    sizes = [file.size for file in files]
    ends = list(itertools.accumulate(sizes))
    stride = ends[-1] / SAMPLED_FILES
    hits = Counter(bisect.bisect(ends, (n + 0.5) * stride) for n in range(SAMPLED_FILES) if stride)
    samples = {index: _sample_file(files[index], config) for index in hits}
    text_bytes = sum(stride * hits[i] * samples[i].text_bytes / sizes[i] for i in hits)
    return TextSize(
        round(text_bytes),
        max((sample.longest_bytes for sample in samples.values()), default=0),
        any(sample.has_chats for sample in samples.values()),
    )


def _sample_file(file: SourceFile, config: DataConfig) -> TextSize:
    """Read the start of a file as training would, so that one which it skips counts as empty."""
    text_bytes = document_bytes = longest_bytes = 0
    has_chats = False
    for piece in Corpus(Listing([file]), config).pieces(PIECE_CHARS, lambda _: None):
        size = len(piece.text.encode())
        text_bytes += size
        document_bytes += size
        longest_bytes = max(longest_bytes, document_bytes)
        has_chats = has_chats or bool(piece.place)
        if piece.ends_document:
            document_bytes = 0
        if text_bytes >= SAMPLED_BYTES:
            text_bytes = max(text_bytes, round(file.size * _expansion(file.name, config)))
            break
    return TextSize(text_bytes, longest_bytes, has_chats)


def _expansion(file_name: str, config: DataConfig) -> float:
    """Return the rough bytes of text in a byte of a file that has not been read through."""
    if config.format == "tokens":
        return MOST_BYTES_PER_TOKEN * 8 / (config.token_bits or 16)
    return EXPANSION.get(PurePath(file_name).suffix.lower(), 1)

"""A source from token files that another tool wrote."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ivme_train.cache import cached
from ivme_train.config.data import DataConfig
from ivme_train.data.dataset import READ_TOKENS, Facts, Source
from ivme_train.data.read.shards import ShardTokens, open_shard
from ivme_train.data.split.hashing import visible
from ivme_train.data.split.overlap import TrainingText
from ivme_train.data.split.record import Passage
from ivme_train.data.split.stretches import TOKEN_BYTES, Stretch, token_stretches
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.files import checksum

DECODED_TOKENS = 2**20  # at a time


class ReadyTokens:
    """The token files of a source, before any of their tokens are held out.

    For the limits in bytes, such as data.max_bytes, a token counts as TOKEN_BYTES.
    """

    def __init__(self, files: list[list[Path]], config: DataConfig, tokenizer: Tokenizer) -> None:
        """`files` are the training files and the validation files."""
        self.config = config
        self._tokenizer = tokenizer
        train, self.val = (self._open(paths) for paths in files)
        end = min(len(train), (config.max_bytes or 2**63) // TOKEN_BYTES)
        if end < 2 or (config.val_path and not len(self.val)):
            raise InputError(
                "data.path or data.val_path has no .bin, .npy or .ds files with tokens in them."
            )
        self.train = train.spans([0, end])
        self.sha256 = checksum([self.train.fingerprint(), self.val.fingerprint()])
        self.size = end * TOKEN_BYTES
        self.conversations = 0
        self.has_val_files = bool(len(self.val))
        self.notes = [
            "Ready-made tokens: each file counts as a document, and the bytes are estimated."
        ]

    def stretches(self, advance: Callable[[int], None]) -> Iterator[Stretch]:
        """Yield the tokens of the training files."""
        for stretch in token_stretches(self.train):
            advance(len(stretch))
            yield stretch

    def split(self, passages: Sequence[Passage]) -> Source:
        """Return the source that holds out these passages, or else its validation files."""
        edges = [edge for passage in passages for edge in (passage.start, passage.stop)]
        train = self.train.spans([0, *edges, len(self.train)])
        val = self.train.spans(edges) if passages else self.val
        val_digest = val.fingerprint()
        val_bytes = self._text_bytes(val, val_digest)
        facts = Facts(
            documents=len({shard.path for shard in train.shards}),
            bytes=round(val_bytes * (1 + len(train) / len(val))) if len(val) else self.size,
            train_tokens=len(train),
            val_tokens=len(val),
            val_bytes=val_bytes,
            val_documents=len({shard.path for shard in val.shards}),
            fingerprint=checksum([train.fingerprint(), val_digest]),
            val_digest=val_digest,
        )
        return Source(
            self.train.shards[0].path.parent,
            dtype="",
            facts=facts,
            notes=list(self.notes),
            shards={"train": train, "val": val},
            text_sha256=self.sha256,
            passages=tuple(passages),
            scored_whole=bool(self.config.val_path),
        )

    def _open(self, paths: list[Path]) -> ShardTokens:
        bits, vocab_size = self.config.token_bits, self._tokenizer.size
        try:
            return ShardTokens([open_shard(path, bits, vocab_size) for path in paths], vocab_size)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def _text_bytes(self, tokens: ShardTokens, fingerprint: str) -> int:
        """Return the bytes of the text that the tokens decode to."""

        def count() -> int:
            starts = range(0, len(tokens), DECODED_TOKENS)
            blocks = (tokens[start : start + DECODED_TOKENS].tolist() for start in starts)
            return sum(max(1, len(self._tokenizer.backend.decode(ids).encode())) for ids in blocks)

        return int(cached("shard-bytes", [fingerprint, self._tokenizer.sha256], count))


def tokens_as_text(source: Source, tokenizer: Tokenizer) -> TrainingText:
    """Return the training text of a source whose text is not at hand, from its tokens."""

    def read() -> Iterator[bytes]:
        table, starts, lengths = _spellings(tokenizer)
        for start in range(0, source.facts.train_tokens, READ_TOKENS):
            ids = source.tokens("train")[start : start + READ_TOKENS]
            own_lengths = lengths[ids]
            shifts = starts[ids] - (own_lengths.cumsum() - own_lengths)
            yield table[np.repeat(shifts, own_lengths) + np.arange(own_lengths.sum())].tobytes()

    return TrainingText(source.facts.fingerprint + tokenizer.sha256, source.facts.bytes, read)


@functools.lru_cache(maxsize=2)
def _spellings(
    tokenizer: Tokenizer,
) -> tuple[NDArray[np.uint8], NDArray[np.intp], NDArray[np.intp]]:
    """Return the visible bytes of all tokens end to end, and each one's start and length.

    Looking them up is many times faster than the tokenizer's own decoding.
    """
    # A byte-level BPE writes a printable byte as itself, and the others as U+0100 and on.
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable}
    byte_of |= {chr(0x100 + index): byte for index, byte in enumerate(others)}

    backend, spellings = tokenizer.backend, []
    for token, text in enumerate(backend.decode_batch([[n] for n in range(tokenizer.size)])):
        name, content = backend.id_to_token(token) or "", text.encode()
        if "\N{REPLACEMENT CHARACTER}" in text:  # It holds only a part of a character.
            if name.startswith("<0x"):
                content = bytes.fromhex(name[3:5])
            elif byte_of.keys() >= set(name):
                content = bytes(byte_of[letter] for letter in name)
        spellings.append(visible(content))
    lengths = np.array([len(spelling) for spelling in spellings], np.intp)
    return np.frombuffer(b"".join(spellings), np.uint8), lengths.cumsum() - lengths, lengths

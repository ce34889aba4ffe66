"""A source from token files that another tool wrote."""

from __future__ import annotations

import itertools
from pathlib import Path

from ivme_train.config.data import DataConfig
from ivme_train.data.cache import cache_path
from ivme_train.data.dataset import Facts, Source
from ivme_train.data.read.shards import ShardTokens, open_shard
from ivme_train.data.split.record import HeldOutRecord, Passage, passage_hash
from ivme_train.data.split.selection import choose_token_spans
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.files import checksum, read_json, write_json

BYTES_A_TOKEN = 4  # converts the limits in bytes, such as data.max_bytes, to tokens
DECODED_TOKENS = 2**20  # at a time


class ReadyTokens:
    """The token files of a source, before any of their tokens are held out."""

    def __init__(self, files: list[list[Path]], config: DataConfig, tokenizer: Tokenizer) -> None:
        """`files` are the training files and the validation files."""
        self._config = config
        self._tokenizer = tokenizer
        train, self.val = (self._open(paths) for paths in files)
        end = min(len(train), (config.max_bytes or 2**63) // BYTES_A_TOKEN)
        if end < 2 or (config.val_path and not len(self.val)):
            raise InputError(
                "data.path or data.val_path has no .bin, .npy or .ds files with tokens in them."
            )
        self.train = train.spans([0, end])
        self.sha256 = checksum([self.train.fingerprint(), self.val.fingerprint()])

    @property
    def target(self) -> int:
        """Return how many of the training files' tokens to hold out."""
        if len(self.val):
            return 0
        most = self._config.val_max_bytes / BYTES_A_TOKEN
        return max(1, int(min(len(self.train) * self._config.val_fraction, most)))

    def source(self, held_out: HeldOutRecord | None) -> Source:
        """Return the source, split as `held_out` says if it knows these tokens."""
        if recorded := held_out and held_out.find(self.sha256):
            return self.split([(passage.start, passage.stop) for passage in recorded.passages])
        return self.split(choose_token_spans(len(self.train), self.target))

    def split(self, spans: list[tuple[int, int]]) -> Source:
        """Return the source that holds out the tokens from each span's start to its stop."""
        edges = list(itertools.chain(*spans))
        train = self.train.spans([0, *edges, len(self.train)])
        val = self.train.spans(edges) if spans else self.val
        val_digest = val.fingerprint()
        val_bytes = self._text_bytes(val, val_digest)
        facts = Facts(
            documents=len({shard.path for shard in train.shards}),
            bytes=round(val_bytes * (1 + len(train) / len(val))),
            train_tokens=len(train),
            val_tokens=len(val),
            val_bytes=val_bytes,
            val_documents=len({shard.path for shard in val.shards}),
            val_duplicates=0,
            fingerprint=checksum([train.fingerprint(), val_digest]),
            val_digest=val_digest,
        )
        passages = tuple(
            Passage(start, stop, passage_hash(self.train[start:stop].astype("<u4").tobytes()))
            for start, stop in spans
        )
        return Source(
            self.train.shards[0].path.parent,
            dtype="",
            facts=facts,
            notes=[
                "Ready-made tokens: each file counts as a document, and the bytes are estimated."
            ],
            shards={"train": train, "val": val},
            text_sha256=self.sha256,
            passages=passages,
        )

    def _open(self, paths: list[Path]) -> ShardTokens:
        bits, vocab_size = self._config.token_bits, self._tokenizer.size
        try:
            return ShardTokens([open_shard(path, bits, vocab_size) for path in paths], vocab_size)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def _text_bytes(self, tokens: ShardTokens, fingerprint: str) -> int:
        """Return the bytes of the text that the tokens decode to."""
        cached = cache_path("shards", fingerprint, self._tokenizer.sha256)
        known = read_json(cached)
        if not known:
            size = 0
            for start in range(0, len(tokens), DECODED_TOKENS):
                ids = tokens[start : start + DECODED_TOKENS].tolist()
                size += len(self._tokenizer.backend.decode(ids).encode())
            known = {"val_bytes": max(1, size)}
            write_json(cached, known)
        return int(known["val_bytes"])

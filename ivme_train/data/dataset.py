"""Prepared tokens. A `Dataset` is plain data, so a sweep can hand its jobs what it has checked."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ivme_train.data.read.shards import ShardTokens
from ivme_train.data.split.record import HeldOutRecord, Passage, SourceRecord, Span
from ivme_train.data.tokenize.token_files import TokenFile, Tokens
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.files import checksum

Split = Literal["train", "val"]
SPLITS: tuple[Split, ...] = ("train", "val")
PADDING_ID = 0  # fills up a window of conversations, and is never scored
READ_TOKENS = 2**16  # at a time


class MaskedTokens(NamedTuple):
    """Token ids, and for each whether the model is scored on predicting it."""

    ids: NDArray[np.integer[Any]]
    loss_mask: NDArray[np.bool_]


@dataclass(frozen=True)
class Facts:
    """The counts and hashes of one source, or their totals over a dataset."""

    documents: int
    bytes: int
    train_tokens: int  # with the prompts and the padding of conversations
    val_tokens: int  # that are scored
    val_bytes: int  # that are scored
    val_documents: int
    fingerprint: str  # of the training and validation tokens
    val_digest: str  # of the validation text, so the same for any tokenizer
    held_out_bytes: int = 0  # that could be scored, overlap and all
    overlap_bytes: int = 0  # of those, the ones that a training text has too, or that repeat
    val_duplicates: int = 0  # held-out documents that are nothing but such overlap
    # Only conversations have these.
    val_stored: int | None = None  # the validation tokens, scored or not
    conversation_starts: int | None = None  # the length of train_starts.bin
    cut_conversations: int | None = None  # that are longer than one window

    def to_dict(self) -> dict[str, Any]:
        """Return the facts as they stand under `data` in summary.json."""
        return {key: value for key, value in vars(self).items() if value is not None}

    @classmethod
    def total(cls, parts: list[Facts]) -> Facts:
        """Return the sums of the counts, and one hash for each list of hashes."""
        totals: dict[str, Any] = {}
        for key in (own.name for own in dataclasses.fields(cls)):
            values = [getattr(part, key) for part in parts if getattr(part, key) is not None]
            if values:
                totals[key] = joined_hash(values) if isinstance(values[0], str) else sum(values)
        return cls(**totals)


@dataclass(frozen=True)
class Source:
    """The tokens of one text.

    `folder` holds train.bin and val.bin. For conversations, each has two files of one byte a token
    beside it: SPLIT_mask.bin is the loss mask, and SPLIT_starts.bin is 1 where a conversation
    begins. Ready-made tokens are read where they lie, through `shards`.
    """

    folder: Path
    dtype: str
    facts: Facts
    notes: list[str] = field(default_factory=list)  # what was left out, for the user to see
    warnings: list[str] = field(default_factory=list)
    shards: dict[str, ShardTokens] = field(default_factory=dict)
    is_cache: bool = True  # so its files can be built again
    # What was held out, as the run's record has it.
    text_sha256: str = ""
    passages: tuple[Passage, ...] = ()
    overlap: tuple[Span, ...] | None = None
    scored_whole: bool = False
    # If the held-out text overlaps a training text, the rest of it is a source of its own.
    scored: Source | None = None  # which is then what this source scores,
    clean: Source | None = None  # or, with `scored_whole`, is scored beside it
    unfiltered: Source | None = None  # this source as it was tokenized

    @property
    def record(self) -> SourceRecord:
        """Return what a run or a prepared folder stores of the source's division."""
        hashes = self.facts.fingerprint, self.facts.val_digest
        return SourceRecord(
            self.text_sha256, self.passages, *hashes, self.overlap, self.scored_whole
        )

    @property
    def is_chat(self) -> bool:
        """Return whether the source holds conversations."""
        return self.facts.val_stored is not None

    def tokens(self, split: Split) -> Tokens:
        """Return the token ids of a split."""
        if split == "val" and self.scored:
            return self.scored.tokens(split)
        return self.shards[split] if self.shards else self._open(split, "", self.dtype)

    def loss_mask(self, split: Split) -> Tokens | None:
        """Return 1 for each token that is scored, or None if they all are."""
        return self._open(split, "_mask", "u1") if self.is_chat else None

    def starts(self, split: Split) -> Tokens | None:
        """Return 1 for each token that begins a conversation, or None for plain text."""
        return self._open(split, "_starts", "u1") if self.is_chat else None

    def conversations(self, split: Split) -> Iterator[MaskedTokens]:
        """Yield the conversations of a split. A training one may have padding at its end."""
        tokens, loss_mask, starts = self.tokens(split), self.loss_mask(split), self.starts(split)
        assert loss_mask is not None and starts is not None
        positions = (
            block + int(offset)
            for block in range(0, len(starts), READ_TOKENS)
            for offset in np.flatnonzero(starts[block : block + READ_TOKENS])
        )
        for start, stop in itertools.pairwise(itertools.chain(positions, [len(tokens)])):
            yield MaskedTokens(
                tokens[start:stop].astype(np.int64), loss_mask[start:stop].astype(bool)
            )

    def is_intact(self) -> bool:
        """Return whether every file is there at its full length. Reading checks the content."""
        try:
            for split in SPLITS:
                for open_file in (self.tokens, self.loss_mask, self.starts):
                    open_file(split)
        except (OSError, ValueError):
            return False
        return not self.clean or self.clean.is_intact()

    def _open(self, split: Split, suffix: str, dtype: str) -> TokenFile:
        if split == "val" and self.scored:
            return self.scored._open(split, suffix, dtype)
        facts = self.facts
        count = facts.train_tokens if split == "train" else facts.val_stored or facts.val_tokens
        return TokenFile(self.folder / f"{split}{suffix}.bin", dtype, count, self.is_cache)


@dataclass(frozen=True)
class Dataset:
    """The tokens of all the sources of a run, and the tokenizer that made them."""

    tokenizer: Tokenizer
    sources: dict[str, Source]  # data.path is one source, whose name is ""
    followed: HeldOutRecord | None = None  # the record that the division followed

    @property
    def facts(self) -> Facts:
        """Return the totals over the sources."""
        return Facts.total([self.sources[name].facts for name in sorted(self.sources)])

    @property
    def train_tokens(self) -> dict[str, int]:
        """Return the number of training tokens of each source."""
        return {name: source.facts.train_tokens for name, source in self.sources.items()}

    @property
    def has_chats(self) -> bool:
        """Return whether any source holds conversations."""
        return any(source.is_chat for source in self.sources.values())

    @property
    def held_out(self) -> HeldOutRecord:
        """Return the record of the held-out text, which a run keeps in its folder."""
        sources = tuple(own.record for _, own in sorted(self.sources.items()))
        record = self.followed or HeldOutRecord("", ())
        return dataclasses.replace(record, tokenizer_sha256=self.tokenizer.sha256, sources=sources)

    def is_intact(self) -> bool:
        """Return whether the token files of every source are there."""
        return all(source.is_intact() for source in self.sources.values())


def joined_hash(hashes: list[str]) -> str:
    """Return one hash that stands for several. A single hash stands for itself."""
    return hashes[0] if len(hashes) == 1 else checksum(hashes)

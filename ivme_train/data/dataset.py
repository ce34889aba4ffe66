"""Prepared tokens. It is plain data, so a sweep can hand its jobs exactly what it checked."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ivme_train.data.read.shards import ShardTokens
from ivme_train.data.tokenize.token_files import DamagedCache, TokenFile, Tokens
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.files import checksum

# Checking this many takes milliseconds. The rest are checked as training reads them.
TOKENS_CHECKED_AT_ONCE = 2**25


@dataclass(frozen=True)
class Source:
    folder: Path
    dtype: str
    facts: dict[str, Any]
    notes: list[str]  # what was left out, for the user to see
    warnings: list[str]
    shards: dict[str, ShardTokens] = field(default_factory=dict)
    is_cache: bool = True  # so its files can be built again

    @property
    def is_chat(self) -> bool:
        return "val_stored" in self.facts

    def tokens(self, split: str) -> Tokens:
        if self.shards:
            return self.shards[split]
        count = self.facts.get(f"{split}_stored", self.facts[f"{split}_tokens"])
        return TokenFile(self.folder / f"{split}.bin", self.dtype, count, self.is_cache)

    def starts(self) -> Tokens | None:
        """1 at each training token that begins a conversation. None unless they are masked."""
        count = self.facts.get("conversation_starts")
        return TokenFile(self.folder / "starts.bin", "u1", count, self.is_cache) if count else None

    def is_intact(self) -> bool:
        try:
            if starts := self.starts():
                starts[:TOKENS_CHECKED_AT_ONCE]
            for split in () if self.shards else ("train", "val"):
                self.tokens(split)[:TOKENS_CHECKED_AT_ONCE]
        except (OSError, ValueError, DamagedCache):
            return False
        return True


@dataclass(frozen=True)
class Dataset:
    tokenizer: Tokenizer
    sources: dict[str, Source]  # data.path is one, without a name

    @property
    def facts(self) -> dict[str, Any]:
        """`data` in summary.json: the sums over the sources."""
        every = [self.sources[name].facts for name in sorted(self.sources)]
        columns = {key: [facts.get(key, 0) for facts in every] for own in every for key in own}
        return {
            key: joined_hash(values) if isinstance(values[0], str) else sum(values)
            for key, values in columns.items()
        }

    @property
    def train_tokens(self) -> dict[str, int]:
        """Of each source."""
        return {name: source.facts["train_tokens"] for name, source in self.sources.items()}

    @property
    def has_chats(self) -> bool:
        return any(source.is_chat for source in self.sources.values())

    def is_intact(self) -> bool:
        return all(source.is_intact() for source in self.sources.values())


def joined_hash(hashes: list[str]) -> str:
    return hashes[0] if len(hashes) == 1 else checksum(hashes)

"""The two steps of reading as one value, so that an old run can be given its own rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ivme_train.config.data import DataConfig
from ivme_train.data.read.corpus import Corpus
from ivme_train.data.read.listing import Listing, list_files
from ivme_train.events import Listener


@dataclass(frozen=True)
class Reader:
    """Finds files and reads them by today's rules. Its repr is part of the cache's names."""

    def list_files(
        self, patterns: Sequence[str], key: str, config: DataConfig, listener: Listener
    ) -> Listing:
        """Return the files that the setting `key` names with these patterns."""
        return list_files(patterns, key, config, listener)

    def corpus(self, listing: Listing, config: DataConfig, max_bytes: int | None) -> Corpus:
        """Return the text of the listed files, up to `max_bytes`."""
        return Corpus(listing, config, max_bytes)

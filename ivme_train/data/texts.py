"""The sources of a config, before they are tokenized."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ivme_train.config.data import DataConfig
from ivme_train.data.portable import prepared_source
from ivme_train.data.read import shards
from ivme_train.data.ready_tokens import BYTES_A_TOKEN
from ivme_train.data.split.validation import SplitText, listings
from ivme_train.errors import InputError
from ivme_train.events import Listener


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
            with in_source(name):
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


@contextlib.contextmanager
def in_source(name: str) -> Iterator[None]:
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

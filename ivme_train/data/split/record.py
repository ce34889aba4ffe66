"""The record of which text a run held out.

It names each held-out passage by its position and its hash, and so holds none of the text. A
resumed run follows the record instead of choosing again, so it keeps its validation text even
if the rule that chose the passages has changed since.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from ivme_train.errors import InputError


class Passage(NamedTuple):
    """A stretch of held-out text.

    `start` and `stop` count the UTF-8 bytes of a source's cleaned documents, laid end to end. In
    a source of ready-made tokens, they count tokens.
    """

    start: int
    stop: int
    hash: str

    @classmethod
    def of(cls, start: int, content: bytes) -> Passage:
        """Return the passage that begins at byte `start` and holds `content`."""
        return cls(start, start + len(content), passage_hash(content))


def passage_hash(content: bytes) -> str:
    """Return the hash by which a passage is known."""
    return hashlib.blake2b(content, digest_size=8).hexdigest()


@dataclass(frozen=True)
class SourceRecord:
    """What was held out of one source."""

    text_sha256: str  # of the cleaned text, so the files may be renamed or converted
    passages: tuple[Passage, ...]  # in order; empty if the validation text has files of its own
    # The names under which the run's checkpoints and summary know these tokens and this text.
    fingerprint: str
    val_digest: str


@dataclass(frozen=True)
class HeldOutRecord:
    """What a run held out of each of its sources."""

    tokenizer_sha256: str  # of the tokenizer that the fingerprints belong to
    sources: tuple[SourceRecord, ...]
    reading_rules: int | None = None  # for migrations/, if an earlier release read the files

    def find(self, text_sha256: str) -> SourceRecord | None:
        """Return the record of the source with this text, whatever that source is called now."""
        return next((own for own in self.sources if own.text_sha256 == text_sha256), None)

    def to_json(self) -> dict[str, Any]:
        """Return the record as plain data."""
        sources = [
            vars(source) | {"passages": [" ".join(map(str, own)) for own in source.passages]}
            for source in self.sources
        ]
        return vars(self) | {"sources": sources}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> HeldOutRecord:
        """Return the record that `to_json` wrote. Raises InputError for anything else."""
        try:
            sources = (
                SourceRecord(**source | {"passages": tuple(map(_parse, source["passages"]))})
                for source in stored["sources"]
            )
            return cls(stored["tokenizer_sha256"], tuple(sources), stored["reading_rules"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"The record of the held-out text is damaged ({error!r}).") from error


def _parse(line: str) -> Passage:
    start, stop, content_hash = line.split()
    return Passage(int(start), int(stop), content_hash)

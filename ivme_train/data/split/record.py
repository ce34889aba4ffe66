"""The record of which text a run held out.

It names each held-out passage by its position and its hash, and so holds none of the text. A
resumed run follows the record instead of choosing again, so it keeps its validation text even
if the rule that chose the passages has changed since.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ivme_train.data.split.hashing import WINDOW, visible, window_hashes
from ivme_train.errors import InputError

Span = tuple[int, int]  # a start and a stop


class Passage(NamedTuple):
    """A stretch of held-out text.

    `start` and `stop` count the UTF-8 bytes of a source's cleaned documents, laid end to end. In
    a source of ready-made tokens, they count tokens.
    """

    start: int
    stop: int
    hash: str
    # By these, it is found in another text. A passage that is shorter than a window has none.
    opening: int = 0  # the hash of its first window
    indent: int = 0  # the bytes of white space before that

    @classmethod
    def of(cls, start: int, content: bytes) -> Passage:
        """Return the passage that begins at byte `start` and holds `content`."""
        opening = window_hashes(visible(content)[:WINDOW]).tolist() or [0]
        indent = len(content) - len(content.lstrip())
        return cls(start, start + len(content), passage_hash(content), opening[0], indent)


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
    # The spans of the held-out text, laid end to end, that overlap a training text. None if they
    # have yet to be looked for.
    overlap: tuple[Span, ...] | None = None
    scored_whole: bool = False  # although it may overlap

    def to_json(self) -> dict[str, Any]:
        """Return the record as plain data, with a line for each passage and span."""
        overlap = None if self.overlap is None else [_as_line(span) for span in self.overlap]
        return vars(self) | {"passages": [_as_line(p) for p in self.passages], "overlap": overlap}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> SourceRecord:
        """Return the record that `to_json` wrote."""
        passages = tuple(_parse_passage(*line.split()) for line in stored["passages"])
        overlap = stored.get("overlap")
        if overlap is not None:
            overlap = tuple((int(start), int(stop)) for start, stop in map(str.split, overlap))
        return replace(cls(**stored), passages=passages, overlap=overlap)


@dataclass(frozen=True)
class HeldOutRecord:
    """What a run held out of each of its sources."""

    tokenizer_sha256: str  # of the tokenizer that the fingerprints belong to
    sources: tuple[SourceRecord, ...]
    reading_rules: int | None = None  # for migrations/, if an earlier release read the files
    cuts_conversations: bool = False  # after their first window, as earlier releases did

    def find(self, text_sha256: str) -> SourceRecord | None:
        """Return the record of the source with this text, whatever that source is called now."""
        return next((own for own in self.sources if own.text_sha256 == text_sha256), None)

    def to_json(self) -> dict[str, Any]:
        """Return the record as plain data."""
        return vars(self) | {"sources": [source.to_json() for source in self.sources]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> HeldOutRecord:
        """Return the record that `to_json` wrote. Raises InputError for anything else."""
        try:
            sources = tuple(map(SourceRecord.from_json, stored["sources"]))
            return replace(cls(**stored), sources=sources)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"The record of the held-out text is damaged ({error!r}).") from error


def _as_line(values: tuple[int | str, ...]) -> str:
    return " ".join(map(str, values))


def _parse_passage(start: str, stop: str, content_hash: str, *rest: str) -> Passage:
    return Passage(int(start), int(stop), content_hash, *map(int, rest))

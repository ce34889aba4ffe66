"""One source's text, divided into training and validation."""

from __future__ import annotations

import collections
import contextlib
import functools
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Protocol, TypeVar

from ivme_train.config.data import DataConfig
from ivme_train.data.cache import cache_path
from ivme_train.data.read.conversations import Conversation
from ivme_train.data.read.corpus import Piece
from ivme_train.data.read.listing import Listing, standard_library
from ivme_train.data.read.reader import Reader
from ivme_train.data.split.record import HeldOutRecord, Passage
from ivme_train.data.split.selection import choose_passages
from ivme_train.data.split.survey import Reading
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import checksum, read_json, write_json
from ivme_train.migrations.old_reading import OldReader


class KnownByContent(Protocol):
    """A source that has been opened and hashed."""

    sha256: str


Opened = TypeVar("Opened", bound=KnownByContent)


class SourceText:
    """The files of one source, surveyed: those of data.path, and any that are for validation."""

    def __init__(
        self, config: DataConfig, listener: Listener, taken: Collection[str], reader: Reader
    ) -> None:
        """`taken` are the files that other sources have named."""
        listing, val_listing = listings(config, listener, taken, reader)
        self.readings = [Reading(listing, config, "data.path", listener, config.max_bytes, reader)]
        if val_listing:
            self.readings.append(
                Reading(val_listing, config, "data.val_path", listener, None, reader)
            )
        self.is_chat = bool(self.readings[0].survey.conversations)
        if bool(self.readings[-1].survey.conversations) != self.is_chat:
            raise InputError(
                "data.path and data.val_path must both be conversations, or both text."
            )
        self.sha256 = checksum([reading.survey.digest for reading in self.readings])


def open_as_recorded(
    open_source: Callable[[Reader], Opened], held_out: HeldOutRecord | None
) -> Opened:
    """Open a source as its run first did. Text that is new to the run is read as usual."""
    if held_out and held_out.reading_rules:
        with contextlib.suppress(InputError):
            source = open_source(OldReader(held_out.reading_rules))
            if held_out.find(source.sha256):
                return source
    return open_source(Reader())


class SplitText:
    """A source's text, and which part of it is for validation.

    That part is data.val_path, or else the dataset's own validation split, or else passages of
    the text: those of `held_out` if it knows this text, and otherwise newly chosen ones.
    """

    def __init__(
        self,
        config: DataConfig,
        listener: Listener,
        taken: Collection[str] = (),
        held_out: HeldOutRecord | None = None,
    ) -> None:
        """`taken` are the files that other sources have named."""
        text = open_as_recorded(functools.partial(SourceText, config, listener, taken), held_out)
        self.readings = text.readings
        self.main = text.readings[0]
        self.is_chat = text.is_chat
        self.sha256 = text.sha256
        self.bytes = sum(reading.survey.bytes for reading in self.readings)

        recorded = held_out.find(self.sha256) if held_out else None
        self.passages = recorded.passages if recorded else ()
        self.share = 0.0  # of the bytes that newly chosen passages aim at
        if not recorded and len(self.readings) == 1:
            target = min(self.main.survey.bytes * config.val_fraction, config.val_max_bytes)
            self.share = target / self.main.survey.bytes
            self.passages = self._choose(target, config.val_max_bytes, listener)
        self.identity = checksum([self.sha256, self.passages])  # names the cache's entries

    def _choose(self, target: float, max_bytes: int, listener: Listener) -> tuple[Passage, ...]:
        survey = self.main.survey
        cached = cache_path("passages", survey.digest, target, max_bytes)
        if known := read_json(cached):
            return tuple(Passage(*passage) for passage in known["passages"])
        with listener.task("Choosing the validation text", survey.bytes) as advance:
            chosen = choose_passages(self.main.pieces(advance), survey, target, max_bytes)
        if not chosen:
            what = "one conversation" if self.is_chat else f"{survey.bytes} bytes of text"
            raise InputError(
                f"data.path holds only {what}, too little to train on and hold some out for "
                "validation. Give it more, or a data.val_path."
            )
        write_json(cached, {"passages": list(chosen.values())})
        return tuple(chosen.values())

    def pieces(self, on_bytes: Callable[[int], None]) -> Iterator[tuple[Piece, bool]]:
        """Yield all the text, and whether each piece of it is for validation."""
        yield from divide(self.main.pieces(on_bytes), self.passages)
        for reading in self.readings[1:]:
            yield from ((piece, True) for piece in reading.pieces(on_bytes))

    def training_sample(self, max_bytes: int, on_bytes: Callable[[int], None]) -> Iterator[str]:
        """Yield about `max_bytes` of the training text, drawn evenly from all of it."""
        total = self.main.survey.pieces
        wanted = min(total, max(1, total * max_bytes // self.main.survey.bytes))
        training = (piece for piece, for_val in self.pieces(on_bytes) if not for_val)
        for index, piece in enumerate(training):
            if index * wanted // total > (index - 1) * wanted // total:
                yield _words_of(Conversation.from_json(piece.text)) if piece.place else piece.text


def divide(pieces: Iterable[Piece], passages: Iterable[Passage]) -> Iterator[tuple[Piece, bool]]:
    """Cut the pieces where passages begin and end, and yield whether each part is held out."""
    edges: collections.deque[int] = collections.deque()  # where the side changes
    for passage in passages:
        if edges and edges[-1] == passage.start:  # A needless cut could change a token.
            edges[-1] = passage.stop
        else:
            edges += (passage.start, passage.stop)
    position, is_held_out = 0, False
    for piece in pieces:
        content, done = piece.text.encode(), 0
        while edges and edges[0] < position + len(content):
            cut = edges.popleft() - position
            if cut > done:
                yield Piece(content[done:cut].decode(), False), is_held_out
                done = cut
            is_held_out = not is_held_out
        yield (piece._replace(text=content[done:].decode()) if done else piece), is_held_out
        position += len(content)


def _words_of(conversation: Conversation) -> str:
    """Return a conversation's text, with its tools and calls as JSON, as templates write them."""
    parts = [value for message in conversation for value in message.values()]
    parts += conversation.variables.values()
    return "\n".join(p if isinstance(p, str) else json.dumps(p, ensure_ascii=False) for p in parts)


def listings(
    config: DataConfig, listener: Listener, taken: Collection[str], reader: Reader | None = None
) -> tuple[Listing, Listing | None]:
    """Return a source's training files, and its validation files if it has any.

    The training files leave out the validation files and those in `taken`.
    """
    reader = reader or Reader()
    if config.path:
        training = reader.list_files(config.path, "data.path", config, listener)
    else:
        training = standard_library()
    training.leave_out(set(taken) - set(config.path or ()), "files of other sources")
    if not config.val_path:
        return training, Listing(training.validation) if training.validation else None
    validation = reader.list_files(config.val_path, "data.val_path", config, listener)
    training.leave_out({file.name for file in validation.files}, "validation files in data.path")
    return training, validation

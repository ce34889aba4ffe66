"""One source's text, divided into training and validation."""

from __future__ import annotations

import collections
import contextlib
import functools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from ivme_train.cache import cached
from ivme_train.config.data import DataConfig
from ivme_train.data.read.conversations import Conversation
from ivme_train.data.read.corpus import Piece
from ivme_train.data.read.listing import Listing, standard_library
from ivme_train.data.read.reader import Reader
from ivme_train.data.split.division import Inheritance, carried_overlap, decide, outside
from ivme_train.data.split.overlap import HeldOutText, TrainingText, find_copies
from ivme_train.data.split.record import HeldOutRecord, Passage, SourceRecord, Span
from ivme_train.data.split.stretches import Stretch, text_stretches
from ivme_train.data.split.survey import Reading
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import checksum
from ivme_train.migrations.old_reading import OldReader

FEWEST_BYTES = 128  # that can be divided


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
        self.config = config
        self.size = self.readings[0].survey.bytes
        self.conversations = self.readings[0].survey.conversations
        self.has_val_files = bool(val_listing)

    def stretches(self, advance: Callable[[int], None]) -> Iterator[Stretch]:
        """Yield the text of data.path."""
        return text_stretches(self.readings[0].pieces(advance))

    def training_text(self, passages: Sequence[Passage]) -> TrainingText:
        """Return the text that is trained on if these passages are held out."""
        main, spans = self.readings[0], spans_of(passages)
        identity = checksum([main.survey.digest, spans])
        return TrainingText(identity, self.size, lambda: without(main.pieces(_ignore), spans))

    def val_text(self, passages: Sequence[Passage], recorded: SourceRecord) -> HeldOutText:
        """Return the clean part of what a run's record holds out, which lies in these passages."""
        spans = spans_of(passages)
        overlap = (
            (recorded.overlap or ()) if self.has_val_files else carried_overlap(recorded, passages)
        )

        def read() -> Iterator[Piece]:
            if self.has_val_files:
                return without(self.readings[1].pieces(_ignore), overlap)
            pieces = divide(self.readings[0].pieces(_ignore), spans)
            return without((piece for piece, is_held_out in pieces if is_held_out), overlap)

        size = sum(stop - start for start, stop in spans) or self.readings[-1].survey.bytes
        return HeldOutText(checksum([self.sha256, spans, overlap]), size, read)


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
    the text: those of `held_out` if it has them, and otherwise newly chosen ones.
    """

    def __init__(
        self,
        config: DataConfig,
        listener: Listener,
        taken: Collection[str] = (),
        held_out: HeldOutRecord | None = None,
        inheritance: Callable[[], Sequence[Inheritance]] = tuple,
    ) -> None:
        """`taken` are the files that other sources have named."""
        text = open_as_recorded(functools.partial(SourceText, config, listener, taken), held_out)
        self.text = text
        self.readings = text.readings
        self.main = text.readings[0]
        self.is_chat = text.is_chat
        self.sha256 = text.sha256
        self.bytes = sum(reading.survey.bytes for reading in self.readings)
        if not text.has_val_files and (text.conversations == 1 or text.size < FEWEST_BYTES):
            what = "one conversation" if self.is_chat else f"{text.size} bytes of text"
            raise InputError(
                f"data.path holds only {what}, too little to train on and hold some out for "
                "validation. Give it more, or a data.val_path."
            )
        self.passages, self.recorded = decide(text, held_out, inheritance, listener)

    @property
    def identity(self) -> str:
        """Return a hash of the text and its division, which names the cache's entries."""
        return checksum([self.sha256, spans_of(self.passages)])

    def hold_out_copies(self, val_texts: Sequence[HeldOutText], listener: Listener) -> None:
        """Hold out whatever else the text shares with a run's validation texts."""
        spans = spans_of(self.passages)

        def read() -> Iterator[Piece]:
            return (piece for piece, _ in divide(self.main.pieces(_ignore), spans))

        def search() -> list[Passage]:
            with listener.task("Keeping the held-out text out of the new text"):
                shared = find_copies(val_texts, read())
            copies, position = [], 0
            for piece, is_shared in divide(read(), shared):
                content = piece.text.encode()
                if is_shared:
                    copies.append(Passage.of(position, content))
                position += len(content)
            return list(outside(copies, self.passages))

        identity = [self.identity, [text.identity for text in val_texts]]
        copies = (Passage(*passage) for passage in cached("copies", identity, search))
        self.passages = tuple(sorted([*self.passages, *copies]))

    def pieces(self, on_bytes: Callable[[int], None]) -> Iterator[tuple[Piece, bool]]:
        """Yield all the text, and whether each piece of it is for validation."""
        for piece, is_held_out in divide(self.main.pieces(on_bytes), spans_of(self.passages)):
            # Beside validation files, passages are only copies of another source's held-out text.
            if not (is_held_out and self.text.has_val_files):
                yield piece, is_held_out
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


def spans_of(passages: Iterable[Passage]) -> list[Span]:
    """Return where each passage starts and stops."""
    return [(passage.start, passage.stop) for passage in passages]


def without(pieces: Iterable[Piece], spans: Iterable[Span]) -> Iterator[Piece]:
    """Yield the text outside the spans."""
    return (piece for piece, is_inside in divide(pieces, spans) if not is_inside)


def divide(pieces: Iterable[Piece], spans: Iterable[Span]) -> Iterator[tuple[Piece, bool]]:
    """Cut the pieces where spans of their bytes start and stop, and yield which are inside one."""
    edges: collections.deque[int] = collections.deque()  # where the side changes
    for start, stop in spans:
        if edges and edges[-1] == start:  # A needless cut could change a token.
            edges[-1] = stop
        else:
            edges += (start, stop)
    position, is_inside = 0, False
    for piece in pieces:
        content, done = piece.text.encode(), 0
        while edges and edges[0] < position + len(content):
            cut = edges.popleft() - position
            if cut > done:
                yield Piece(content[done:cut].decode(), False), is_inside
                done = cut
            is_inside = not is_inside
        yield (piece._replace(text=content[done:].decode()) if done else piece), is_inside
        position += len(content)


def _ignore(size: int) -> None:
    """Take the place of a progress bar."""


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

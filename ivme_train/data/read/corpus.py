"""Reads a list of files as a stream of cleaned pieces of bounded size."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from ivme_train.config.data import DataConfig
from ivme_train.data.read import gitignore, layout, screening
from ivme_train.data.read.containers import StoredFile
from ivme_train.data.read.conversations import Conversation
from ivme_train.data.read.formats import Document, FileReader
from ivme_train.data.read.listing import Listing, in_order, reasons_to_skip
from ivme_train.data.read.splits import split_word
from ivme_train.errors import InputError

PIECE_CHARS = 2**14
DEEPEST_ARCHIVE = 2  # An archive in an archive is read, but none in that.
UNANSWERED = "conversations without a reply to score"
JSON_AS_TEXT = "Files that look like JSON lines were read as plain text. Add data.format=jsonl"
ENCODED_AS_TEXT = "Mostly encoded data, such as base64, was read because you named its file"
SECRET_AS_TEXT = "A file that is named as a secret is part of the text, and a model can repeat it"
# These findings deserve more than a count.
WARNINGS = (JSON_AS_TEXT, ENCODED_AS_TEXT, SECRET_AS_TEXT)
SCREENED_CHARS = 2**20  # A document is judged by this much of it.
# Cutting between a word and the white space after it does not change a byte-level BPE's tokens.
_WORD_ENDS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S(?=[ \t\n])", re.DOTALL))
_LEADING_BLANK_LINES = re.compile(r"\ufeff*(?:[ \t]*\n)*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SETTLED_MARGIN = 64  # Later text can still change how the last characters are cleaned.


def clean(text: str) -> str:
    """Return the text with Unix line ends.

    Accents stay as they were typed, because llama.cpp would not compose them for the export.
    """
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


class Piece(NamedTuple):
    """A part of a document, or a whole conversation as its `to_json`."""

    text: str
    ends_document: bool
    place: str = ""  # A conversation's file and line. Plain text has none.


class Corpus:
    """The text of some files, which can be read any number of times.

    `findings` counts what the latest reading skipped or repaired, and `examples` has the first
    place of each finding.
    """

    def __init__(self, listing: Listing, config: DataConfig, max_bytes: int | None = None) -> None:
        self.listing = listing
        self.config = config
        self.max_bytes = max_bytes
        self.findings: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self.capped = False  # whether `max_bytes` ended the reading
        self.unread_bytes = 0  # in the files that hold no text

    def versions(self) -> list[tuple[str, str]]:
        """Return each file's name, with a string that changes when what is read of it does."""
        split = self.listing.wanted_split  # It decides what is read of an archive.
        return [(file.name, f"{file.version()} {split}") for file in self.listing.files]

    def documents(self, limit: int = PIECE_CHARS) -> Iterator[tuple[str | int, Iterator[Piece]]]:
        """Yield each document's id, or else its place, with its pieces. An empty one has none."""
        self.findings.clear()
        self.unread_bytes = 0
        for source in self.listing.files:
            try:
                file = StoredFile.on_disk(source.name, source.fetch())
            except OSError as error:
                raise InputError(f"Cannot read {source.name}: {error.strerror}.") from error
            for document in self._read_file(file, source.named_by_user, DEEPEST_ARCHIVE):
                name = document.place if document.id is None else document.id
                yield name, self._pieces_of(document, limit)

    def pieces(self, limit: int, on_bytes: Callable[[int], None]) -> Iterator[Piece]:
        """Yield the pieces of all documents until `max_bytes`, and pass on each one's size."""
        total = 0
        for _, pieces in self.documents(limit):
            for piece in pieces:
                size = len(piece.text.encode())
                on_bytes(size)
                total += size
                if self.max_bytes is not None and total >= self.max_bytes:
                    self.capped = True
                    yield piece._replace(ends_document=True)
                    return
                yield piece

    def _reader(self, file: StoredFile, is_alone: bool) -> FileReader:
        return FileReader(file, self.config, is_alone)

    def _clean(self, text: str) -> str:
        return clean(text)

    def _read_file(self, file: StoredFile, is_named: bool, depth: int) -> Iterator[Document]:
        reader = self._reader(file, is_alone=is_named and len(self.listing.files) == 1)
        is_archive = reader.format in ("zip", "tar")
        if reader.format and not is_archive:
            if screening.has_secret_name(file.name):
                self._note(SECRET_AS_TEXT, file.name)
            yield from self._documents_to_read(reader, is_named)
            if reader.looks_like_json_lines():
                self._note(JSON_AS_TEXT, file.name)
            if reader.dropped_nuls:
                self._note("Dropped NUL characters", file.name, reader.dropped_nuls)
        elif reader.format and depth > 0:
            with reader.explaining_errors(), file.members(reader.format) as members:
                for member in self._members_to_read(members):
                    yield from self._read_file(member, False, depth - 1)
        elif is_named:
            raise InputError(
                f"{file.name} is not text in a format that can be read. Convert it to text, JSONL, "
                "CSV or Parquet. For UTF-16 text, add data.encoding=utf-16. For ready-made "
                "tokens, add data.format=tokens and tokenizer.name."
            )
        else:
            self._note("Skipped non-text files", file.name)
            self.unread_bytes += file.size

    def _members_to_read(self, members: dict[str, StoredFile]) -> Iterator[StoredFile]:
        """Yield an archive's files in the order, and with the omissions, of a folder's."""

        def read_rules(folder: PurePath) -> str:
            file = members.get((folder / ".gitignore").as_posix())
            if file is None:
                return ""
            with file.open() as content:
                return content.read(2**20).decode("utf-8-sig", "replace")

        members = {PurePath(path).as_posix(): file for path, file in members.items()}  # no "./"
        visible = [path for path in members if not layout.is_hidden(path)]
        ignored = gitignore.ignored_in_archive(visible, read_rules)
        reasons = dict.fromkeys(members.keys() - visible, "hidden files")
        reasons |= reasons_to_skip(visible, ignored, self.listing.wanted_split, self.config)
        for path in in_order(members):
            if path in reasons:
                self._note(f"Skipped {reasons[path]}, in archives", members[path].name)
            else:
                yield members[path]

    def _documents_to_read(self, reader: FileReader, is_named: bool) -> Iterator[Document]:
        """Yield a file's documents, without those of other splits, secrets and encoded data."""

        @functools.cache
        def has_training_split() -> bool:
            documents = self._reader(reader.file, reader.is_alone).documents()
            return any(split_word(document.split or "") == "train" for document in documents)

        is_for_training = self.listing.wanted_split == "train"
        for document in reader.documents():
            is_held_out = document.split and split_word(document.split) in ("val", "test")
            if is_held_out and is_for_training and has_training_split():
                self._note("Skipped records of the validation and test splits", document.place)
                continue
            if isinstance(document.content, Conversation):
                yield document
                continue
            start, chunks = _peek(document.content, SCREENED_CHARS)
            is_encoded = screening.is_mostly_encoded(start)
            if is_named:
                if is_encoded:
                    self._note(ENCODED_AS_TEXT, document.place)
            elif is_encoded:
                self._note("Skipped documents of encoded data, such as base64", document.place)
                continue
            elif len(start) < SCREENED_CHARS and screening.holds_secret(start):
                # A longer document is a corpus, and one quoted key should not cost all of it.
                self._note("Skipped documents with a key or password in them", document.place)
                continue
            yield document._replace(content=chunks)

    def _pieces_of(self, document: Document, limit: int) -> Iterator[Piece]:
        if isinstance(document.content, Conversation):
            pieces = self._conversation_pieces(document.content, document.place)
            kind_if_empty = UNANSWERED
        else:
            pieces = cut(document.content, limit, self._clean)
            kind_if_empty = "empty documents"
        is_empty = True
        for piece in pieces:
            is_empty = False
            yield self._without_surrogates(piece, document.place)
        if is_empty:
            self._note(f"Skipped {kind_if_empty}", document.place)

    def _conversation_pieces(self, conversation: Conversation, place: str) -> Iterator[Piece]:
        """Yield the conversation as one piece, unless it has no reply to score."""
        for name in conversation.unread[:20]:
            self._note(f"Conversations whose field '{name}' is not read", place)
        for message in conversation:
            message["content"] = self._clean(message["content"])
        if conversation.has_scored_reply():
            yield Piece(conversation.to_json(), True, place)

    def _without_surrogates(self, piece: Piece, place: str) -> Piece:
        """Replace halves of surrogate pairs, which JSON can hold and UTF-8 cannot."""
        try:
            piece.text.encode()
        except UnicodeEncodeError:
            text, count = _SURROGATE.subn("\N{REPLACEMENT CHARACTER}", piece.text)
            self._note("Replaced halves of surrogate pairs", place, count)
            return piece._replace(text=text)
        return piece

    def _note(self, finding: str, place: str, count: int = 1) -> None:
        self.findings[finding] += count
        self.examples.setdefault(finding, place)


def cut(
    document: Iterable[str], limit: int, clean: Callable[[str], str] = clean
) -> Iterator[Piece]:
    """Clean a document, trim its blank ends, and cut it into pieces of about `limit` characters.

    The cuts depend on the text alone, not on the chunks in which it arrives.
    """
    pending = ""
    blank_chunks: list[str] = []  # They are kept only if more text follows.
    has_started = False
    for chunk in document:
        if not chunk or chunk.isspace():
            blank_chunks.append(chunk)
            continue
        pending = clean(pending + "".join(blank_chunks) + chunk)
        blank_chunks.clear()
        if not has_started:
            pending = _LEADING_BLANK_LINES.sub("", pending, count=1)
            has_started = True
        if len(pending) > limit + _SETTLED_MARGIN:
            start = 0
            end = len(pending.rstrip())
            while end - start > limit + _SETTLED_MARGIN:
                stop = _cut_point(pending, start, start + limit)
                yield Piece(pending[start:stop], False)
                start = stop
            pending = pending[start:]
    pending = pending.rstrip()
    if pending:
        yield Piece(pending, True)


def _peek(chunks: Iterable[str], chars: int) -> tuple[str, Iterable[str]]:
    """Return the first `chars` characters of a stream, and the whole stream."""
    rest = iter(chunks)
    first: list[str] = []
    size = 0
    for chunk in rest:
        first.append(chunk)
        size += len(chunk)
        if size >= chars:
            break
    return "".join(first)[:chars], itertools.chain(first, rest)


def _cut_point(text: str, start: int, latest: int) -> int:
    """Return the end of the last word in the second half of the range, or else `latest`."""
    for pattern in _WORD_ENDS:
        found = pattern.match(text, (start + latest) // 2, latest)
        if found:
            return found.end()
    return latest

"""Opens compressed files and archives."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any

from xopen import xopen

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lzma")
# xopen knows a compression by the file's first bytes, but these files need not begin with them.
_COMPRESSION_BY_SUFFIX = {".zst": "zst", ".zstd": "zst", ".lzma": "xz"}
DAMAGE_ERRORS = (OSError, tarfile.TarError, zipfile.BadZipFile)


def data_suffix(name: str) -> str:
    """Return the extension that says what a file holds: ".jsonl" for "a.jsonl.gz"."""
    path = PurePath(name.lower())
    if path.suffix in COMPRESSED_SUFFIXES:
        path = PurePath(path.stem)
    return path.suffix


@dataclass(frozen=True)
class StoredFile:
    """A file on disk or in an archive, which may be compressed."""

    name: str
    size: int  # in bytes, as it is stored
    open_raw: Callable[[], IO[bytes]]

    @classmethod
    def on_disk(cls, name: str, path: Path) -> StoredFile:
        """Return the file at `path`, which messages call `name`."""

        def open_raw() -> IO[bytes]:
            # A file that is opened by its descriptor has no name for xopen to believe. Browsers
            # unpack a download and leave ".gz" on it.
            return open(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb")

        return cls(name, path.stat().st_size, open_raw)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the decompressed content. Reading it raises OSError if it is damaged."""
        try:
            with self.open_raw() as raw, self._decompress(raw) as content:
                yield content
        except (OSError, UnicodeError, MemoryError):
            raise
        except Exception as error:  # Each decompressor has errors of its own.
            raise OSError(str(error)) from error

    @contextlib.contextmanager
    def open_seekable(self) -> Iterator[IO[bytes]]:
        """Open the content for random access. A compressed file is first unpacked to disk."""
        with self.open_raw() as raw:
            if raw.read(len(self.head)) == self.head:  # It is not compressed.
                raw.seek(0)
                yield raw
                return
        with tempfile.TemporaryFile() as unpacked:
            with self.open() as content:
                shutil.copyfileobj(content, unpacked)
            unpacked.seek(0)
            yield unpacked

    @functools.cached_property
    def head(self) -> bytes:
        """The first 8 kB of the decompressed content."""
        with self.open() as content:
            return content.read(8192)

    @contextlib.contextmanager
    def members(self, archive_format: str) -> Iterator[dict[str, StoredFile]]:
        """Open a "zip" or "tar" archive, and yield its files by their paths in it.

        Nothing is extracted, so no path in the archive reaches the disk.
        """
        list_members = _zip_members if archive_format == "zip" else _tar_members
        with self.open_seekable() as content:
            members: dict[str, StoredFile] = {}
            for path, size, open_member in list_members(content):
                if path in members:
                    raise OSError(f"it has two members named {path}")
                members[path] = StoredFile(f"{self.name}/{path}", size, open_member)
            yield members

    def _decompress(self, raw: Any) -> IO[bytes]:
        compression = _COMPRESSION_BY_SUFFIX.get(PurePath(self.name.lower()).suffix)
        return xopen(raw, "rb", threads=0, format=compression)


_Member = tuple[str, int, Callable[[], Any]]  # its path, its size, and a function that opens it


def _zip_members(content: IO[bytes]) -> Iterator[_Member]:
    archive = zipfile.ZipFile(content)

    def open_member(member: zipfile.ZipInfo) -> IO[bytes]:
        try:
            return archive.open(member)
        except RuntimeError as error:  # It needs a password, or a method that Python lacks.
            raise OSError(f"{error}. Unpack it yourself") from error

    for member in archive.infolist():
        if not member.is_dir():
            yield member.filename, member.file_size, functools.partial(open_member, member)


def _tar_members(content: IO[bytes]) -> Iterator[_Member]:
    archive = tarfile.TarFile(fileobj=content)
    members = archive.getmembers()
    # tarfile takes a broken header for the end, which would lose the rest of the text without a
    # word. A whole archive ends in zeros.
    content.seek(archive.offset)
    rest = content.read(2**20)
    if len(rest) < tarfile.BLOCKSIZE or any(rest):
        last = members[-1].name if members else "its start"
        raise OSError(f"it is cut short or garbled after {last}")
    for member in members:
        if member.isfile():
            yield member.name, member.size, functools.partial(archive.extractfile, member)

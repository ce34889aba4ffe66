"""Compressed files and archives. Both are known by their first bytes, since names mislead."""

from __future__ import annotations

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import IO, Any

import zstandard

Opener = Callable[[], IO[bytes]]
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lzma")
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
DAMAGE += (tarfile.TarError, zipfile.BadZipFile)  # type: ignore[assignment]


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a truncated file for a shorter one, which would lose text."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._ready = file, memoryview(b"")
        self._frame: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            between_frames = self._frame is None or self._frame.eof
            left_over = self._frame.unused_data if self._frame and self._frame.eof else b""
            compressed = left_over or self._file.read(1024)  # which may unpack to 32 MB
            if not compressed:
                if between_frames:
                    return 0
                raise EOFError("the file ends in the middle of a frame")
            if between_frames:
                self._frame = zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
            self._ready = memoryview(self._frame.decompress(compressed))
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size


_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0|\]\0\0": lzma.open,
    rb"\(\xb5/\xfd|[P-_]\*M\x18": lambda file: io.BufferedReader(_Zstd(file)),
}


def data_suffix(name: str) -> str:
    """The extension before that of any compression."""
    path = PurePath(name.lower())
    return (PurePath(path.stem) if path.suffix in COMPRESSED_SUFFIXES else path).suffix


class Packed:
    """A file, or a member of an archive."""

    def __init__(self, name: str, opener: Opener) -> None:
        self.name, self._opener = name, opener

    @functools.cached_property
    def first_bytes(self) -> bytes:
        with self._opener() as file:
            return file.read(8192)

    @functools.cached_property
    def _decompressor(self) -> Callable[[IO[bytes]], Any] | None:
        return next((f for m, f in _DECOMPRESSORS.items() if re.match(m, self.first_bytes)), None)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self._opener() as file:
            yield self._decompressor(file) if self._decompressor else file

    @contextlib.contextmanager
    def open_to_seek(self) -> Iterator[IO[bytes]]:
        """For formats that jump about, a compressed file is first unpacked to disk."""
        with self.open() as file:
            if not self._decompressor:
                yield file
                return
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(file, unpacked)
                unpacked.seek(0)
                yield unpacked

    @functools.cached_property
    def start(self) -> bytes:
        """The first bytes once unpacked."""
        if not self._decompressor:
            return self.first_bytes
        with self.open() as file:
            return file.read(8192)

    def is_archive(self) -> bool:
        return self.start.startswith(b"PK\3\4") or self.start[257:263] in (b"ustar\0", b"ustar ")

    @contextlib.contextmanager
    def members(self) -> Iterator[dict[str, tuple[Opener, int]]]:
        """Each file's opener and size, by its path. No path from the archive reaches the disk."""
        with self.open_to_seek() as file:
            if self.start.startswith(b"PK"):
                with zipfile.ZipFile(file) as zipped:
                    yield {
                        m.filename: (functools.partial(_unzipped, zipped, m), m.file_size)
                        for m in zipped.infolist()
                        if not m.is_dir()
                    }
            else:
                with tarfile.open(fileobj=file, mode="r:") as tar:
                    extract: Any = tar.extractfile
                    yield {
                        m.name: (functools.partial(extract, m), m.size) for m in tar if m.isfile()
                    }


def _unzipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    try:
        return archive.open(member)
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise OSError(f"{error}. Unpack it yourself") from error

"""Compressed files and archives. Both are known by their first bytes, since names mislead."""

from __future__ import annotations

import bz2
import contextlib
import functools
import gzip
import lzma
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import IO, Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Opener = Callable[[], IO[bytes]]
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lzma")
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
DAMAGE += (tarfile.TarError, zipfile.BadZipFile)  # type: ignore[assignment]
# `zstd --long` writes windows that are larger than a reader allows by default.
_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0|\]\0\0": lzma.open,
    rb"\(\xb5/\xfd|[P-_]\*M\x18": functools.partial(zstd.ZstdFile, options=_ANY_WINDOW),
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
    def members(self, strict: bool) -> Iterator[dict[str, tuple[Opener, int]]]:
        """Each file's opener and size, by its path. No path from the archive reaches the disk.

        `strict` refuses an archive of which some text would be left unread.
        """
        with self.open_to_seek() as file:
            is_zip = self.start.startswith(b"PK") or data_suffix(self.name) == ".zip"
            found: dict[str, tuple[Opener, int]] = {}
            for name, opener, size in _zip_members(file) if is_zip else _tar_members(file, strict):
                if strict and name in found:
                    raise OSError(f"it has two members named {name}")
                found[name] = opener, size
            yield found


def _zip_members(file: IO[bytes]) -> Iterator[tuple[str, Opener, int]]:
    archive = zipfile.ZipFile(file)
    for member in archive.infolist():
        if not member.is_dir():
            yield member.filename, functools.partial(_unzipped, archive, member), member.file_size


def _tar_members(file: IO[bytes], strict: bool) -> Iterator[tuple[str, Opener, int]]:
    archive: Any = tarfile.TarFile(fileobj=file)
    name = "its start"
    try:
        for member in archive:
            name = member.name
            if member.isfile():
                yield name, functools.partial(archive.extractfile, member), member.size
    except tarfile.ReadError as error:
        raise OSError(f"{error} in or after {name}") from error
    if strict:  # tarfile takes a broken header for the end, but a whole archive ends in zeros
        file.seek(archive.offset)
        header = file.read(tarfile.BLOCKSIZE)
        rest = iter(functools.partial(file.read, 2**20), b"")
        if header != bytes(tarfile.BLOCKSIZE) or any(block.strip(b"\0") for block in rest):
            following = header[:100].partition(b"\0")[0].decode(errors="replace")
            of = f", that of {following}," if following else ""
            raise OSError(f"the header after {name}{of} is cut short or garbled")


def _unzipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    try:
        return archive.open(member)
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise OSError(f"{error}. Unpack it yourself") from error

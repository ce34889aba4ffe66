"""Files of tokens with a checksum for each block, so that only what is read needs checking."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ivme_train.errors import IvmeError

BLOCK_TOKENS = 8192


class DamagedCache(IvmeError):
    """A block of a token file fails its checksum."""


class Tokens(Protocol):
    """A long sequence of numbers, one for each token, that is read in slices."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> NDArray[np.integer[Any]]: ...


def token_dtype(vocab_size: int) -> str:
    """Return the narrowest type that holds every id of a vocabulary."""
    return "<u2" if vocab_size <= 2**16 else "<u4"


def write_checksums(path: Path, dtype: str) -> None:
    """Write the .crc file that `TokenFile` needs beside a file of tokens."""
    with path.open("rb") as tokens, path.with_suffix(".crc").open("wb") as sums:
        while block := tokens.read(BLOCK_TOKENS * np.dtype(dtype).itemsize):
            sums.write(zlib.crc32(block).to_bytes(4, "little"))


class TokenFile:
    """A memory-mapped file of `count` tokens. Opening it raises ValueError if it is short."""

    def __init__(self, path: Path, dtype: str, count: int, is_cache: bool = True) -> None:
        self._path = path
        self._count = count
        self._is_cache = is_cache
        if count:
            blocks = -(-count // BLOCK_TOKENS)
            self._ids = np.asarray(np.memmap(path, dtype, "r", shape=count))
            self._sums = np.fromfile(path.with_suffix(".crc"), "<u4").reshape(blocks)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, span: slice) -> NDArray[np.integer[Any]]:
        start, stop, _ = span.indices(self._count)
        if start >= stop:
            return np.empty(0, np.int64)
        for block in range(start // BLOCK_TOKENS, -(-stop // BLOCK_TOKENS)):
            self._check(block)
        return self._ids[start:stop]

    def _check(self, block: int) -> None:
        ids = self._ids[block * BLOCK_TOKENS : (block + 1) * BLOCK_TOKENS]
        if zlib.crc32(ids.data) == self._sums[block]:
            return
        if not self._is_cache:
            raise DamagedCache(f"{self._path} is damaged. Copy it again.")
        self._path.with_suffix(".crc").unlink(missing_ok=True)  # so that it is built again
        raise DamagedCache(
            f"The token cache {self._path} is damaged. The next command builds it again."
        )

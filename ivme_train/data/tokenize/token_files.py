"""A file of tokens that checks each block as it is read, so that opening it reads no tokens."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ivme_train.errors import IvmeError

BLOCK_TOKENS = 8192


class DamagedCache(IvmeError):
    pass


def write_checksums(path: Path, dtype: np.dtype[Any]) -> None:
    with path.open("rb") as tokens, path.with_suffix(".crc").open("wb") as sums:
        while block := tokens.read(BLOCK_TOKENS * dtype.itemsize):
            sums.write(zlib.crc32(block).to_bytes(4, "little"))


class Tokens(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> NDArray[np.integer[Any]]: ...


class TokenFile:
    def __init__(self, path: Path, dtype: str, count: int, is_cache: bool = True) -> None:
        """Raises ValueError if a file is short."""
        self._path, self._count, self._is_cache = path, count, is_cache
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
            ids = self._ids[block * BLOCK_TOKENS : (block + 1) * BLOCK_TOKENS]
            if zlib.crc32(ids.data) != self._sums[block]:
                if not self._is_cache:
                    raise DamagedCache(f"{self._path} is damaged. Copy it again.")
                self._path.with_suffix(".crc").unlink(missing_ok=True)  # so it is built again
                raise DamagedCache(
                    f"The token cache {self._path} is damaged. The next command builds it again."
                )
        return self._ids[start:stop]

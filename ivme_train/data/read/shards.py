"""Reads the token files of nanoGPT, llm.c, Megatron and datatrove where they lie."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ivme_train.data.read.listing import SourceFile
from ivme_train.errors import InputError

LLMC_HEADER_BYTES = 1024
LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
BARE_TYPES = {64: "<i8", 32: "<i4", 16: "<u2"}
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents
MEGATRON_TYPES = {1: "u1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
SUFFIXES = (".bin", ".npy", ".ds")
LARGEST_VOCABULARY = 2**19
# The start checks and fingerprints this many tokens, evenly spread. The rest are checked as read.
SAMPLED_TOKENS = 2**24
BLOCK_TOKENS = 2**16


@dataclass(frozen=True)
class Shard:
    """A run of token ids in a file."""

    path: Path
    dtype: str
    offset: int  # in bytes
    count: int

    def part(self, start: int, stop: int) -> Shard:
        """Return the tokens from `start` to `stop`."""
        skipped = start * np.dtype(self.dtype).itemsize
        return replace(self, offset=self.offset + skipped, count=stop - start)


def is_shard(file: SourceFile) -> bool:
    """Return whether a listed file is read as tokens under data.format=tokens."""
    return file.named_by_user or file.name.lower().endswith(SUFFIXES)


def count_tokens(file: SourceFile, bits: int | None) -> int:
    """Return how many tokens a file holds. One that is not downloaded is judged by its size."""
    if not file.is_downloaded():
        return file.size * 8 // (bits or 16)
    path = file.fetch()
    if path.suffix == ".idx":  # Megatron's index was named in place of its tokens.
        path = path.with_suffix(".bin")
    return open_shard(path, bits, LARGEST_VOCABULARY if bits else 2**16).count


def open_shard(path: Path, bits: int | None, vocab_size: int) -> Shard:
    """Find the tokens in a file. `bits` is their width, if it has no header or index."""
    size = path.stat().st_size
    index = path.with_suffix(".idx")
    with path.open("rb") as file:
        start = file.read(12).ljust(12)
        magic, version, count = struct.unpack("<iiI", start)
        if (magic, version) in LLMC_TYPES:
            shard = Shard(path, LLMC_TYPES[magic, version], LLMC_HEADER_BYTES, count)
        elif magic // 10**4 in (2024, 2025) and 0 <= version < 100 and not any(file.read(64)):
            raise InputError(f"{path} has an unknown llm.c header: {magic}, version {version}.")
        elif start.startswith(b"\x93NUMPY"):
            shard = _numpy(path)
        elif path.suffix == ".ds":
            shard = _datatrove(path, size)
        elif index.exists():
            shard = _megatron(path, index)
        else:
            dtype = BARE_TYPES[_width(path, bits, vocab_size)]
            shard = Shard(path, dtype, 0, math.ceil(size / np.dtype(dtype).itemsize))
    expected = shard.offset + shard.count * np.dtype(shard.dtype).itemsize
    if size != expected:
        raise InputError(
            f"{path} has {size:,} bytes, but {shard.count:,} tokens of {np.dtype(shard.dtype)} "
            f"need {expected:,}. It was cut short or added to. Copy it again."
        )
    return shard


def _width(path: Path, given: int | None, vocab_size: int) -> int:
    """Return the bits of an id in a file without a header: the most that give token ids.

    Ids that are read too wide are enormous. Read too narrow, they are valid ids between zeros.
    """
    limit = vocab_size if given else max(vocab_size, LARGEST_VOCABULARY)
    for bits, dtype in BARE_TYPES.items():
        ids = np.fromfile(path, dtype, BLOCK_TOKENS)
        if ids.any() and -limit < ids.min() and ids.max() < limit:
            if given and given != bits:
                raise InputError(
                    f"{path} holds {bits}-bit ids, but data.token_bits is {given}. Leave that out."
                )
            return bits
    return given or (16 if vocab_size <= 2**16 else 32)


def _datatrove(path: Path, size: int) -> Shard:
    """Open a datatrove file. Its index lists where documents end, so the last is the count."""
    index = path.with_suffix(".ds.index")
    with index.open("rb") as file:
        file.seek(max(0, index.stat().st_size - 8))
        count = int.from_bytes(file.read(8), "little")
    if size not in (2 * count, 4 * count):
        raise InputError(f"{path} or {index.name} was cut short. Copy both again.")
    return Shard(path, "<u2" if size == 2 * count else "<u4", 0, count)


def _numpy(path: Path) -> Shard:
    try:
        array = np.load(path, mmap_mode="r")
    except Exception as error:  # numpy parses the header as Python, which can raise anything
        raise InputError(
            f"{path} is damaged, or holds no numbers ({error}). Copy it again."
        ) from error
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise InputError(f"{path} must hold whole numbers in C order, not {array.dtype}.")
    return Shard(path, array.dtype.str, array.offset, array.size)


def _megatron(path: Path, index: Path) -> Shard:
    with index.open("rb") as file:
        try:
            magic, _, code, sequences, _ = MEGATRON_HEADER.unpack(file.read(MEGATRON_HEADER.size))
            dtype = {MEGATRON_MAGIC: MEGATRON_TYPES}[magic][code]
            # The last sequence's length and offset give the file's size.
            file.seek(MEGATRON_HEADER.size + 4 * (sequences - 1))
            (length,) = struct.unpack("<i", file.read(4))
            file.seek(8 * (sequences - 1), 1)
            (offset,) = struct.unpack("<q", file.read(8))
        except (struct.error, KeyError, ValueError, OverflowError) as error:
            raise InputError(f"{index} is not a whole Megatron index. Copy it again.") from error
    return Shard(path, dtype, 0, offset // np.dtype(dtype).itemsize + length)


class ShardTokens:
    """The tokens of several shards as one sequence, which can be sliced.

    It reads the files and does not map them, which keeps the memory flat and no file open.
    """

    def __init__(self, shards: Sequence[Shard], vocab_size: int) -> None:
        self.shards = [shard for shard in shards if shard.count]
        self._vocab_size = vocab_size
        self._starts = [0, *itertools.accumulate(shard.count for shard in self.shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> NDArray[np.integer[Any]]:
        start, stop, _ = span.indices(len(self))
        parts = [self._read(shard) for shard in self.between(start, stop)]
        return np.concatenate([np.empty(0, np.int64), *parts])

    def between(self, start: int, stop: int) -> list[Shard]:
        """Return the parts of the shards that hold the tokens from `start` to `stop`."""
        first = bisect.bisect(self._starts, start) - 1
        last = bisect.bisect_left(self._starts, stop)
        return [
            shard.part(max(0, start - at), min(shard.count, stop - at))
            for shard, at in zip(self.shards[first:last], self._starts[first:], strict=False)
        ]

    def spans(self, edges: Sequence[int]) -> ShardTokens:
        """Return the tokens from the first edge to the second, the third to the fourth, etc."""
        pairs = zip(edges[::2], edges[1::2], strict=True)
        parts = [part for start, stop in pairs for part in self.between(start, stop)]
        return ShardTokens(parts, self._vocab_size)

    def fingerprint(self) -> str:
        """Return a hash of the length and of an even sample of the tokens, and check those."""
        digest = hashlib.sha256(b"%d" % len(self))
        stride = max(BLOCK_TOKENS, len(self) * BLOCK_TOKENS // SAMPLED_TOKENS)
        for start in range(0, len(self), stride):
            digest.update(self[start : start + BLOCK_TOKENS].astype("<u4").data)
        for shard in self.shards:
            self._read(shard.part(0, min(shard.count, 4096)))  # which checks the ids
        return digest.hexdigest()

    def _read(self, shard: Shard) -> NDArray[np.int64]:
        stored = np.fromfile(shard.path, shard.dtype, shard.count, offset=shard.offset)
        ids = stored.astype(np.int64)
        if len(ids) < shard.count:
            raise InputError(f"{shard.path} has become shorter. Restore it.")
        beyond = (ids < 0) | (ids >= self._vocab_size)
        if beyond.any():
            at = shard.offset + int(beyond.argmax()) * np.dtype(shard.dtype).itemsize
            raise InputError(
                f"{shard.path} has the id {ids[beyond][0]:,} at byte {at:,}, beyond the vocabulary "
                f"of {self._vocab_size:,}. Give tokenizer.name the tokenizer that made the file."
            )
        return ids

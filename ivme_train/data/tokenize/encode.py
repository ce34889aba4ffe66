"""Streams pieces of text through a tokenizer into token files."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ivme_train.data.read.corpus import Piece
from ivme_train.data.tokenize.round_trip import RoundTrip
from ivme_train.data.tokenize.token_files import write_checksums
from ivme_train.data.tokenize.tokenizer import ANCHOR, Tokenizer

BATCH_CHARS = 2**21
BATCH_PIECES = 2**13

Batch = list[tuple[Piece, bool]]


def write_tokens(
    pieces: Iterable[tuple[Piece, bool]], tokenizer: Tokenizer, folder: Path
) -> dict[str, Any]:
    """Writes train.bin and val.bin, with an end token after each document. Returns their facts."""
    dtype, round_trip = np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4"), RoundTrip(tokenizer)
    digests = {False: hashlib.sha256(), True: hashlib.sha256()}
    counts = {False: 0, True: 0}
    val_bytes, val_documents, document = 0, dict[int, list[int]](), 0
    with (
        (folder / "train.bin").open("wb") as train_file,
        (folder / "val.bin").open("wb") as val_file,
        (folder / "hashes").open("wb") as hash_file,
    ):
        for batch, encodings in _encode_ahead(_batches(pieces), tokenizer):
            round_trip.see([piece.text for piece, _ in batch], encodings)
            ids: dict[bool, list[int]] = {False: [], True: []}
            train_hashes = []
            for ((text, ends_document, _), for_val), own in zip(batch, encodings, strict=True):
                ids[for_val] += own
                if for_val:
                    val_bytes += len(text.encode())
                    val_documents.setdefault(document, []).append(hash(text))
                else:
                    train_hashes.append(hash(text))
                if ends_document:
                    ids[for_val].append(tokenizer.end_id)
                    document += 1
            hash_file.write(np.array(train_hashes, np.int64).data)
            for for_val, file in ((False, train_file), (True, val_file)):
                tokens = np.fromiter(ids[for_val], "<u4", len(ids[for_val]))
                digests[for_val].update(tokens.data)
                counts[for_val] += len(tokens)
                file.write(tokens.astype(dtype).data)
    for split in ("train", "val"):
        write_checksums(folder / f"{split}.bin", dtype)
    duplicates = _count_duplicates(list(val_documents.values()), folder / "hashes")
    (folder / "hashes").unlink()
    return {
        "dtype": dtype.str,
        "notes": [],
        "warnings": round_trip.warnings(),
        "train_tokens": counts[False],
        "val_tokens": counts[True],
        "val_bytes": val_bytes,
        "val_documents": len(val_documents),
        "val_duplicates": duplicates,
        "fingerprint": hashlib.sha256(digests[False].digest() + digests[True].digest()).hexdigest(),
    }


def _batches(pieces: Iterable[tuple[Piece, bool]]) -> Iterator[Batch]:
    batch: Batch = []
    chars = 0
    for item in pieces:
        batch.append(item)
        chars += len(item[0].text)
        if chars >= BATCH_CHARS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, chars = [], 0
    yield batch


def _encode_ahead(
    batches: Iterator[Batch], tokenizer: Tokenizer
) -> Iterator[tuple[Batch, list[list[int]]]]:
    """The tokenizer works on the next batch, on all cores, while Python reads and writes."""
    skipped, is_inside = len(tokenizer.anchor_ids), False
    encode = functools.partial(tokenizer.backend.encode_batch_fast, add_special_tokens=False)

    def submit(batch: Batch) -> tuple[Batch, list[bool], Future[Any]]:
        nonlocal is_inside
        *inside, is_inside = [is_inside, *(not piece.ends_document for piece, _ in batch)]
        both = zip(inside, batch, strict=True)
        texts = [ANCHOR + piece.text if at and skipped else piece.text for at, (piece, _) in both]
        return batch, inside, pool.submit(encode, texts)

    with ThreadPoolExecutor(2) as pool:
        for current, _ahead in itertools.pairwise(itertools.chain(map(submit, batches), [None])):
            assert current
            batch, inside, encodings = current
            both = zip(inside, encodings.result(), strict=True)
            yield batch, [e.ids[skipped:] if at else tokenizer.begin_ids + e.ids for at, e in both]


def _count_duplicates(val_documents: list[list[int]], train_hashes: Path) -> int:
    """Validation documents whose every piece is also in the training text."""
    wanted: NDArray[np.int64] = np.fromiter(itertools.chain(*val_documents), np.int64)
    found: set[int] = set()
    with train_hashes.open("rb") as file:
        while block := file.read(2**23):
            found.update(wanted[np.isin(wanted, np.frombuffer(block, np.int64))].tolist())
    return sum(found.issuperset(document) for document in val_documents)

"""Streams pieces of text through a tokenizer into token files."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ivme_train.data.corpus import Piece
from ivme_train.data.tokenizer import end_id, vocab_size
from ivme_train.data.tokens import write_checksums

BATCH_CHARS = 2**21
BATCH_PIECES = 2**13

Batch = list[tuple[Piece, bool]]


def write_tokens(
    pieces: Iterable[tuple[Piece, bool]], tokenizer: Tokenizer, folder: Path
) -> dict[str, Any]:
    """Writes train.bin and val.bin, with an end token after each document. Returns their facts."""
    dtype = np.dtype("<u2" if vocab_size(tokenizer) <= 2**16 else "<u4")
    end = end_id(tokenizer)
    digests = {False: hashlib.sha256(), True: hashlib.sha256()}
    counts = {False: 0, True: 0}
    val_bytes, val_documents, document = 0, dict[int, list[int]](), 0
    with (
        (folder / "train.bin").open("wb") as train_file,
        (folder / "val.bin").open("wb") as val_file,
        (folder / "hashes").open("wb") as hash_file,
    ):
        for batch, encodings in _encode_ahead(_batches(pieces), tokenizer):
            ids: dict[bool, list[int]] = {False: [], True: []}
            train_hashes = []
            for ((text, ends_document), for_val), encoding in zip(batch, encodings, strict=True):
                ids[for_val] += encoding.ids
                if for_val:
                    val_bytes += len(text.encode())
                    val_documents.setdefault(document, []).append(hash(text))
                else:
                    train_hashes.append(hash(text))
                if ends_document:
                    ids[for_val].append(end)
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


def _encode_ahead(batches: Iterator[Batch], tokenizer: Tokenizer) -> Iterator[tuple[Batch, Any]]:
    """The tokenizer works on the next batch, on all cores, while Python reads and writes."""

    def encode(batch: Batch) -> tuple[Batch, Any]:
        texts = [piece.text for piece, _ in batch]
        return batch, tokenizer.encode_batch_fast(texts, add_special_tokens=False)

    with ThreadPoolExecutor(2) as pool:
        futures = itertools.chain((pool.submit(encode, batch) for batch in batches), [None])
        for current, _ahead in itertools.pairwise(futures):
            if current is not None:
                yield current.result()


def _count_duplicates(val_documents: list[list[int]], train_hashes: Path) -> int:
    """Validation documents whose every piece is also in the training text."""
    wanted: NDArray[np.int64] = np.fromiter(itertools.chain(*val_documents), np.int64)
    found: set[int] = set()
    with train_hashes.open("rb") as file:
        while block := file.read(2**23):
            found.update(wanted[np.isin(wanted, np.frombuffer(block, np.int64))].tolist())
    return sum(found.issuperset(document) for document in val_documents)

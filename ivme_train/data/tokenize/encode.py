"""Plain text as token files: the documents follow each other, with an end token after each."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ivme_train.data.dataset import SPLITS, Facts, Source, Split
from ivme_train.data.read.corpus import Piece
from ivme_train.data.split.survey import END_OF_DOCUMENT
from ivme_train.data.tokenize.round_trip import RoundTrip
from ivme_train.data.tokenize.token_files import token_dtype, write_checksums
from ivme_train.data.tokenize.tokenizer import ANCHOR, Tokenizer
from ivme_train.data.tokenize.words import Ids, WordEncoder

BATCH_CHARS = 2**20
BATCH_PIECES = 2**13

Batch = list[tuple[Piece, bool]]  # pieces, and whether each is for validation


def write_tokens(
    pieces: Iterable[tuple[Piece, bool]], tokenizer: Tokenizer, folder: Path
) -> Source:
    """Write train.bin and val.bin from pieces that each say whether they are for validation."""
    dtype = token_dtype(tokenizer.size)
    round_trip = RoundTrip(tokenizer)
    digests = {split: hashlib.sha256() for split in SPLITS}
    counts = dict.fromkeys(SPLITS, 0)
    val_digest = hashlib.sha256()
    val_documents = set()
    end = np.array([tokenizer.end_id], np.uint32)
    documents = text_bytes = val_bytes = 0
    with (
        (folder / "train.bin").open("wb") as train_file,
        (folder / "val.bin").open("wb") as val_file,
    ):
        for batch, encodings in _encode_ahead(_batches(pieces), tokenizer):
            round_trip.see([piece.text for piece, _ in batch], encodings)
            ids: dict[Split, list[Ids]] = {split: [end[:0]] for split in SPLITS}
            for (piece, for_val), own_ids in zip(batch, encodings, strict=True):
                content = piece.text.encode()
                text_bytes += len(content)
                if for_val:
                    val_bytes += len(content)
                    val_digest.update(content + END_OF_DOCUMENT * piece.ends_document)
                    val_documents.add(documents)
                ids["val" if for_val else "train"] += [own_ids, end[: piece.ends_document]]
                documents += piece.ends_document
            for split, file in zip(SPLITS, (train_file, val_file), strict=True):
                tokens = np.concatenate(ids[split], dtype="<u4")
                digests[split].update(tokens.data)
                counts[split] += len(tokens)
                file.write(tokens.astype(dtype).data)
    for split in SPLITS:
        write_checksums(folder / f"{split}.bin", dtype)
    facts = Facts(
        documents=documents,
        bytes=text_bytes,
        train_tokens=counts["train"],
        val_tokens=counts["val"],
        val_bytes=val_bytes,
        val_documents=len(val_documents),
        fingerprint=hashlib.sha256(digests["train"].digest() + digests["val"].digest()).hexdigest(),
        val_digest=val_digest.hexdigest(),
    )
    return Source(folder, dtype, facts, warnings=round_trip.warnings())


def _batches(pieces: Iterable[tuple[Piece, bool]]) -> Iterator[Batch]:
    batch: Batch = []
    chars = 0
    for piece, for_val in pieces:
        batch.append((piece, for_val))
        chars += len(piece.text)
        if chars >= BATCH_CHARS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, chars = [], 0
    yield batch


def _encode_ahead(
    batches: Iterator[Batch], tokenizer: Tokenizer
) -> Iterator[tuple[Batch, list[Ids]]]:
    """Yield each batch with its ids, while the tokenizer works on the next one on all cores.

    A piece that begins a document gets the begin tokens. One that continues a document is encoded
    after ANCHOR if the tokenizer would otherwise put a space before it.
    """
    anchor = ANCHOR if tokenizer.anchor_ids else ""
    begin = np.array(tokenizer.begin_ids, np.uint32)

    def ids_of(continues: list[bool], encodings: list[Ids]) -> list[Ids]:
        return [
            own[len(tokenizer.anchor_ids) :] if is_inside else np.concatenate([begin, own])
            for is_inside, own in zip(continues, encodings, strict=True)
        ]

    with ThreadPoolExecutor(1) as worker:
        encoder = WordEncoder(tokenizer, worker)
        waiting, is_inside = [], False
        for batch in batches:
            texts, continues = [], []
            for piece, _ in batch:
                texts.append(anchor + piece.text if is_inside else piece.text)
                continues.append(is_inside)
                is_inside = not piece.ends_document
            waiting.append((batch, continues, encoder.start(texts)))
            if len(waiting) > 1:
                batch, continues, result = waiting.pop(0)
                yield batch, ids_of(continues, result())
        for batch, continues, result in waiting:
            yield batch, ids_of(continues, result())

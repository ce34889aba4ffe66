"""A source from token files that another tool wrote."""

from __future__ import annotations

from pathlib import Path

from ivme_train.config.data import DataConfig
from ivme_train.data.cache import cache_path
from ivme_train.data.dataset import Source
from ivme_train.data.read import shards
from ivme_train.data.split.selection import token_span_edges
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.files import (
    checksum,
    read_json,
    sealed,
    unsealed,
    write_json,
)

BYTES_A_TOKEN = 4  # roughly, for limits in bytes on ready-made tokens


def from_shards(files: list[list[Path]], config: DataConfig, tokenizer: Tokenizer) -> Source:
    try:
        train, val = (
            shards.ShardTokens(
                [shards.open_shard(path, config.token_bits, tokenizer.size) for path in paths],
                tokenizer.size,
            )
            for paths in files
        )
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    end = min(len(train), (config.max_bytes or 2**63) // BYTES_A_TOKEN)
    if end < 2 or (config.val_path and not len(val)):
        raise InputError(
            "data.path or data.val_path has no .bin, .npy or .ds files with tokens in them."
        )
    edges = [0, end]  # between the runs of training and validation tokens, which alternate
    if not len(val):
        count = max(1, int(min(end * config.val_fraction, config.val_max_bytes / BYTES_A_TOKEN)))
        edges[1:1] = token_span_edges(end, count) if config.version > 2 else [end - count, end]
        val = train.spans(edges[1:-1])
    train = train.spans(edges)
    fingerprints = train.fingerprint(), val.fingerprint()
    measured = cache_path("shards", fingerprints[1], tokenizer.sha256)
    if not (known := unsealed(read_json(measured))):
        blocks = (val[at : at + 2**20].tolist() for at in range(0, len(val), 2**20))
        size = sum(len(tokenizer.backend.decode(ids).encode()) for ids in blocks)
        write_json(measured, sealed(known := {"val_bytes": max(1, size)}))
    facts = known | {
        "documents": len({shard.path for shard in train.shards}),
        "bytes": round(known["val_bytes"] * (1 + len(train) / len(val))),
        "train_tokens": len(train),
        "val_tokens": len(val),
        "val_documents": len({shard.path for shard in val.shards}),
        "val_duplicates": 0,
        "fingerprint": checksum(fingerprints),
        "val_digest": fingerprints[1],
    }
    note = "Ready-made tokens: each file counts as a document, and the bytes are estimated."
    return Source(files[0][0].parent, "", facts, [note], [], {"train": train, "val": val})

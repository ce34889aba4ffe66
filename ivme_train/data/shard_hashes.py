"""Hashes of whole token files, by which a run notices that one of them has changed."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ivme_train.cache import cache_path
from ivme_train.data.dataset import Source
from ivme_train.files import file_sha256, read_json, write_json


def shard_hashes(source: Source) -> list[list[str]]:
    """Return the name and the SHA-256 of each file that a source of ready-made tokens reads."""
    shards = (shard for tokens in source.shards.values() for shard in tokens.shards)
    paths = list(dict.fromkeys(shard.path for shard in shards))
    with ThreadPoolExecutor() as pool:
        hashes = pool.map(_cached_sha256, paths)
    return [[path.name, sha256] for path, sha256 in zip(paths, hashes, strict=True)]


def _cached_sha256(path: Path) -> str:
    """Return a file's hash. Each machine reads it through once, and again only if it is touched."""
    status = path.stat()
    entry = cache_path("hashes", str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    known = read_json(entry)
    if not known:
        known = {"sha256": file_sha256(path)}
        write_json(entry, known)
    return str(known["sha256"])

"""How much text each source has or needs, from the weights and the files' sizes alone."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from dataclasses import dataclass
from pathlib import PurePath

from ivme_train.config.data import DataConfig
from ivme_train.data.portable import prepared_source
from ivme_train.data.read import hub
from ivme_train.data.split.validation import listings
from ivme_train.errors import IvmeError
from ivme_train.events import Listener

# English takes about 4.3 bytes a token, so this leaves room for validation and for denser text.
BYTES_TO_READ_A_TOKEN = 5
FEWEST_BYTES_TO_READ = 10_000
HUB_SECONDS = 4.0
# Rough bytes of text in a byte of file. A file of tokens has 2 bytes for about 4 of text.
EXPANSION = {".parquet": 1.7, ".gz": 2.5, ".tgz": 2.5, ".zip": 2.5, ".zst": 2.8, ".zstd": 2.8}
EXPANSION |= {".bz2": 3.4, ".xz": 3.4, ".bin": 2, ".npy": 2, ".ds": 2}


@dataclass(frozen=True)
class SourceEstimate:
    text_bytes: int
    download_bytes: int
    is_guess: bool = False  # the Hub did not answer, so both sizes come from the weight


def is_on_hub(config: DataConfig) -> bool:
    return any(path.startswith(hub.PREFIX) for path in config.path or ())


def bytes_needed(config: DataConfig, name: str, tokens: float) -> int:
    """Enough text for a source's share of the tokens, in whichever phase that is larger."""

    def share(weights: dict[str, float | None]) -> float:
        pooled = 1 if None in weights.values() else 0  # all sources without a weight
        own = weights.get(name, 0)
        return (1 if own is None else own) / (pooled + sum(filter(None, weights.values())))

    largest = max(share(config.weights(decaying)) for decaying in (False, True))
    return max(FEWEST_BYTES_TO_READ, round(tokens * largest * BYTES_TO_READ_A_TOKEN))


def estimate_sources(config: DataConfig, tokens: float) -> dict[str, SourceEstimate]:
    """Downloads no data and reads no text. A Hub that is slow or down gives way to a guess."""
    parts, found = config.parts(), dict[str, tuple[int, int]]()

    def ask_hub(name: str) -> None:
        with contextlib.suppress(IvmeError):
            found[name] = _sizes(parts[name])

    remote = [name for name, part in parts.items() if is_on_hub(part)]
    threads = [threading.Thread(target=ask_hub, args=[name], daemon=True) for name in remote]
    deadline = time.monotonic() + HUB_SECONDS
    for thread in threads:
        thread.start()
    local = {name: _sizes(part) for name, part in parts.items() if name not in remote}
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    known, estimates = local | found, {}
    for name, part in parts.items():
        if name in known:
            estimates[name] = SourceEstimate(*known[name])
        else:
            size = part.max_bytes or bytes_needed(config, name, tokens)
            expansion = _expansion((part.path or [""])[0])
            estimates[name] = SourceEstimate(size, round(size / expansion), is_guess=True)
    return estimates


def _expansion(name: str) -> float:
    return EXPANSION.get(PurePath(name).suffix.lower(), 1)


def _sizes(config: DataConfig) -> tuple[int, int]:
    """The bytes of text that would be read, and of the files that have yet to be downloaded."""
    if prepared := prepared_source(config):
        return prepared[0].entry(prepared[1])["facts"]["bytes"], 0
    training, validation = listings(config, Listener(), ())
    text, limit, reached = 0.0, config.max_bytes or float("inf"), []
    for file in training.files:
        if text < limit:
            size = file.size if isinstance(file, hub.HubFile) else os.path.getsize(file.name)
            text += size * _expansion(file.name)
            reached.append(file)
    reached += validation.files if validation else []
    missing = (f.size for f in reached if isinstance(f, hub.HubFile) and not f.is_downloaded())
    return round(min(text, limit)), sum(missing)

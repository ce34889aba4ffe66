"""Scores held-out text by blocks, which say how sure a score is and let two runs be paired.

Neighbouring tokens are about as hard as each other, so a block is a long stretch of text. Blocks
are equal shares of the text's bytes. So they hold the same text for every model, whatever its
tokenizer and its window.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.dataset import Source
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.model.protocol import Model
from ivme_train.optim.statistics import finite
from ivme_train.runs.records import Record
from ivme_train.runtime.world import World
from ivme_train.training.scoring import Row, score_rows, windows

MOST_BLOCKS = 50
FEWEST_BLOCK_BYTES = 32
READ_TOKENS = 2**16  # at a time


@dataclass(frozen=True)
class Score:
    """A model's loss on one source's held-out text."""

    block_nats: NDArray[np.float64]
    block_bytes: NDArray[np.float64]
    tokens: int
    bytes: int

    @property
    def nats(self) -> float:
        """The loss of the whole text."""
        return float(self.block_nats.sum())

    @property
    def variance(self) -> float:
        """The variance of `nats` over texts of this kind and size. NaN for a single block."""
        count = np.count_nonzero(self.block_bytes)
        if count < 2 or not math.isfinite(self.nats):
            return math.nan
        expected = self.block_bytes * (self.nats / self.block_bytes.sum())
        return float(np.square(self.block_nats - expected).sum() * count / (count - 1))


def validation_rows(source: Source, end_id: int, window: int, stride: int) -> Iterator[Row]:
    """Yield rows that score each held-out token once. Each conversation is scored alone."""
    if source.is_chat:
        for conversation in source.conversations("val"):
            yield from windows([Row.of(*conversation)], window, stride)
        return
    tokens = source.tokens("val")
    starts = range(0, len(tokens), READ_TOKENS)
    text = (Row.of(tokens[start : start + READ_TOKENS], True) for start in starts)
    yield from windows(itertools.chain([Row.of([end_id], False)], text), window, stride)


def score_source(
    model: Model,
    tokenizer: Tokenizer,
    source: Source,
    window: int,
    stride: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    fused: bool = False,
    batch_tokens: int | None = None,
    world: World | None = None,
    advance: Callable[[int], None] = lambda tokens: None,
) -> Score:
    """Score a source's held-out text, in windows that by default do not overlap.

    The ranks of `world` take the windows in turn, and each gets the whole score. `advance` is told
    of the tokens that are done. `dtype`, `fused` and `batch_tokens` are those of `score_rows`.
    """
    world = world or World()
    text_bytes = source.facts.val_bytes
    count = max(1, min(MOST_BLOCKS, text_bytes // FEWEST_BLOCK_BYTES))
    block_nats, block_bytes = np.zeros(count), np.zeros(count)

    def own_rows() -> Iterator[tuple[NDArray[np.int64], Row]]:
        """Yield this rank's rows, each with the blocks in which its scored tokens begin."""
        bytes_before = 0
        rows = validation_rows(source, tokenizer.end_id, window, stride or window)
        for number, row in enumerate(rows):
            sizes = token_bytes(tokenizer, model.config.vocab_size)[row.ids[row.loss_mask]]
            starts = bytes_before + sizes.cumsum() - sizes
            bytes_before += int(sizes.sum())
            blocks = np.minimum(starts * count // max(1, text_bytes), count - 1)
            np.add.at(block_bytes, blocks, sizes.astype(np.float64))
            if number % world.size == world.rank:
                yield blocks, row

    for blocks, score in score_rows(model, own_rows(), dtype, fused, batch_tokens):
        block_nats += np.bincount(blocks, score.losses, count)
        advance(len(blocks))
    block_nats = np.array(world.sum_numbers(block_nats.tolist()))
    return Score(block_nats, block_bytes, source.facts.val_tokens, text_bytes)


@functools.lru_cache(maxsize=4)
def token_bytes(tokenizer: Tokenizer, vocab_size: int) -> NDArray[np.int64]:
    """Return how many bytes of UTF-8 each token stands for. A special token stands for none."""
    backend = tokenizer.backend
    # Some decoders drop the space that begins a text, so each token is decoded after another.
    before = tokenizer.plain_ids(".")
    before_bytes = len(backend.decode(before).encode())
    sizes = np.zeros(max(vocab_size, tokenizer.size), np.int64)
    texts = backend.decode_batch([[*before, token] for token in range(tokenizer.size)])
    for token, text in enumerate(texts):
        if "\N{REPLACEMENT CHARACTER}" in text:
            # It holds a part of a character, so its name is <0xAB> or has a letter for each byte.
            name = backend.id_to_token(token) or ""
            sizes[token] = 1 if name.startswith("<0x") else len(name)
        else:
            sizes[token] = max(0, len(text.encode()) - before_bytes)
    return sizes


def validation_record(
    scores: dict[str, Score], mixture: Mixture | None = None, step: int = 0
) -> Record:
    """Return the sources' scores as the log holds them.

    The overall score is over all the text, so no source's weight has a say. With the `mixture` that
    trained up to `step`, each named source also gets its own.
    """
    in_order = [scores[name] for name in sorted(scores) if scores[name].tokens]
    overall = _figures(in_order) | {"val_blocks": _blocks(in_order)}
    if "" in scores or not mixture:
        return overall
    seen, epochs = mixture.windows_seen(step), mixture.epochs(step)
    sources = {}
    for name, score in scores.items():
        tokens_seen = seen[name] * mixture.batches[name].seq_len
        sources[name] = _figures([score]) | {"tokens_seen": tokens_seen, "epochs": epochs[name]}
    return overall | {"sources": sources}


def _blocks(scores: list[Score]) -> dict[str, list[float]] | None:
    """Return the loss and the size of every block, by which two runs are compared."""
    nats = [round(float(value), 4) for score in scores for value in score.block_nats]
    sizes: list[float] = [int(value) for score in scores for value in score.block_bytes]
    return {"nats": nats, "bytes": sizes} if nats and all(map(math.isfinite, nats)) else None


def _figures(scores: list[Score]) -> Record:
    """Return the loss, the bits per byte and their error. Without any text, there is no number."""
    if not any(score.bytes for score in scores):
        return {"val_loss": None, "val_bpb": None, "val_bpb_stderr": None}
    nats = sum(score.nats for score in scores)
    deviation = math.sqrt(sum(score.variance for score in scores))
    text_bytes = sum(score.bytes for score in scores)
    return {
        "val_loss": finite(nats / sum(score.tokens for score in scores)),
        "val_bpb": finite(bits_per_byte(nats, text_bytes)),
        "val_bpb_stderr": finite(bits_per_byte(deviation, text_bytes)),
    }


def bits_per_byte(nats: float, text_bytes: int) -> float:
    """Convert a text's loss to a figure that compares across tokenizers, as a token's does not."""
    return nats / math.log(2) / text_bytes

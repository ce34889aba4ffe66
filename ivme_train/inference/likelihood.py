"""The negative log-likelihood of rows of tokens, in batches of similar length.

A row is an array of ids. An id that is only context, and is not scored, stands in it as its
bitwise complement, as in the token files of conversations.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray

from ivme_train.errors import IvmeError
from ivme_train.model.protocol import Model

BATCH_TOKENS = {"cpu": 2**11, "mps": 2**12, "cuda": 2**14}
# A CPU is fastest when a block of logits stays in its cache.
LOGITS_AT_ONCE = {"cpu": 2**20, "mps": 2**25, "cuda": 2**27}
FEWEST_LOGIT_ROWS = 256
SORTED_TOKENS = 2**16  # Rows are sorted by length this many at a time, which bounds the memory.

Row = NDArray[np.int64]
Key = TypeVar("Key")


class Likelihood(NamedTuple):
    losses: NDArray[np.float64]  # In nats, for each scored token.
    is_greedy: bool  # Every scored token was the likeliest. It is computed only if asked for.


def as_context(ids: ArrayLike) -> Row:
    row = np.asarray(ids, np.int64)
    return np.minimum(row, ~row)


def windows(start: ArrayLike, parts: Iterable[ArrayLike], size: int, stride: int) -> Iterator[Row]:
    """Rows of `size` inputs that begin `stride` apart, and score each token of `parts` once."""
    rest = as_context(start)
    for part in parts:
        rest = np.concatenate([rest, np.asarray(part, np.int64)])
        while len(rest) > size:
            yield rest[: size + 1].copy()
            rest[: size + 1] = as_context(rest[: size + 1])
            rest = rest[stride:]
    if (rest >= 0).any():
        yield rest


def likelihoods(
    model: Model,
    rows: Iterable[tuple[Key, Row]],
    greedy: bool = False,
    advance: Callable[[int], None] = lambda tokens: None,
) -> Iterator[tuple[Key, Likelihood]]:
    """In the order of `rows`, which may be a stream of any length. `advance` counts tokens."""
    waiting: list[tuple[Key, Row]] = []
    tokens = 0

    def flush() -> Iterator[tuple[Key, Likelihood]]:
        results = _sorted_by_length(model, [row for _, row in waiting], greedy, advance)
        yield from zip((key for key, _ in waiting), results, strict=True)
        waiting.clear()

    for item in rows:
        waiting.append(item)
        tokens += len(item[1]) + 1
        if tokens >= SORTED_TOKENS:
            yield from flush()
            tokens = 0
    yield from flush()


def _sorted_by_length(
    model: Model, rows: Sequence[Row], greedy: bool, advance: Callable[[int], None]
) -> list[Likelihood]:
    results = [Likelihood(np.zeros(0), True)] * len(rows)
    order = sorted((i for i, row in enumerate(rows) if len(row) > 1), key=lambda i: -len(rows[i]))
    start, room = 0, BATCH_TOKENS[model.head.device.type]
    while start < len(order):
        longest = len(rows[order[start]])
        batch = order[start : start + max(1, room // (longest - 1))]
        # A long row among short ones would fill the batch with padding.
        batch = [i for i in batch if 2 * len(rows[i]) > longest]
        padded = np.full((len(batch), longest), ~0, np.int64)
        for line, i in zip(padded, batch, strict=True):
            line[: len(rows[i])] = rows[i]
        for i, result in zip(batch, _batch(model, padded, greedy), strict=True):
            results[i] = result
            advance(len(result.losses))
        start += len(batch)
    return results


@torch.inference_mode()
def _batch(model: Model, rows: Row, greedy: bool) -> list[Likelihood]:
    """Padding comes last, where no scored token can see it, so it needs no mask."""
    device = model.head.device
    ids = torch.from_numpy(rows).to(device)
    is_scored = ids[:, 1:] >= 0
    hidden = model.hidden_states(torch.maximum(ids, ~ids)[:, :-1])[is_scored]
    size = max(FEWEST_LOGIT_ROWS, LOGITS_AT_ONCE[device.type] // model.config.vocab_size)
    losses, misses = [], []
    for states, targets in zip(hidden.split(size), ids[:, 1:][is_scored].split(size), strict=True):
        logits = model.logits(states).float()
        losses.append(F.cross_entropy(logits, targets, reduction="none"))
        misses.append(logits.argmax(-1) != targets if greedy else torch.zeros_like(targets))
    every_loss = torch.cat(losses).cpu().numpy().astype(np.float64)
    if not np.isfinite(every_loss).all():
        raise IvmeError("The model's loss is not finite: its run has diverged.")
    missed, start = torch.cat(misses).cpu().numpy(), 0
    results = []
    for count in (rows[:, 1:] >= 0).sum(1).tolist():
        own = slice(start, start + count)
        results.append(Likelihood(every_loss[own], greedy and not missed[own].any()))
        start += count
    return results

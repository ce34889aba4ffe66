"""The one scoring loop, which gives the loss of each token of some rows of text.

Validation, `eval`, `score` and lm-eval all cut their text into rows, and pass them to `score_rows`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ivme_train.model.protocol import Model
from ivme_train.runtime.compiler import eager
from ivme_train.runtime.cores import map_on_cores
from ivme_train.training.fused.losses import token_losses
from ivme_train.training.fused.transformer import fused_forward

BATCH_TOKENS = {"cpu": 2**10, "mps": 2**12}
GPU_BATCH_TOKENS = 2**14
# Logits are computed a chunk of tokens at a time. Very few tokens would make a slow product.
CPU_CHUNK_LOGITS = 2**22
GPU_CHUNK_LOGITS = 2**25
FEWEST_CHUNK_TOKENS = 128
SORTED_TOKENS = 2**17  # Rows are sorted by length this many at a time, which bounds the memory.
MPS_WIDTH_MULTIPLE = 16  # MPS keeps a compiled graph for each shape that it has seen.

Key = TypeVar("Key")


class Row(NamedTuple):
    """Consecutive tokens. Those in `loss_mask` are scored, and the others are only context."""

    ids: NDArray[np.int64]
    loss_mask: NDArray[np.bool_]

    @classmethod
    def of(cls, ids: ArrayLike, loss_mask: ArrayLike) -> Row:
        """Return a row. `loss_mask` may be one flag for all of its tokens."""
        ids = np.asarray(ids, np.int64)
        return cls(ids, np.broadcast_to(np.asarray(loss_mask, bool), ids.shape))

    def __add__(self, other: Row) -> Row:  # type: ignore[override]
        """Return this row's tokens followed by the other's."""
        ids = np.concatenate([self.ids, other.ids])
        return Row(ids, np.concatenate([self.loss_mask, other.loss_mask]))


class RowScore(NamedTuple):
    """What the model made of a row's scored tokens."""

    losses: NDArray[np.float64]  # in nats, for each of them
    is_greedy: bool  # whether each was the likeliest token; False unless that was asked


class _Passes(NamedTuple):
    """The two stages from token ids to losses."""

    hidden_states: Callable[[Tensor], Tensor]
    # Takes hidden states and their targets. Gives the losses, and which targets were the likeliest.
    score: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def windows(parts: Iterable[Row], size: int, stride: int) -> Iterator[Row]:
    """Cut one sequence, which arrives in `parts`, into rows that score each of its targets once.

    A row has `size` inputs and one more token, and begins `stride` tokens after the row before.
    The sequence's first token has nothing before it, so it is never scored.
    """
    rest = Row.of([], False)
    done = 1  # The tokens at the start of `rest` that are not to be scored again.
    for part in parts:
        rest += part
        while len(rest.ids) > size:
            yield from _window(rest, size, done)
            rest = Row(rest.ids[stride:], rest.loss_mask[stride:])
            done = size + 1 - stride
    yield from _window(rest, size, done)


def _window(rest: Row, size: int, done: int) -> Iterator[Row]:
    """Yield the first window of `rest`, unless it has nothing to score."""
    loss_mask = rest.loss_mask[: size + 1].copy()
    loss_mask[:done] = False
    if loss_mask.any():
        yield Row(rest.ids[: size + 1].copy(), loss_mask)


def score_rows(
    model: Model,
    rows: Iterable[tuple[Key, Row]],
    dtype: torch.dtype | None = None,
    fused: bool = False,
    batch_tokens: int | None = None,
    check_greedy: bool = False,
) -> Iterator[tuple[Key, RowScore]]:
    """Yield each row's key and score, in the order of `rows`, which may be a stream of any length.

    `dtype` is that of the matrix products, by default the model's own. `fused` uses the CPU's
    kernels. `batch_tokens` lowers how many tokens go through the model at once, for a device whose
    memory is mostly taken.
    """
    usual = BATCH_TOKENS.get(model.head.device.type, GPU_BATCH_TOKENS)
    room = min(usual, batch_tokens or usual)
    passes = _choose_passes(model, dtype or model.head.dtype, fused, check_greedy)
    for keys, group in _groups(rows):
        scores = _score_group(model, passes, group, room, check_greedy)
        yield from zip(keys, scores, strict=True)


def _groups(rows: Iterable[tuple[Key, Row]]) -> Iterator[tuple[list[Key], list[Row]]]:
    """Collect the stream into groups of about SORTED_TOKENS."""
    keys: list[Key] = []
    group: list[Row] = []
    tokens = 0
    for key, row in rows:
        keys.append(key)
        group.append(row)
        tokens += len(row.ids) + 1
        if tokens >= SORTED_TOKENS:
            yield keys, group
            keys, group, tokens = [], [], 0
    yield keys, group


def _choose_passes(model: Model, dtype: torch.dtype, fused: bool, check_greedy: bool) -> _Passes:
    """Return the model's own passes, or those of training if it has another dtype or kernels."""
    if dtype == model.head.dtype and not fused:
        return _Passes(
            model.hidden_states, partial(_score_in_chunks, model, model.logits, check_greedy)
        )
    hidden_states = fused_forward(model, dtype) if fused else model.for_training(dtype, eager)
    if fused and not (model.transform_logits or check_greedy):

        def score(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            return token_losses(hidden, model.head, targets), torch.zeros_like(targets)

        return _Passes(hidden_states, score)
    head = model.head.detach().to(dtype)

    def logits(hidden: Tensor) -> Tensor:
        plain = hidden @ head.T
        return model.transform_logits(plain.float()) if model.transform_logits else plain

    return _Passes(hidden_states, partial(_score_in_chunks, model, logits, check_greedy))


def _score_in_chunks(
    model: Model,
    logits_of: Callable[[Tensor], Tensor],
    check_greedy: bool,
    hidden: Tensor,
    targets: Tensor,
) -> tuple[Tensor, Tensor]:
    chunk_logits = CPU_CHUNK_LOGITS if hidden.is_cpu else GPU_CHUNK_LOGITS
    size = max(FEWEST_CHUNK_TOKENS, chunk_logits // model.config.vocab_size)
    losses, hits = [], []
    for states, own in zip(hidden.split(size), targets.split(size), strict=True):
        logits = logits_of(states)
        losses.append(F.cross_entropy(logits.float(), own, reduction="none"))
        hits.append(logits.argmax(-1) == own if check_greedy else torch.zeros_like(own))
    return torch.cat(losses), torch.cat(hits)


def _score_group(
    model: Model, passes: _Passes, rows: list[Row], room: int, check_greedy: bool
) -> list[RowScore]:
    """Score the rows in batches of similar length. On a CPU, each thread takes whole batches."""
    batches = _batches_by_length(rows, room)
    threads = torch.get_num_threads()
    in_parallel = model.head.is_cpu and model.static_graph and len(batches) >= threads

    def score(batch: list[int]) -> list[RowScore]:
        return _score_batch(model, passes, [rows[index] for index in batch])

    scored = map_on_cores(score, batches, threads if in_parallel else 1)
    results = [RowScore(np.zeros(0), check_greedy)] * len(rows)
    for batch, scores in zip(batches, scored, strict=True):
        for index, result in zip(batch, scores, strict=True):
            results[index] = result
    return results


def _batches_by_length(rows: list[Row], room: int) -> list[list[int]]:
    """Return batches of at most `room` inputs, as indices of the rows that have a target."""
    lengths = {index: len(row.ids) - 1 for index, row in enumerate(rows) if row.loss_mask.any()}
    batches: list[list[int]] = []
    for index in sorted(lengths, key=lambda index: -lengths[index]):
        if batches:
            longest = lengths[batches[-1][0]]
            fits = (len(batches[-1]) + 1) * longest <= room
            # A long row among short ones would fill the batch with padding.
            if fits and 2 * lengths[index] >= longest:
                batches[-1].append(index)
                continue
        batches.append([index])
    return batches


@torch.no_grad()
def _score_batch(model: Model, passes: _Passes, rows: Sequence[Row]) -> list[RowScore]:
    """Score rows, longest first. Padding comes last, where no scored token can see it."""
    device = model.head.device
    width = len(rows[0].ids) - 1
    if device.type == "mps":
        width = max(width, min(width + -width % MPS_WIDTH_MULTIPLE, model.config.context))
    ids = np.zeros((len(rows), width + 1), np.int64)
    loss_mask = np.zeros(ids.shape, bool)
    for index, row in enumerate(rows):
        ids[index, : len(row.ids)] = row.ids
        loss_mask[index, : len(row.ids)] = row.loss_mask

    def on_device(values: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(device)

    places = np.flatnonzero(loss_mask[:, 1:])
    targets = on_device(ids[:, 1:].ravel()[places])
    hidden = passes.hidden_states(on_device(ids[:, :-1]))
    hidden = hidden.flatten(0, 1).index_select(0, on_device(places))
    losses, hits = passes.score(hidden, targets)

    ends = np.cumsum(loss_mask[:, 1:].sum(1))[:-1]
    row_losses = np.split(losses.cpu().double().numpy(), ends)
    row_hits = np.split(hits.cpu().numpy(), ends)
    return [RowScore(own, bool(hit.all())) for own, hit in zip(row_losses, row_hits, strict=True)]

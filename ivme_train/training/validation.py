"""Held-out text as batches in which every token is scored exactly once."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.dataset import Dataset, Source
from ivme_train.data.tokenize.chats import BOUNDARY, FILLER
from ivme_train.data.tokenize.token_files import Tokens
from ivme_train.model.loss import PADDING
from ivme_train.optim.statistics import finite
from ivme_train.runs.records import Record
from ivme_train.runtime.world import World
from ivme_train.training.feed import inputs_and_targets


class ScoredWindows:
    """The tokens of `span`. The text follows an end token, and the last batch is padded."""

    def __init__(
        self,
        tokens: Tokens,
        span: range,
        end_id: int,
        seq_len: int,
        rows: int,
        device: torch.device,
    ) -> None:
        self._tokens, self._span, self._end_id, self._device = tokens, span, end_id, device
        self._rows, self._size = rows, rows * seq_len

    def __len__(self) -> int:
        return -(-len(self._span) // self._size)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = self._span.start + index * self._size
        scored = self._tokens[start : min(start + self._size, self._span.stop)]
        targets = np.full(self._size, PADDING, np.int64)
        targets[: len(scored)] = scored
        inputs = np.roll(targets, 1).clip(min=0)
        inputs[0] = self._tokens[start - 1 : start][0] if start else self._end_id
        both = torch.from_numpy(np.stack([inputs, targets])).to(self._device)
        return both[0].view(self._rows, -1), both[1].view(self._rows, -1)


class ScoredConversations:
    """Each conversation in a row of its own, beside others of about its length."""

    def __init__(self, conversations: list[Any], tokens: int, device: torch.device) -> None:
        self._device, self._batches = device, list[list[Any]]()
        for conversation in sorted(conversations, key=len, reverse=True):
            if not self._batches or (len(last := self._batches[-1]) + 1) * len(last[0]) > tokens:
                self._batches.append([])
            self._batches[-1].append(conversation)

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        rows = [torch.from_numpy(row.astype(np.int64)) for row in self._batches[index]]
        return inputs_and_targets(pad_sequence(rows, True, FILLER).to(self._device))


def held_out_batches(
    source: Source, end_id: int, seq_len: int, rows: int, world: World, device: torch.device
) -> ScoredWindows | ScoredConversations:
    """This rank's part of a source's validation text."""
    tokens = source.tokens("val")
    if source.is_chat:
        stored = tokens[:]
        each = [part[:-1] for part in np.split(stored, np.flatnonzero(stored == BOUNDARY) + 1)[:-1]]
        return ScoredConversations(each[world.rank :: world.size], rows * seq_len, device)
    share = world.share(-(-len(tokens) // seq_len))
    span = range(share.start * seq_len, min(share.stop * seq_len, len(tokens)))
    return ScoredWindows(tokens, span, end_id, seq_len, rows, device)


def scores(nats: dict[str, float], data: Dataset, mixture: Mixture | None, steps: int) -> Record:
    """Over all the validation text, so no weight has a say. Then each named source's own."""

    def scored(total: float, facts: dict[str, Any]) -> Record:
        bits = bits_per_byte(total, facts["val_bytes"])
        return {"val_loss": finite(total / facts["val_tokens"]), "val_bpb": finite(bits)}

    overall = scored(math.fsum(nats.values()), data.facts)
    if "" in nats or not mixture:
        return overall
    seen, epochs = mixture.windows_seen(steps), mixture.epochs(steps)
    return overall | {
        "sources": {
            name: scored(total, data.sources[name].facts)
            | {"tokens_seen": seen[name] * mixture.batches[name].seq_len, "epochs": epochs[name]}
            for name, total in nats.items()
        }
    }


def bits_per_byte(nats: float, text_bytes: int) -> float:
    """Unlike the loss per token, this compares across tokenizers."""
    return nats / math.log(2) / text_bytes

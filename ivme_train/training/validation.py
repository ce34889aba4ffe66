"""Scores held-out text, every token exactly once, and says how sure the score is."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ivme_train.config.run import RunSpec
from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.dataset import Dataset
from ivme_train.model.protocol import Model
from ivme_train.optim.statistics import finite
from ivme_train.runs.records import Record
from ivme_train.runtime.compiler import eager
from ivme_train.runtime.devices import DTYPES
from ivme_train.runtime.world import World
from ivme_train.training.held_out import HeldOut, held_out_batches
from ivme_train.training.losses.cross_entropy import CrossEntropy
from ivme_train.training.replicas import Forward, Replicas


@dataclass(frozen=True)
class Score:
    nats: float
    # The text is cut into blocks, whose spread gives the standard error.
    block_nats: NDArray[np.float64]
    block_bytes: NDArray[np.float64]

    @property
    def variance(self) -> float:
        """Of `nats`, over texts of this kind and size. NaN if the text is a single block."""
        count = np.count_nonzero(self.block_bytes)
        if count < 2 or not math.isfinite(self.nats):
            return math.nan
        expected = self.block_bytes * (self.block_nats.sum() / self.block_bytes.sum())
        return float(np.square(self.block_nats - expected).sum() * count / (count - 1))


def score_batch(
    loss: CrossEntropy, forward: Forward, model: Model, batches: HeldOut, index: int
) -> NDArray[np.float64]:
    """The nats of one batch, and then those of each block."""
    ids, targets = batches[index]
    total, losses = loss.score(model, forward(ids).detach(), targets)
    blocks = np.bincount(
        batches.blocks_of(index).ravel(), losses.cpu().numpy().ravel(), batches.block_count
    )
    return np.array([total.item(), *blocks])


class Validation:
    def __init__(self, replicas: Replicas, spec: RunSpec, data: Dataset, world: World) -> None:
        self._replicas, self._data, self._world = replicas, data, world
        self._dtype, device = DTYPES[spec.precision], replicas.model.head.device
        self._batches = {
            name: held_out_batches(
                source, data.tokenizer.end_id, spec.seq_len, replicas.rows, world, device
            )
            for name, source in data.sources.items()
        }
        # On a CPU, training's kernels are reused. They keep activations for a backward pass, for
        # which a GPU may have no room beside its captured step.
        self._reuses_kernels = spec.compile and spec.device == "cpu" and not spec.model._target_
        self._compiled_loss = CrossEntropy(replicas.compile)

    def __call__(self, mixture: Mixture, step: int) -> Record:
        model = self._replicas.model.eval()
        try:
            return scores({n: self._score(n) for n in self._batches}, self._data, mixture, step)
        finally:
            model.train()

    def _score(self, name: str) -> Score:
        batches = self._batches[name]
        # Conversations come in many shapes, each of which would be compiled.
        compiled = self._reuses_kernels and not self._data.sources[name].is_chat

        def run(forward: Forward, model: Model, index: int) -> NDArray[np.float64]:
            if compiled:
                return score_batch(self._compiled_loss, forward, model, batches, index)
            forward = model.for_training(self._dtype, eager)
            return score_batch(CrossEntropy(), forward, model, batches, index)

        with torch.set_grad_enabled(compiled):
            parts = self._replicas.map(run, len(batches), may_compile=4 if compiled else 0)
        own = [math.fsum(part[i] for part in parts) for i in range(1 + batches.block_count)]
        nats, *block_nats = self._world.sum_numbers(own)
        return Score(nats, np.array(block_nats), self._block_bytes[name])

    @functools.cached_property
    def _block_bytes(self) -> dict[str, NDArray[np.float64]]:
        return {name: own.block_bytes(self._data.tokenizer) for name, own in self._batches.items()}


def scores(found: dict[str, Score], data: Dataset, mixture: Mixture | None, steps: int) -> Record:
    """Over all the validation text, so no weight has a say. Then each named source's own."""

    def scored(parts: list[Score], facts: dict[str, Any]) -> Record:
        nats = math.fsum(part.nats for part in parts)
        deviation = math.sqrt(sum(part.variance for part in parts))
        return {
            "val_loss": finite(nats / facts["val_tokens"]),
            "val_bpb": finite(bits_per_byte(nats, facts["val_bytes"])),
            "val_bpb_stderr": finite(bits_per_byte(deviation, facts["val_bytes"])),
        }

    overall = scored(list(found.values()), data.facts)
    if "" in found or not mixture:
        return overall
    seen, epochs = mixture.windows_seen(steps), mixture.epochs(steps)
    return overall | {
        "sources": {
            name: scored([score], data.sources[name].facts)
            | {"tokens_seen": seen[name] * mixture.batches[name].seq_len, "epochs": epochs[name]}
            for name, score in found.items()
        }
    }


def bits_per_byte(nats: float, text_bytes: int) -> float:
    """Unlike the loss per token, this compares across tokenizers."""
    return nats / math.log(2) / text_bytes

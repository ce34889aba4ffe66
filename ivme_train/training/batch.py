"""A step's batch, and the loader that makes it one step ahead of training."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.model.dropout import draw_keys
from ivme_train.model.protocol import Model
from ivme_train.runs.history import mixture_of
from ivme_train.runtime.devices import pinned
from ivme_train.runtime.world import World
from ivme_train.training.regularisation import regularisation_at

IGNORE_INDEX = -1  # a target that is not scored


@dataclass(frozen=True)
class Batch:
    """All that a step reads. On a GPU, every step's tensors must have the same shapes."""

    inputs: dict[str, Tensor]  # the model's arguments, such as "ids" [B, T]
    targets: dict[str, Tensor]  # "ids" [B, T], and what the objective adds for each row
    shared: dict[str, Tensor]  # what holds for the whole step, however its rows are divided

    def rows(self, rows: slice) -> Batch:
        """Return a batch of only these rows."""
        inputs = {name: tensor[rows] for name, tensor in self.inputs.items()}
        targets = {name: tensor[rows] for name, tensor in self.targets.items()}
        return replace(self, inputs=inputs, targets=targets)

    def split(self, rows: int) -> list[Batch]:
        """Return micro-batches of that many rows. The last may have fewer."""
        return [self.rows(slice(at, at + rows)) for at in range(0, len(self.inputs["ids"]), rows)]

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        """Return the batch with `change` applied to each of its tensors."""
        parts = (self.inputs, self.targets, self.shared)
        return Batch(*({name: change(tensor) for name, tensor in part.items()} for part in parts))

    def tensors(self) -> list[Tensor]:
        """Return all its tensors, in an order that is the same for every step."""
        return [*self.inputs.values(), *self.targets.values(), *self.shared.values()]


class Loader:
    """Gives this rank's rows of each step's batch, which depend on the seed and the step alone."""

    def __init__(
        self,
        data: Dataset,
        spec: RunSpec,
        world: World,
        model: Model,
        prepare: Callable[[Batch, int], Batch],
    ) -> None:
        """`prepare` is the objective's, and adds what its loss needs to a step's batch."""
        self.mixture = mixture_of(spec, data)
        self._model = model
        self._prepare = prepare
        self._spec = spec
        self._own_rows = world.share(spec.batch_size)
        # In conversations, the number of scored tokens depends on the other ranks' rows too.
        self._rows_to_read = range(spec.batch_size) if data.has_chats else self._own_rows
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[Batch]] = {}

    def batch(self, step: int) -> Batch:
        """Return the step's batch on the CPU, and start making the next one in a thread."""
        batch = self._ahead[step].result() if step in self._ahead else self._make(step)
        self._ahead = {step + 1: self._reader.submit(self._make, step + 1)}
        return batch

    def _make(self, step: int) -> Batch:
        read, own = self._rows_to_read, self._own_rows
        windows, loss_mask, positions = self.mixture.batch(step, read)
        ids = windows[:, :-1]
        targets = np.where(loss_mask[:, 1:], windows[:, 1:], IGNORE_INDEX)
        inputs = {"ids": torch.from_numpy(ids)}
        if positions is not None:
            inputs["positions"] = torch.from_numpy(positions)
        scored_tokens = self._spec.step_tokens - int((targets == IGNORE_INDEX).sum())
        shared = {"scored_tokens": torch.tensor(scored_tokens, dtype=torch.float32)}
        batch = Batch(inputs, {"ids": torch.from_numpy(targets)}, shared)
        batch = batch.rows(slice(own.start - read.start, own.stop - read.start))
        batch = self._prepare(batch, step)
        batch.inputs.update(self._model.step_inputs(self._spec.seed, step, own, ids.shape[1]))
        self._add_regularisation(batch, step)
        return batch.map(lambda tensor: pinned(tensor.contiguous(), self._model.head.device))

    def _add_regularisation(self, batch: Batch, step: int) -> None:
        """Give the batch the dropout and the weight decay that the repeats so far call for."""
        spec = self._spec
        added = regularisation_at(step, spec.repeats, self.mixture)
        # A CPU saves the work in the first epoch. On a GPU all steps need the same tensors.
        if spec.device == "cpu" and not any(added):
            return
        if spec.repeats.body_decay or spec.repeats.table_decay:
            batch.shared["repeat_decays"] = torch.tensor([added.body_decay, added.table_decay])
        if spec.repeats.dropout and spec.model.is_ivme:
            # It drops its share of what model.dropout leaves.
            share = 1 - (1 - spec.model.dropout) * (1 - added.dropout)
            config = replace(spec.model, dropout=share)
            keys = draw_keys(config, spec.seq_len, spec.seed, step, self._own_rows)
            batch.inputs["dropout_keys"] = keys

"""Each step's batch, made one step ahead. It depends on the seed and the step alone."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from ivme_train.config.run import RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.model.protocol import Model
from ivme_train.runs.history import mixture_of
from ivme_train.runtime.devices import pinned
from ivme_train.runtime.world import World
from ivme_train.training.losses.protocol import PADDING, Batch, Objective


class Loader:
    def __init__(
        self, data: Dataset, spec: RunSpec, world: World, model: Model, objective: Objective
    ) -> None:
        self._spec, self._model, self._objective = spec, model, objective
        self.mixture = mixture_of(spec, data)
        self._own_rows = self._rows = world.share(spec.batch_size)
        # In conversations, the number of scored tokens depends on the other ranks' rows too.
        if objective.needs_whole_batch or data.has_chats:
            self._rows = range(spec.batch_size)
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[Batch]] = {}

    def batch(self, step: int) -> Batch:
        """This rank's rows, on the CPU."""
        batch = self._ahead[step].result() if step in self._ahead else self._make(step)
        self._ahead = {step + 1: self._reader.submit(self._make, step + 1)}
        return batch

    def _make(self, step: int) -> Batch:
        spec, rows, own = self._spec, self._rows, self._own_rows
        ids, targets, positions = self.mixture.batch(step, rows)
        inputs = {"ids": ids} if positions is None else {"ids": ids, "positions": positions}
        scored = np.array(spec.step_tokens - (targets == PADDING).sum(), np.float32)
        batch = Batch(inputs, {"ids": targets}, {"scored": scored}).map(torch.from_numpy)  # type: ignore[arg-type,dict-item]
        batch = self._objective.prepare(batch, step)
        batch = batch.rows(slice(own.start - rows.start, own.stop - rows.start))
        batch.inputs.update(self._model.step_inputs(spec.seed, step, own, spec.seq_len))
        return batch.map(lambda tensor: pinned(tensor.contiguous(), self._model.head.device))

"""Everything that a step reads, made one step ahead. It depends on the seed and the step alone."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.data.batches import Batches
from ivme_train.data.tokens import Tokens
from ivme_train.model.dropout import draw_noise
from ivme_train.model.shortlist import Shortlist, draw_shortlist
from ivme_train.runtime.world import World


@dataclass(frozen=True)
class Batch:
    windows: Tensor  # [this rank's rows, seq_len + 1]
    shortlist: Shortlist | None
    noise: Tensor | None


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":  # a copy from pinned memory does not wait for the GPU
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Feed:
    def __init__(self, tokens: Tokens, spec: RunSpec, world: World, device: torch.device) -> None:
        self._spec, self._device, self._own = spec, device, world.share(spec.batch_size)
        self._batches = Batches(
            tokens, spec.seq_len, spec.batch_size, spec.seed, spec.data.shift_windows
        )
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[Batch]] = {}

    def batch(self, step: int) -> Batch:
        made = self._ahead[step].result() if step in self._ahead else self._make(step)
        self._ahead = {step + 1: self._reader.submit(self._make, step + 1)}
        return Batch(
            self._moved(made.windows),
            made.shortlist and Shortlist(*map(self._moved, made.shortlist)),
            None if made.noise is None else self._moved(made.noise),
        )

    def _moved(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self._device)

    def _make(self, step: int) -> Batch:
        spec, own, shortlist, noise = self._spec, self._own, None, None
        rows = range(spec.batch_size) if spec.softmax_samples else own
        windows = torch.from_numpy(self._batches.rows(step, rows))
        if spec.softmax_samples:
            sizes = spec.model.vocab_size, spec.softmax_samples
            shortlist = draw_shortlist(windows[:, 1:], *sizes, spec.seed, step)
            windows = windows[own.start : own.stop]
        if spec.model.dropout:
            noise = draw_noise(spec.model, spec.seq_len, spec.seed, step, own)
        return Batch(windows, shortlist, noise)

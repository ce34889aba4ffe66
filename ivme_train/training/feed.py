"""Everything that a step reads, made one step ahead. It depends on the seed and the step alone."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.model.dropout import draw_noise
from ivme_train.model.loss import PADDING
from ivme_train.model.shortlist import Shortlist, draw_shortlist
from ivme_train.runs.history import mixture_of
from ivme_train.runtime.world import World


@dataclass(frozen=True)
class Batch:
    inputs: Tensor  # [this rank's rows, seq_len]
    targets: Tensor
    scored: int  # targets over all ranks that are not padding
    shortlist: Shortlist | None
    noise: Tensor | None


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":  # a copy from pinned memory does not wait for the GPU
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def inputs_and_targets(windows: Tensor) -> tuple[Tensor, Tensor]:
    """A negative number is the complement of a token that is read but not scored."""
    return torch.maximum(windows, ~windows)[:, :-1], windows[:, 1:].clamp(min=PADDING)


class Feed:
    def __init__(self, data: Dataset, spec: RunSpec, world: World, device: torch.device) -> None:
        self._spec, self._device, self._own = spec, device, world.share(spec.batch_size)
        self.mixture, self._has_chats = mixture_of(spec, data), data.has_chats
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[Batch]] = {}

    def batch(self, step: int) -> Batch:
        made = self._ahead[step].result() if step in self._ahead else self._make(step)
        self._ahead = {step + 1: self._reader.submit(self._make, step + 1)}
        return Batch(
            self._moved(made.inputs),
            self._moved(made.targets),
            made.scored,
            made.shortlist and Shortlist(*map(self._moved, made.shortlist)),
            None if made.noise is None else self._moved(made.noise),
        )

    def _moved(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self._device)

    def _make(self, step: int) -> Batch:
        spec, own, shortlist, noise = self._spec, self._own, None, None
        rows = range(spec.batch_size) if spec.softmax_samples or self._has_chats else own
        inputs, targets = inputs_and_targets(torch.from_numpy(self.mixture.rows(step, rows)))
        scored = int((targets != PADDING).sum()) if self._has_chats else spec.step_tokens
        if spec.softmax_samples:
            sizes = spec.model.vocab_size, spec.softmax_samples
            shortlist = draw_shortlist(targets.clamp(min=0), *sizes, spec.seed, step)
        if spec.model.dropout:
            noise = draw_noise(spec.model, spec.seq_len, spec.seed, step, own)
        mine = slice(own.start - rows.start, own.stop - rows.start)
        return Batch(inputs[mine], targets[mine], scored, shortlist, noise)

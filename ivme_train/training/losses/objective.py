"""What training needs of a loss, and the choice of one for a run."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.batch.sample import training_sample
from ivme_train.data.dataset import Dataset
from ivme_train.model.protocol import Model
from ivme_train.runtime.compiler import Compile
from ivme_train.training.batch import Batch
from ivme_train.training.fused.losses import FusedCrossEntropy, FusedSampledSoftmax
from ivme_train.training.losses.cross_entropy import CrossEntropy
from ivme_train.training.losses.sampled_softmax import SampledSoftmax


class Objective(Protocol):
    """A training loss."""

    def prepare(self, batch: Batch, step: int) -> Batch:
        """Return the batch with what the loss will need. This runs on the CPU, one step ahead."""

    def loss(self, model: Model, hidden: Tensor, batch: Batch) -> Tensor:
        """Return a micro-batch's loss in nats, summed over its tokens. `hidden` is [B, T, C]."""


def choose_objective(
    spec: RunSpec, model: Model, data: Dataset, compile: Compile, sparse: bool = False
) -> Objective:
    """Return the loss that the run asks for. `sparse` lets the head's gradient be sparse."""
    fused = spec.uses_cpu_kernels and not model.transform_logits
    if not spec.softmax_samples:
        return FusedCrossEntropy() if fused else CrossEntropy(compile)
    mixture = Mixture(data, spec.data, spec.seq_len, spec.batch_size, spec.seed, switch=None)
    sample = training_sample(mixture, spec.counts.sample_tokens)
    ids, loss_mask = (torch.from_numpy(array).to(model.head.device) for array in sample)
    kind = FusedSampledSoftmax if fused else SampledSoftmax
    return kind(ids, loss_mask, spec, sparse, data.facts.train_tokens)

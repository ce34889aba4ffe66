"""The weights that a run without a parent starts from."""

from __future__ import annotations

import torch
from torch import Tensor

from ivme_train.config.run import RunSpec
from ivme_train.data.batch.sample import training_sample
from ivme_train.data.dataset import Dataset
from ivme_train.model.build import new_model, weights_of
from ivme_train.model.count_init import start_from_counts
from ivme_train.runs.history import mixture_of
from ivme_train.runtime.devices import applied


def first_weights(spec: RunSpec, data: Dataset) -> dict[str, Tensor]:
    weights, counts = weights_of(new_model(spec.model, spec.seed)), spec.counts
    if counts.init:
        sample = torch.from_numpy(training_sample(mixture_of(spec, data), counts.sample_tokens))
        with applied(spec) as device:
            tokens = torch.maximum(sample, ~sample).to(device)
            start_from_counts(weights, spec.model, tokens, counts.induction_head, spec.seed)
    return weights

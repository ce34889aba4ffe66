"""The objective that a run's settings ask for."""

from __future__ import annotations

import torch

from ivme_train.config.run import RunSpec
from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.batch.sample import training_sample
from ivme_train.data.dataset import Dataset
from ivme_train.model.protocol import Model
from ivme_train.runtime.compiler import Compile
from ivme_train.training.losses.cross_entropy import CrossEntropy
from ivme_train.training.losses.protocol import Objective
from ivme_train.training.losses.sampled_softmax import MaskedSampledSoftmax, SampledSoftmax
from ivme_train.training.losses.soft_targets import SoftTargets


def choose_objective(spec: RunSpec, model: Model, data: Dataset, compile: Compile) -> Objective:
    if spec.counts.neighbors:
        mixture = Mixture(data, spec.data, spec.seq_len, spec.batch_size, spec.seed, switch=None)
        sample = torch.from_numpy(training_sample(mixture, spec.counts.sample_tokens))
        return SoftTargets(sample.to(model.head.device), spec)
    if not spec.softmax_samples:
        return CrossEntropy(compile)
    sampling = spec.model.vocab_size, spec.softmax_samples, spec.seed
    if model.head.is_cpu and not model.transform_logits:
        return SampledSoftmax(*sampling)
    return MaskedSampledSoftmax(*sampling, compile)

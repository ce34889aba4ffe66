"""A model's parameters, FLOPs and activations, counted by running it on the meta device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ivme_train.config.model import ModelConfig
from ivme_train.model.build import empty_model, new_model
from ivme_train.model.protocol import Model
from ivme_train.runtime.seeding import seeded

# No model has a dimension of this size, so a tensor's shape shows how it grows with the tokens.
TRACED_TOKENS = 7
MOST_TRACED_LAYERS = 32
Counts = TypeVar("Counts", "Parameters", "ForwardPass")


@dataclass(frozen=True)
class Parameters:
    """How many parameters a model has."""

    total: int
    body: int  # Those in matrices other than the embeddings and the head.


@dataclass(frozen=True)
class ForwardPass:
    """What the forward pass costs, without the head."""

    flops: int  # For each token.
    pair_flops: int  # For each pair of a query and a key.
    saved_bytes: int  # For each token, kept for the backward pass in eager mode.
    pair_weights: int  # Attention weights for each pair, over all heads and layers.
    width: int  # Of the hidden states.


@functools.lru_cache(maxsize=256)
def parameters(config: ModelConfig) -> Parameters:
    """Count the model's parameters. A tied weight counts once."""
    if _is_deep(config):
        return _extrapolate(parameters, config)
    model = empty_model(config)
    embedding_layers = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    tables = {model.head, *(layer.weight for layer in embedding_layers)}
    return Parameters(
        total=sum(weight.numel() for weight in model.parameters()),
        body=sum(w.numel() for w in model.parameters() if w.ndim == 2 and w not in tables),
    )


def parameter_count(config: ModelConfig) -> int:
    """Return the number of all parameters."""
    return parameters(config).total


def body_matrices(config: ModelConfig) -> int:
    """Return the number of parameters in matrices other than the embeddings and the head."""
    return parameters(config).body


def flops_per_token(
    config: ModelConfig, seq_len: int, causal: bool = False, scored: int = 0
) -> int:
    """Return the FLOPs of a forward and a backward pass, as PaLM counts them (arXiv:2204.02311).

    By that convention attention counts in full, unless `causal` halves it. `scored` is the number
    of logits for each token, if a sampled softmax leaves some out.
    """
    forward = forward_pass(config)
    attention = forward.pair_flops * seq_len // (2 if causal else 1)
    head = 2 * forward.width * (scored or config.vocab_size)
    return 3 * (forward.flops + attention + head)


@functools.lru_cache(maxsize=256)
def forward_pass(config: ModelConfig, dtype: torch.dtype = torch.float32) -> ForwardPass:
    """Measure the cost of a forward pass that multiplies in `dtype`."""
    if _is_deep(config):
        return _extrapolate(lambda shallow: forward_pass(shallow, dtype), config)
    try:
        return _trace(empty_model(config), dtype)
    except (RuntimeError, NotImplementedError):
        if config.is_ivme:
            raise
        return _trace(new_model(config, seed=0), dtype)  # A user's model may need real values.


def _trace(model: Model, dtype: torch.dtype) -> ForwardPass:
    """Run the model on a few tokens, and count its operations and the tensors that it saves."""
    saved: dict[int, Tensor] = {}

    def record(tensor: Tensor) -> Tensor:
        saved[id(tensor.untyped_storage())] = tensor
        return tensor

    tokens = TRACED_TOKENS
    ids = torch.zeros(1, tokens, dtype=torch.int64, device=model.head.device)
    hidden_states = model.for_training(dtype, lambda function, **_: function)
    with (
        seeded(torch.device("cpu"), 0),  # A user's dropout would advance the global generator.
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor),
        FlopCounterMode(display=False) as counter,
    ):
        hidden = hidden_states(ids)
    attention_flops = counter.get_flop_counts()["Global"].get(torch.ops.aten.bmm, 0)
    per_token = [tensor for tensor in saved.values() if tensor.shape.count(tokens) == 1]
    per_pair = [tensor for tensor in saved.values() if tensor.shape[-2:] == (tokens, tokens)]
    return ForwardPass(
        flops=(counter.get_total_flops() - attention_flops) // tokens,
        pair_flops=attention_flops // tokens**2,
        saved_bytes=sum(tensor.untyped_storage().nbytes() for tensor in per_token) // tokens,
        pair_weights=sum(tensor.numel() for tensor in per_pair) // tokens**2,
        width=hidden.size(-1),
    )


def _is_deep(config: ModelConfig) -> bool:
    """Return whether this is an İvme model with too many layers to build quickly."""
    return config.is_ivme and config.layers > max(MOST_TRACED_LAYERS, 3 * len(config.pattern))


def _extrapolate(count: Callable[[ModelConfig], Counts], config: ModelConfig) -> Counts:
    """Count a deep model from two shallow ones, which is exact because its layers repeat."""
    period = len(config.pattern)
    repeats, extra_layers = divmod(config.layers, period)
    once = count(replace(config, layers=extra_layers + period))
    twice = count(replace(config, layers=extra_layers + 2 * period))
    pairs = zip(astuple(once), astuple(twice), strict=True)
    return type(once)(*(first + (repeats - 1) * (second - first) for first, second in pairs))

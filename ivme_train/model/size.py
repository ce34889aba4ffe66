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

# No model has a dimension of this size, so attention's [T, T] weights are known by their shape.
TRACED_TOKENS = 7
MOST_TRACED_LAYERS = 32
Counts = TypeVar("Counts", "Parameters", "ForwardPass")


@dataclass(frozen=True)
class Parameters:
    total: int
    tables: int  # of n-grams
    body: int  # the matrices other than tables, embeddings and the head


@functools.lru_cache(maxsize=256)
def parameters(config: ModelConfig) -> Parameters:
    if _is_deep(config):
        return _extrapolated(parameters, config)
    model = empty_model(config)

    def weights_in(kind: type[nn.Embedding | nn.EmbeddingBag]) -> set[Tensor]:
        return {module.weight for module in model.modules() if isinstance(module, kind)}

    tables = weights_in(nn.EmbeddingBag)
    matrices: set[Tensor] = {weight for weight in model.parameters() if weight.ndim == 2}
    body = matrices - tables - weights_in(nn.Embedding) - {model.head}
    return Parameters(
        *(sum(map(Tensor.numel, part)) for part in (model.parameters(), tables, body))
    )


def parameter_count(config: ModelConfig) -> int:
    return parameters(config).total


def table_parameters(config: ModelConfig) -> int:
    return parameters(config).tables


def body_matrices(config: ModelConfig) -> int:
    return parameters(config).body


@dataclass(frozen=True)
class ForwardPass:
    """What the forward pass costs for each token, and for each pair of a query and a key."""

    flops: int
    pair_flops: int
    saved_bytes: int  # for the backward pass, in eager mode
    pair_weights: int
    width: int  # of the hidden states


@functools.lru_cache(maxsize=256)
def forward_pass(config: ModelConfig, dtype: torch.dtype = torch.float32) -> ForwardPass:
    if _is_deep(config):
        return _extrapolated(lambda shallow: forward_pass(shallow, dtype), config)
    try:
        return _traced(empty_model(config), dtype)
    except (RuntimeError, NotImplementedError):
        if not config._target_:
            raise
        return _traced(new_model(config, 0), dtype)  # a user's model may need real values


def _traced(model: Model, dtype: torch.dtype) -> ForwardPass:
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[id(tensor.untyped_storage())] = tensor
        return tensor

    tokens = TRACED_TOKENS
    ids = torch.zeros(1, tokens, dtype=torch.int64, device=model.head.device)
    run = model.for_training(dtype, lambda function, **_: function)
    with (
        seeded(torch.device("cpu"), 0),  # a user's dropout would advance the global generator
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        FlopCounterMode(display=False) as counter,
    ):
        hidden = run(ids)
    pair_flops = counter.get_flop_counts()["Global"].get(torch.ops.aten.bmm, 0)
    sizes = [t.untyped_storage().nbytes() for t in saved.values() if _is_per_token(t)]
    pairs = [t.numel() for t in saved.values() if t.shape[-2:] == (tokens, tokens)]
    return ForwardPass(
        (counter.get_total_flops() - pair_flops) // tokens,
        pair_flops // tokens**2,
        sum(sizes) // tokens,
        sum(pairs) // tokens**2,
        hidden.size(-1),
    )


def _is_per_token(tensor: Tensor) -> bool:
    return tensor.shape.count(TRACED_TOKENS) == 1


def _is_deep(config: ModelConfig) -> bool:
    return config.layers > max(MOST_TRACED_LAYERS, 3 * len(config.pattern)) and not config._target_


def _extrapolated(count: Callable[[ModelConfig], Counts], config: ModelConfig) -> Counts:
    """Layers repeat, so two shallow models give the counts of one too deep to build quickly."""
    period = len(config.pattern)
    repeats, rest = divmod(config.layers, period)
    one, two = (count(replace(config, layers=rest + n * period)) for n in (1, 2))
    pairs = zip(astuple(one), astuple(two), strict=True)
    return type(one)(*(first + (repeats - 1) * (second - first) for first, second in pairs))


def flops_per_token(
    config: ModelConfig, seq_len: int, causal: bool = False, scored: int = 0
) -> int:
    """Forward and backward, as the PaLM paper counts them (arXiv:2204.02311, appendix B).

    By that convention attention counts in full, unless `causal` halves it. `scored` is the number
    of logits for each token, if a sampled softmax leaves some out.
    """
    forward = forward_pass(config)
    attention = forward.pair_flops * seq_len // (2 if causal else 1)
    head = 2 * forward.width * (scored or config.vocab_size)
    return 3 * (forward.flops + attention + head)

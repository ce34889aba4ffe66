"""Makes a model from its config: the İvme transformer, or the class that model._target_ names."""

from __future__ import annotations

import torch
from torch import Tensor

from ivme_train import targets
from ivme_train.config.model import ModelConfig
from ivme_train.errors import InputError, IvmeError
from ivme_train.model.protocol import Model
from ivme_train.model.transformer import Transformer, first_weights
from ivme_train.runtime.seeding import seeded


def _constructed(config: ModelConfig) -> Model:
    if not config._target_:
        return Transformer(config)
    make = targets.imported(config._target_, "model")
    if not (isinstance(make, type) and issubclass(make, Model)):
        raise InputError(
            f"model._target_={config._target_} is not a subclass of ivme_train.Model. Derive it "
            "from that nn.Module, and define hidden_states and head."
        )
    try:
        return make(config, **config.arguments)
    except IvmeError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise InputError(f"model._target_={config._target_} cannot be built: {error}") from error


def empty_model(config: ModelConfig) -> Model:
    """Names and shapes without memory, and without drawing from the global random state."""
    with torch.device("meta"):
        return _constructed(config)


def new_model(config: ModelConfig, seed: int) -> Model:
    if config._target_:  # which initialises itself, as any nn.Module does
        with seeded(torch.device("cpu"), seed):
            return _constructed(config)
    with torch.device("meta"):
        model = Transformer(config)
    model.load_state_dict(first_weights(model, torch.Generator().manual_seed(seed)), assign=True)
    return model


def model_from_weights(config: ModelConfig, weights: dict[str, Tensor]) -> Model:
    # A user's module may compute buffers that are not saved, so it is really built.
    model = new_model(config, 0) if config._target_ else empty_model(config)
    expected = {name: tensor.shape for name, tensor in weights_of(model).items()}
    found = {name: tensor.shape for name, tensor in weights.items()}
    if differing := {name for name, _ in expected.items() ^ found.items()}:
        raise InputError(
            f"The saved weights do not fit the model at {min(differing)}. If the model's code has "
            "changed since they were saved, restore it."
        )
    model.load_state_dict(weights, strict=False, assign=not config._target_)
    return model


def weights_of(model: Model) -> dict[str, Tensor]:
    """The state to save. A tied weight stands once, under its first name."""
    first = {id(t): (name, t) for name, t in reversed(model.state_dict(keep_vars=True).items())}
    return {name: tensor.detach().contiguous() for name, tensor in reversed(first.values())}


def with_new_tokens(
    config: ModelConfig, weights: dict[str, Tensor], known: int, size: int
) -> dict[str, Tensor]:
    """Tokens from `known` up to `size` start as the mean of the others, which disturbs no logit."""
    if size <= known:
        return weights
    for name, parameter in empty_model(config).named_parameters():
        if parameter.shape == (config.vocab_size, config.width) and _is_token_table(name):
            table = weights[name]
            mean = table[:known].mean(0).expand(size - known, -1)
            weights[name] = torch.cat([table[:known], mean, table[size:]])
    return weights


def _is_token_table(name: str) -> bool:
    """The embedding and the head lie outside the numbered blocks."""
    return name != "ngrams.weight" and not any(part.isdecimal() for part in name.split("."))

"""Makes a model from its config: the İvme transformer, or the class that model._target_ names."""

from __future__ import annotations

import torch
from torch import Tensor

from ivme_train import targets
from ivme_train.config.model import ModelConfig
from ivme_train.errors import InputError, IvmeError
from ivme_train.model.protocol import Model
from ivme_train.model.transformer import Transformer
from ivme_train.runtime.seeding import seeded


def empty_model(config: ModelConfig) -> Model:
    """Return the model on the meta device, where it has names and shapes but takes no memory."""
    with torch.device("meta"):
        return _construct(config)


def new_model(config: ModelConfig, seed: int) -> Model:
    """Return the model with random weights that follow from the seed alone."""
    if not config.is_ivme:  # Another class initialises itself, as any nn.Module does.
        with seeded(torch.device("cpu"), seed):
            return _construct(config)
    model = empty_model(config)
    assert isinstance(model, Transformer)
    model.load_state_dict(model.first_weights(torch.Generator().manual_seed(seed)), assign=True)
    return model


def model_from_weights(config: ModelConfig, weights: dict[str, Tensor]) -> Model:
    """Return the model with these weights, which must have exactly its names and shapes."""
    # Another class may compute buffers that are not saved, so it is built with real values.
    model = empty_model(config) if config.is_ivme else new_model(config, seed=0)
    expected = {name: tensor.shape for name, tensor in weights_of(model).items()}
    found = {name: tensor.shape for name, tensor in weights.items()}
    differing = {name for name, _ in expected.items() ^ found.items()}
    if differing:
        raise InputError(
            f"The saved weights do not fit the model at {min(differing)}. If the model's code has "
            "changed since they were saved, restore it."
        )
    weights = {name: tensor.contiguous() for name, tensor in weights.items()}
    model.load_state_dict(weights, strict=False, assign=config.is_ivme)
    return model


def weights_of(model: Model) -> dict[str, Tensor]:
    """Return the tensors to save. A tied weight appears once, under its first name."""
    weights, seen = {}, set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            weights[name] = tensor.detach().contiguous()
    return weights


def with_new_tokens(
    config: ModelConfig, weights: dict[str, Tensor], known: int, size: int
) -> dict[str, Tensor]:
    """Give the tokens from `known` up to `size` their rows of the embedding and the head.

    A new row starts as the mean of the known ones, so that no new token gets an outlying logit.
    """
    if size <= known:
        return weights
    for name, parameter in empty_model(config).named_parameters():
        is_in_a_block = any(part.isdecimal() for part in name.split("."))
        if parameter.shape == (config.vocab_size, config.width) and not is_in_a_block:
            table = weights[name]
            mean = table[:known].mean(0).expand(size - known, -1)
            weights[name] = torch.cat([table[:known], mean, table[size:]])
    return weights


def model_class(config: ModelConfig) -> type[Model]:
    """Return the model's class, and import it if model._target_ names one."""
    if not config._target_:
        return Transformer
    found = targets.imported(config._target_, "model")
    if not (isinstance(found, type) and issubclass(found, Model)):
        raise InputError(
            f"model._target_={config._target_} is not a subclass of ivme_train.Model. Derive it "
            "from that nn.Module, and define hidden_states and head."
        )
    return found


def _construct(config: ModelConfig) -> Model:
    if not config._target_:
        return Transformer(config)
    named_class = model_class(config)
    try:
        return named_class(config, **config.arguments)
    except IvmeError:
        raise
    except Exception as error:  # The user's code can raise anything.
        raise InputError(f"model._target_={config._target_} cannot be built: {error}") from error

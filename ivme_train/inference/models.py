"""Opens a model for scoring and sampling: a run, a Hugging Face folder or a name on the Hub."""

from __future__ import annotations

import dataclasses
import math
import re

from ivme_train.errors import InputError, IvmeError
from ivme_train.events import Listener
from ivme_train.files import user_path
from ivme_train.hf.loading import open_causal_model
from ivme_train.runs.trained import LanguageModel, Step, open_trained
from ivme_train.runtime.devices import choose_device

# A public model's context can be 100,000 tokens, which would be slow and take much memory.
PUBLIC_WINDOW = 1024


def open_model(
    name: str, listener: Listener, device: str, step: Step = None, trust: bool = False
) -> LanguageModel:
    """Open a model. `step` chooses among a run's weights, and `trust` lets its own code run."""
    path = user_path(name)
    if (path / "config.json").is_file() or (path / "adapter_config.json").is_file():
        location = str(path)
    elif _is_hub_name(name):
        location = name
    else:
        return open_trained(name, listener, device, step, trust)
    with listener.task(f"Loading {name}"):
        try:
            model, tokenizer = open_causal_model(location, trust)
        except InputError as error:
            if path.exists():
                raise
            raise InputError(f"There is no run or folder {name} here. {error}") from error
    window = min(model.config.context, PUBLIC_WINDOW)
    return LanguageModel(name, model.to(choose_device(device)), tokenizer, window)


def _is_hub_name(name: str) -> bool:
    """Return whether to ask the Hub. If the first part is a folder here, it is a mistyped path."""
    found = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name, re.ASCII)
    return bool(found and not user_path(found[1]).exists())


def with_window(opened: LanguageModel, window: int | None, stride: int | None) -> LanguageModel:
    """Return the model with the window that --window asks for, after checking it and --stride."""
    context = opened.model.config.context
    if window and window > context:
        raise InputError(
            f"--window {window} is more than the context of {opened.name}. Use {context} or less."
        )
    window = window or opened.window
    if stride and stride > window:
        raise InputError(
            f"--stride {stride} would skip text between the windows of {opened.name}. "
            f"Use {window} or less."
        )
    return dataclasses.replace(opened, window=window)


def require_finite(nats: float) -> float:
    """Return a loss, or raise if the model that gave it has diverged."""
    if not math.isfinite(nats):
        raise IvmeError("The model's loss is not finite: its run has diverged.")
    return nats

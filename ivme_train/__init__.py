"""Pretrain small transformers with Muon and a warmup-stable-decay schedule."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ivme_train.api.models import evaluate, export, generate, load
    from ivme_train.api.reports import report
    from ivme_train.api.sweeps import sweep
    from ivme_train.api.training import resume, train
    from ivme_train.errors import InputError, IvmeError
    from ivme_train.model.protocol import Model
    from ivme_train.optim.library import build_optimizers
    from ivme_train.optim.muon import Muon
    from ivme_train.optim.newton_schulz import zeropower_via_newtonschulz5
    from ivme_train.optim.schedule import wsd_lr_multiplier
    from ivme_train.reporting.group_stats import GroupStats

__all__ = [
    "GroupStats",
    "InputError",
    "IvmeError",
    "Model",
    "Muon",
    "build_optimizers",
    "evaluate",
    "export",
    "generate",
    "load",
    "report",
    "resume",
    "sweep",
    "train",
    "wsd_lr_multiplier",
    "zeropower_via_newtonschulz5",
]

# Imported on first use, so that --help does not wait for torch.
_MODULES = {
    "GroupStats": "reporting.group_stats",
    "InputError": "errors",
    "IvmeError": "errors",
    "Model": "model.protocol",
    "Muon": "optim.muon",
    "build_optimizers": "optim.library",
    "evaluate": "api.models",
    "export": "api.models",
    "generate": "api.models",
    "load": "api.models",
    "report": "api.reports",
    "resume": "api.training",
    "sweep": "api.sweeps",
    "train": "api.training",
    "wsd_lr_multiplier": "optim.schedule",
    "zeropower_via_newtonschulz5": "optim.newton_schulz",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

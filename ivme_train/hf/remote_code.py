"""The export of an İvme model that no stock class expresses, which brings its own code.

That code is assembled from the source that trains the model, so the two cannot drift apart.
"""

from __future__ import annotations

import ast
import dataclasses
from pathlib import Path
from typing import Any

from torch import Tensor

from ivme_train.config.checks import check, field_types
from ivme_train.config.model import ModelConfig
from ivme_train.hf.stock import common_settings
from ivme_train.migrations.retired_options import without_retired_options
from ivme_train.model.build import model_class

CODE_FILE = "modeling_ivme.py"
PACKAGE = Path(__file__).parent.parent


def remote_settings(config: ModelConfig) -> dict[str, Any]:
    """Return the config.json. Under "ivme" it has our whole config, derived values included."""
    derived = [name for name, value in vars(ModelConfig).items() if isinstance(value, property)]
    ours = dataclasses.asdict(config) | {name: getattr(config, name) for name in derived}
    sizes = common_settings(config)
    del sizes["rope_theta"]  # transformers would take it for a setting of its own RoPE.
    return {
        "model_type": "ivme",
        "architectures": ["IvmeForCausalLM"],
        "auto_map": {
            "AutoConfig": "modeling_ivme.IvmeConfig",
            "AutoModelForCausalLM": "modeling_ivme.IvmeForCausalLM",
        },
        **sizes,
        "ivme": ours,
        "ivme_class": model_class(config).__name__,
    }


def config_from_remote(settings: dict[str, Any], origin: str) -> ModelConfig:
    """Return the config that `remote_settings` stored, in this release or an earlier one."""
    stored = without_retired_options({"model": settings.get("ivme"), "optim": {}})["model"]
    if isinstance(stored, dict):
        stored = {key: value for key, value in stored.items() if key in field_types(ModelConfig)}
    config: ModelConfig = check(ModelConfig, stored, f"{origin}: ivme")
    return config


def remote_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return our weights under the names that they have in IvmeForCausalLM."""
    return {f"model.{name}": weight for name, weight in weights.items()}


def remote_code(config: ModelConfig) -> str:
    """Return the text of one modelling file that needs nothing but torch and transformers."""
    sources: dict[str, str] = {}
    _add_module(model_class(config).__module__, sources)
    _add_module("ivme_train.hf.modeling_ivme", sources)
    return "from __future__ import annotations\n\n" + "\n\n".join(sources.values())


def _add_module(name: str, sources: dict[str, str]) -> None:
    """Add a module's source after that of the model's files which it imports.

    Its imports from this package are cut out. Those from outside model/ serve only annotations.
    """
    source = PACKAGE.joinpath(*name.split(".")[1:]).with_suffix(".py").read_text("utf-8")
    lines = dict(enumerate(source.splitlines(keepends=True), 1))
    for node in ast.parse(source).body:
        if not (isinstance(node, ast.ImportFrom) and node.module):
            continue
        if node.module.startswith("ivme_train.model.") and node.module not in sources:
            _add_module(node.module, sources)
        if node.module.startswith(("ivme_train", "__future__")):
            for number in range(node.lineno, (node.end_lineno or 0) + 1):
                del lines[number]
    sources[name] = "".join(lines.values())

"""Writes a folder for transformers: a stock class where one fits, and otherwise our own code."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from ivme_train.config.model import ModelConfig
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.files import write_json, write_text
from ivme_train.hf.adapter import TransformersModel, architecture
from ivme_train.hf.gguf_tokenizer import is_qwens
from ivme_train.hf.remote_code import CODE_FILE, remote_code, remote_settings, remote_weights
from ivme_train.hf.stock import stock_class, stock_settings, stock_weights
from ivme_train.model.protocol import Model
from ivme_train.runs.trained import Trained

OWN_TOKENIZER = """\
from transformers import PreTrainedTokenizerFast


class OwnTokenizer(PreTrainedTokenizerFast):
    \"""Encodes exactly as tokenizer.json says.\"""
"""


def transformers_class(config: ModelConfig) -> str | None:
    """Return the name of the stock architecture that loads the export, if there is one."""
    stock = architecture(config) or stock_class(config)
    return stock.capitalize() if stock else None


def hf_refusal(config: ModelConfig) -> str | None:
    """Return why transformers could not load this model, or None if it could."""
    if config.is_ivme or architecture(config):
        return None
    return f"transformers has no class for model._target_={config._target_}."


def write_hf(trained: Trained, folder: Path, card: str) -> None:
    """Create `folder`, and write the model, its tokenizer and its card into it."""
    folder.mkdir()
    token_ids = {
        f"{key}_id": trained.tokenizer.backend.token_to_id(token)
        for key, token in trained.tokenizer.named_tokens.items()
    }
    write_model(trained.model, folder, token_ids)
    _write_generation_config(trained.tokenizer, folder, token_ids)
    _write_tokenizer(trained.tokenizer, folder, trained.model.config)
    write_text(folder / "README.md", card)


def write_model(model: Model, folder: Path, token_ids: dict[str, Any]) -> None:
    """Write the config, the weights and, if no stock class fits, the modelling code."""
    settings, weights = _settings_and_weights(model)
    settings |= {
        "bos_token_id": token_ids.get("bos_token_id"),
        "eos_token_id": token_ids.get("eos_token_id"),
        "pad_token_id": None,  # transformers would never train the embedding of a padding token.
        "torch_dtype": "float32",
    }
    write_json(folder / "config.json", settings)
    (folder / "model.safetensors").write_bytes(save(weights, {"format": "pt"}))
    if not transformers_class(model.config):
        write_text(folder / CODE_FILE, remote_code(model.config))


def _settings_and_weights(model: Model) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if isinstance(model, TransformersModel):
        return model.exported()
    if stock_class(model.config):
        return stock_settings(model.config), stock_weights(model.config, model.state_dict())
    return remote_settings(model.config), remote_weights(model.state_dict())


def _write_generation_config(tokenizer: Tokenizer, folder: Path, token_ids: dict[str, Any]) -> None:
    stops = tokenizer.stop_ids
    generation = {
        "pad_token_id": token_ids["pad_token_id"],
        "bos_token_id": token_ids["bos_token_id"],
        **tokenizer.settings.generation,
        "eos_token_id": stops if len(stops) > 1 else stops[0],
    }
    write_json(folder / "generation_config.json", generation)


def _write_tokenizer(tokenizer: Tokenizer, folder: Path, config: ModelConfig) -> None:
    write_text(folder / "tokenizer.json", tokenizer.backend.to_str())
    if tokenizer.settings.chat_template:
        write_text(folder / "chat_template.jinja", tokenizer.settings.chat_template)
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": config.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": not tokenizer.prompts_have_markers,
        **tokenizer.named_tokens,
    }
    if architecture(config) == "qwen2" and not is_qwens(tokenizer):
        # transformers 5 gives a Qwen2 Qwen's rules for splitting text, unless the config has an
        # auto_map. It then takes the class above, and runs this file only if it is trusted to.
        settings["auto_map"] = {"AutoTokenizer": [None, "tokenization_own.OwnTokenizer"]}
        write_text(folder / "tokenization_own.py", OWN_TOKENIZER)
    write_json(folder / "tokenizer_config.json", settings)

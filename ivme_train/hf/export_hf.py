"""A folder for transformers: a stock class where one fits, and otherwise our modelling file."""

from __future__ import annotations

from pathlib import Path

from safetensors.torch import save

from ivme_train.config.model import ModelConfig
from ivme_train.files import write_json, write_text
from ivme_train.hf import modeling_source
from ivme_train.hf.adapter import TransformersModel, architecture
from ivme_train.hf.llama import stock_weights, to_llama_config
from ivme_train.model.stock import stock_class
from ivme_train.runs.trained import Trained


def transformers_class(config: ModelConfig) -> str | None:
    """The name of the architecture that loads the export, unless it needs our modelling file."""
    stock = architecture(config) or stock_class(config)
    return stock.capitalize() if stock else None


def hf_refusal(config: ModelConfig) -> str | None:
    """Why transformers could not load this model, if it could not."""
    if config._target_ and not architecture(config):
        return f"transformers has no class for model._target_={config._target_}."
    return None


def write_hf(trained: Trained, folder: Path, card: str) -> None:
    model, config, tokenizer = trained.model, trained.model.config, trained.tokenizer
    named, stops = tokenizer.named_tokens, tokenizer.stop_ids
    ids = {f"{key}_id": tokenizer.backend.token_to_id(token) for key, token in named.items()}
    folder.mkdir()
    if isinstance(model, TransformersModel):
        settings, weights = model.exported()
    else:
        settings, weights = to_llama_config(config), stock_weights(config, model.state_dict())
    if not transformers_class(config):
        write_text(folder / modeling_source.NAME, modeling_source.modeling_source())
    (folder / "model.safetensors").write_bytes(save(weights, {"format": "pt"}))
    settings |= {key: ids[key] for key in ("bos_token_id", "eos_token_id")}
    write_json(folder / "config.json", settings | {"pad_token_id": None, "torch_dtype": "float32"})
    generation: dict[str, object] = {key: ids[key] for key in ("pad_token_id", "bos_token_id")}
    generation |= tokenizer.settings.generation | {
        "eos_token_id": stops if len(stops) > 1 else stops[0]
    }
    write_json(folder / "generation_config.json", generation)
    write_text(folder / "tokenizer.json", tokenizer.backend.to_str())
    if template := tokenizer.settings.chat_template:
        write_text(folder / "chat_template.jinja", template)
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": config.context,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            "split_special_tokens": not tokenizer.prompts_have_markers,
        }
        | named,
    )
    write_text(folder / "README.md", card)

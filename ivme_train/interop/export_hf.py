"""A folder for transformers: a stock class where one fits, and otherwise our modelling file."""

from __future__ import annotations

from pathlib import Path

from safetensors.torch import save

from ivme_train.config.model import ModelConfig
from ivme_train.files import write_json, write_text
from ivme_train.interop.llama import stock_weights, to_llama_config
from ivme_train.model.stock import stock_class
from ivme_train.runs.trained import Trained

MODELLING_FILE = Path(__file__).with_name("modeling_ivme.py")


def transformers_class(config: ModelConfig) -> str | None:
    """The name of the architecture that loads the export, unless it needs our modelling file."""
    stock = stock_class(config)
    return stock.capitalize() if stock else None


def write_hf(trained: Trained, folder: Path, card: str) -> None:
    config, tokenizer = trained.model.config, trained.tokenizer
    named, stops = tokenizer.named_tokens, tokenizer.stop_ids
    ids = {f"{key}_id": tokenizer.backend.token_to_id(token) for key, token in named.items()}
    special_ids = {key: ids[key] for key in ("bos_token_id", "eos_token_id")} | {
        "pad_token_id": None
    }
    folder.mkdir()
    weights = trained.model.state_dict()
    if stock_class(config):
        weights = stock_weights(config, weights)
    else:
        (folder / MODELLING_FILE.name).write_bytes(MODELLING_FILE.read_bytes())
    (folder / "model.safetensors").write_bytes(save(weights, {"format": "pt"}))
    write_json(
        folder / "config.json", to_llama_config(config) | special_ids | {"torch_dtype": "float32"}
    )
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

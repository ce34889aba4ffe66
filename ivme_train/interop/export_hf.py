"""A folder for transformers: a stock class where one fits, and otherwise our modelling file."""

from __future__ import annotations

from pathlib import Path, PurePath

import yaml
from safetensors.torch import save

from ivme_train.data.read import hub
from ivme_train.files import write_json, write_text
from ivme_train.interop.llama import stock_weights, to_llama_config
from ivme_train.model.stock import stock_class
from ivme_train.runs.trained import Trained

MODELLING_FILE = Path(__file__).with_name("modeling_ivme.py")
RECIPE_KEYS = (
    "lr",
    "adamw_lr",
    "lr_scale",
    "steps",
    "warmup",
    "decay_frac",
    "batch_size",
    "seq_len",
    "grad_clip",
    "softmax_samples",
    "seed",
    "precision",
    "model",
    "optim",
    "schedule",
)


def write_hf(trained: Trained, folder: Path) -> None:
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
    write_text(folder / "README.md", _model_card(trained))


def _public_name(path: str) -> str:
    """A card gets published, so it does not give away the layout of the author's disk."""
    return (
        path
        if path.startswith(hub.PREFIX) or not PurePath(path).is_absolute()
        else PurePath(path).name
    )


def _history(trained: Trained) -> str:
    parent = trained.checkpoint.spec.init_from
    if trained.checkpoint.inputs.has_chats:
        start = (
            "fine-tuned from the model under `init_from` below"
            if parent
            else "trained from scratch"
        )
        return (
            f"A chat model, {start} with ivme-train,\non conversations in which only the "
            "assistant's turns were scored. That is no safety tuning."
        )
    if parent:
        chats = " It keeps that model's chat template, but may chat less well now."
        return (
            "The model under `init_from` below, trained further on plain text with ivme-train.\n"
            "No instruction or safety tuning was added."
            + chats
            * bool(trained.tokenizer.settings.chat_template)
        )
    return (
        "A base model trained with ivme-train. It continues text, and has had no\n"
        "instruction or safety tuning."
    )


def _model_card(trained: Trained) -> str:
    spec = trained.checkpoint.spec
    settings = spec.to_dict()
    recipe = {key: settings[key] for key in RECIPE_KEYS} | {
        "data": [
            _public_name(path)
            for part in spec.data.parts().values()
            for path in part.path or ["Python's standard library"]
        ],
        "init_from": spec.init_from and _public_name(spec.init_from),
    }
    results = {
        "Parameters": f"{sum(p.numel() for p in trained.model.parameters()):,}",
        "Steps": f"{trained.checkpoint.step:,}",
        "Tokens seen": f"{trained.checkpoint.step * spec.step_tokens:,}",
    }
    for scores in (
        r
        for r in trained.folder.log.validations()
        if r["step"] == trained.checkpoint.step and r["val_bpb"]
    ):
        results["Validation loss (nats per token)"] = f"{scores['val_loss']:.4f}"
        results["Validation bits per byte"] = f"{scores['val_bpb']:.4f}"
    loading = f"Load it with `trust_remote_code=True`, which runs\n{MODELLING_FILE.name}."
    if stock := stock_class(spec.model):
        loading = f"It needs no remote code, and loads as a stock\n{stock.capitalize()}."
    # An indented block, unlike a fenced one, cannot be closed by the text inside it.
    recipe_lines = yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True).splitlines()
    return "\n".join(
        [
            "---\nlibrary_name: transformers\npipeline_tag: text-generation\n---\n",
            "# An İvme language model\n",
            f"{_history(trained)} {loading}\n",
            "## Results\n\n| | |\n|---|---|",
            *(f"| {name} | {value} |" for name, value in results.items()),
            "\n## Recipe\n",
            *(f"    {line}" for line in recipe_lines),
            "",
        ]
    )

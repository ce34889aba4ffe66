"""Loads other people's models and tokenizers, by asking transformers.

transformers accepts files that do not fit their config, and fills in or leaves out tensors with no
more than a log line. The model is then not the one that was saved, so we refuse those.
"""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ivme_train.data.tokenize.loading import load_tokenizer, without_spare_tokens
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError, IvmeError, import_extra
from ivme_train.files import read_json, write_json
from ivme_train.hf.adapter import TRAINABLE, AnyCausalModel, TransformersModel, shape_of
from ivme_train.model.protocol import Model

# Earlier versions of transformers saved these buffers, which follow from the config.
DERIVED_BUFFERS = (
    *(".inv_freq", ".position_ids", ".masked_bias"),
    *(".attn.bias", ".attention.bias"),
)
MOST_NAMED_TENSORS = 5


def open_causal_model(name: str, trust: bool) -> tuple[Model, Tokenizer]:
    """Load any causal language model, by its Hub name or folder. `trust` lets its own code run."""
    transformers = import_transformers()
    with asking_transformers(name):
        refuse_adapter(name)
        settings = transformers.PreTrainedConfig.get_config_dict(name)[0]
        is_stock = settings.get("model_type") in transformers.CONFIG_MAPPING
        # A key such as attn_implementation can name a kernel, which is code from the Hub.
        kernels = [
            key for key in settings if "_implementation" in key and "/" in str(settings[key])
        ]
        if (kernels or (settings.get("auto_map") and not is_stock)) and not trust:
            raise InputError(f"{name} brings code of its own. If you trust it, add --trust.")
        module = load_module(name, trust_remote_code=trust)
        is_plain = type(module).__module__.startswith("transformers.models.")
        has_plain_head = is_plain and settings["model_type"] in TRAINABLE
        kind = TransformersModel if has_plain_head else AnyCausalModel
        model = kind(shape_of(module.config), module=module)
    tokenizer = load_models_tokenizer(name, model.config.vocab_size, trust)
    _refuse_unless_causal(name, model)
    return model, tokenizer


def refuse_adapter(name: str) -> None:
    """Refuse a LoRA adapter, which holds only the changes to some other model."""
    path = _model_file(name, "adapter_config.json")
    if path and not _model_file(name, "config.json"):
        base = read_json(path).get("base_model_name_or_path") or "its base model"
        raise InputError(
            f"{name} is a LoRA adapter for {base}, and not a whole model. Merge the two with peft, "
            "and name the new folder: AutoPeftModelForCausalLM.from_pretrained(ADAPTER)"
            ".merge_and_unload().save_pretrained(NEW), with the tokenizer saved there too."
        )


def load_module(name: str, **options: Any) -> Any:
    """Load a module in fp32, and refuse it unless its weights are exactly the stored ones."""
    with asking_transformers(name):
        module, report = import_transformers().AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            **options,
        )
    unset = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if unset:
        raise InputError(f"{name} has no {min(unset)} of the shape that its config gives.")
    stray = sorted(key for key in report["unexpected_keys"] if not key.endswith(DERIVED_BUFFERS))
    if stray:
        listed = ", ".join(stray[:MOST_NAMED_TENSORS])
        if len(stray) > MOST_NAMED_TENSORS:
            listed += f" and {len(stray) - MOST_NAMED_TENSORS} more"
        raise InputError(
            f"{name} holds tensors that its config has no place for: {listed}. Without them it "
            "would be another model. Correct its config.json, or remove them if they are spare."
        )
    return module


def load_models_tokenizer(name: str, rows: int, trust: bool = False) -> Tokenizer:
    """Load the tokenizer of a model whose embedding has this many rows.

    A tokenizer.json is taken as it stands, since the model was trained with it. AutoTokenizer would
    rebuild it by the usual rules of its class, which lose SmolLM's single digits, for example.
    """
    transformers = import_transformers()
    with asking_transformers(name), tempfile.TemporaryDirectory() as scratch:
        config = _model_json(name, "tokenizer_config.json")
        loader = transformers.AutoTokenizer
        if _model_file(name, "tokenizer.json") and not (trust and config.get("auto_map")):
            loader = transformers.PreTrainedTokenizerFast
        loader.from_pretrained(name, trust_remote_code=trust).save_pretrained(scratch)
        if config.get("add_bos_token") is not None:  # Only some classes read this setting.
            saved = Path(scratch, "tokenizer_config.json")
            write_json(saved, read_json(saved) | {"add_bos_token": config["add_bos_token"]})
        for file in ("generation_config.json", "config.json"):  # They name the stop tokens.
            Path(scratch, file).write_text(json.dumps(_model_json(name, file)))
        try:
            tokenizer = without_spare_tokens(load_tokenizer(scratch), rows)
        except InputError as error:
            raise InputError(str(error).replace(scratch, name)) from error
    if tokenizer.size > rows:
        token = tokenizer.backend.id_to_token(tokenizer.size - 1)
        raise InputError(
            f"The tokenizer of {name} has more tokens than its model has embeddings: {token} has "
            f"the id {tokenizer.size - 1:,}, and there are {rows:,}. Check that the two belong "
            "together."
        )
    return tokenizer


def _model_file(name: str, file: str) -> Path | None:
    """Return the path of one of a model's files, or None if it has no such file."""
    try:
        found = import_transformers().utils.cached_file(name, file)
    except OSError:
        return None
    return Path(found) if found else None


def _model_json(name: str, file: str) -> dict[str, Any]:
    path = _model_file(name, file)
    return read_json(path) if path else {}


@torch.no_grad()
def _refuse_unless_causal(name: str, model: Model) -> None:
    """Refuse a model that reads ahead, as BERT does, since its score would mean nothing."""
    with asking_transformers(name):
        first, second = model(torch.tensor([[5, 6], [5, 7]]))[:, 0]
    if not torch.allclose(first, second, atol=1e-3, equal_nan=True):
        raise InputError(f"{name} sees later tokens, so it is not a causal language model.")


def import_transformers() -> Any:
    """Import transformers, or say how to install it."""
    return import_extra("transformers", "transformers")


@contextlib.contextmanager
def asking_transformers(name: str) -> Iterator[None]:
    """Silence transformers' logging, and turn its failures into errors that name the model."""
    logging = import_transformers().logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except IvmeError:
        raise
    except Exception as error:  # The library raises many kinds for a bad folder.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"transformers cannot load {name}: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()

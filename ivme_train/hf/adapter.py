"""Runs transformers' own models as subclasses of our Model, so that we copy no architecture."""

from __future__ import annotations

import contextlib
import inspect
import json
import tempfile
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from ivme_train.config.model import ModelConfig
from ivme_train.data.tokenize.loading import load_tokenizer
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError, import_extra
from ivme_train.model.build import weights_of
from ivme_train.model.protocol import Model

TARGET = "ivme_train.hf.adapter.TransformersModel"
# These end in a plain head, and keep packed sequences apart when their positions restart.
TRAINABLE = (
    *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox"),
    *("llama", "mistral", "qwen2", "qwen3"),
)
UNDECLARED_KEYS = ("head_dim", "sliding_window")  # Models read these even if their config has none.
UNSTATED_CONTEXT = 2048  # For recurrent models, which have no limit.


class TransformersModel(Model):
    """A causal language model of transformers that ends in a plain linear head.

    It is built from `settings`, the text of its config.json, unless `module` is given.
    """

    def __init__(self, config: ModelConfig, settings: str = "", module: Any = None) -> None:
        super().__init__(config)
        if config.dropout:
            raise InputError("This architecture is trained without dropout. Remove model.dropout.")
        if module is None:
            module = _uninitialised(json.loads(settings) | {"vocab_size": config.vocab_size})
        self.hf = module.eval()
        cap = getattr(module.config, "final_logit_softcapping", None)
        if cap:
            self.transform_logits = lambda logits: torch.tanh(logits / cap) * cap

    @property
    def head(self) -> Tensor:
        weight: Tensor = self.hf.get_output_embeddings().weight
        return weight

    def hidden_states(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        output = self.hf.base_model(input_ids=ids, position_ids=positions, use_cache=False)
        hidden: Tensor = output.last_hidden_state
        return hidden

    def next_logits(self, ids: Tensor, past: Any) -> tuple[Tensor, Any]:
        """Return the last position's logits, and the new cache if the model keeps one we know."""
        accepted = inspect.signature(self.hf.forward).parameters
        name = "cache" if "cache" in accepted else "past_key_values"  # The older name.
        options = {key: v for key, v in ((name, past), ("logits_to_keep", 1)) if key in accepted}
        output = self.hf(input_ids=ids, use_cache=name in accepted, **options)
        return output.logits[0, -1], output.get(name)

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but leave dropout off, so that micro-batches and ranks change no result."""
        self.training = mode
        return self

    def exported(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the config.json and the weights, in the names and layout of transformers."""
        weights = {}
        for name, weight in weights_of(self).items():
            owner = self.get_submodule(name.rpartition(".")[0])
            is_transposed = isinstance(owner, _FormerConv1D) and weight.ndim == 2
            weights[name.removeprefix("hf.")] = weight.T.contiguous() if is_transposed else weight
        return self.hf.config.to_diff_dict() | {"architectures": [type(self.hf).__name__]}, weights


class AnyCausalModel(TransformersModel):
    """Any causal model, for scoring and sampling alone. Its logits serve as its hidden states."""

    @property
    def head(self) -> Tensor:
        """An arbitrary weight, since scoring and sampling ask only for its device."""
        return next(self.parameters())

    def hidden_states(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        logits: Tensor = self.hf(input_ids=ids, use_cache=False).logits
        return logits

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden


class _FormerConv1D(nn.Linear):
    """A layer that GPT-2 stores as [in, out], transposed because Muon expects [out, in]."""


def _uninitialised(settings: dict[str, Any]) -> Any:
    """Build a module without drawing weights, which always come from a parent or a checkpoint."""
    with import_extra("transformers.initialization", "transformers").no_init_weights():
        module = _transformers().AutoModelForCausalLM.from_config(
            plain_config(settings), dtype=torch.float32, trust_remote_code=False
        )
    module.tie_weights()
    _replace_conv1d(module)
    return module


def _replace_conv1d(model: nn.Module) -> None:
    """Replace GPT-2's Conv1D layers with equal linear layers, in place."""
    for name, old in list(model.named_modules()):
        if isinstance(old, _transformers().Conv1D):
            new = _FormerConv1D(old.nx, old.nf, device="meta")
            new.weight, new.bias = nn.Parameter(old.weight.detach().T.contiguous()), old.bias
            model.set_submodule(name, new)


def _transformers() -> Any:
    return import_extra("transformers", "transformers")


def architecture(config: ModelConfig) -> str | None:
    """Return the model's type in transformers, if this adapter runs the model."""
    if config._target_ != TARGET:
        return None
    return str(json.loads(config.arguments["settings"])["model_type"])


def plain_config(settings: dict[str, Any]) -> Any:
    """Return transformers' config for these settings, with the architecture's own keys alone.

    Other keys can name code for transformers to fetch and run.
    """
    kind = settings.get("model_type")
    if kind not in TRAINABLE:
        raise InputError(
            f"The architecture {kind} cannot be trained. Choose a parent of one of these: "
            f"{', '.join(TRAINABLE)}."
        )
    make = _transformers().AutoConfig.for_model
    general = _transformers().PreTrainedConfig().to_dict().keys()
    known = {*make(kind).to_dict().keys() - general, *UNDECLARED_KEYS, "tie_word_embeddings"}
    return make(kind, **{key: settings[key] for key in settings if key in known and key[0] != "_"})


def shape_of(theirs: Any, **arguments: str) -> ModelConfig:
    """Return our config with the sizes that plans and reports show. They build no module."""
    theirs = theirs.get_text_config()

    def size(key: str, default: int) -> int:
        value = getattr(theirs, key, None)
        return value if isinstance(value, int) and value > 0 else default

    width, heads = size("hidden_size", 2), size("num_attention_heads", 1)
    return ModelConfig(
        layers=size("num_hidden_layers", 1),
        width=width,
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_size=size("head_dim", width // heads),
        ffn=size("intermediate_size", size("n_inner", 4 * width)),
        vocab_size=theirs.vocab_size,
        context=size("max_position_embeddings", UNSTATED_CONTEXT),
        tie_embeddings=bool(getattr(theirs, "tie_word_embeddings", False)),
        rope_theta=10000.0,
        norm_eps=1e-6,
        qk_norm=False,
        xsa=False,
        init_std=0.02,
        _target_=TARGET,
        arguments=arguments,
    )


def trainable_shape(name: str, settings: dict[str, Any]) -> ModelConfig:
    """Return our config for a parent that has this config.json."""
    plain_config({"model_type": settings.get("model_type")})
    with _loading(name):
        # This moves the keys of older versions, such as rope_theta, to their present places.
        current = _transformers().AutoConfig.for_model(**settings).to_dict()
        theirs = plain_config(current)
    stored = json.dumps(theirs.to_diff_dict() | {"transformers_version": None}, sort_keys=True)
    return shape_of(theirs, settings=stored)


def trainable_weights(name: str, config: ModelConfig) -> Model:
    """Load the parent, with its weights laid out for training."""
    theirs = plain_config(json.loads(config.arguments["settings"]))
    module = _from_pretrained(name, config=theirs, use_safetensors=True, trust_remote_code=False)
    _replace_conv1d(module)
    return TransformersModel(config, module=module)


def open_causal_model(name: str, trust: bool) -> tuple[Model, Tokenizer]:
    """Load any causal language model, by its Hub name or folder. `trust` lets its own code run."""
    transformers = _transformers()
    with _loading(name):
        settings = transformers.PreTrainedConfig.get_config_dict(name)[0]
        is_stock = settings.get("model_type") in transformers.CONFIG_MAPPING
        # A key such as attn_implementation can name a kernel, which is code from the Hub.
        kernels = [
            key for key in settings if "_implementation" in key and "/" in str(settings[key])
        ]
        if (kernels or (settings.get("auto_map") and not is_stock)) and not trust:
            raise InputError(f"{name} brings code of its own. If you trust it, add --trust.")
        module = _from_pretrained(name, trust_remote_code=trust)
        theirs = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
        with tempfile.TemporaryDirectory() as folder:
            theirs.save_pretrained(folder)
            module.generation_config.to_json_file(f"{folder}/generation_config.json")
            tokenizer = load_tokenizer(folder)
        is_plain = type(module).__module__.startswith("transformers.models.")
        kind = (
            TransformersModel
            if is_plain and settings["model_type"] in TRAINABLE
            else AnyCausalModel
        )
        model = kind(shape_of(module.config), module=module)
    if tokenizer.size > model.config.vocab_size:
        raise InputError(f"The tokenizer of {name} has more tokens than its model has embeddings.")
    _refuse_unless_causal(name, model)
    return model, tokenizer


@torch.no_grad()
def _refuse_unless_causal(name: str, model: Model) -> None:
    """Refuse a model that reads ahead, as BERT does, since its score would mean nothing."""
    with _loading(name):
        first, second = model(torch.tensor([[5, 6], [5, 7]]))[:, 0]
    if not torch.allclose(first, second, atol=1e-3, equal_nan=True):
        raise InputError(f"{name} sees later tokens, so it is not a causal language model.")


def _from_pretrained(name: str, **options: Any) -> Any:
    """Load a module in fp32, and refuse it if transformers had to invent any weight."""
    with _loading(name):
        module, report = _transformers().AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            **options,
        )
    unset = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if unset:
        raise InputError(f"{name} has no {min(unset)} of the shape that its config gives.")
    return module


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    """Silence transformers' logging, and turn its failures into errors that name the model."""
    logging = _transformers().logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The library raises many kinds for a bad folder.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"transformers cannot load {name}: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()

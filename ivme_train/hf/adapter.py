"""Runs transformers' own models as subclasses of our Model, so that we copy no architecture."""

from __future__ import annotations

import inspect
import json
from typing import Any, Self

import torch
from torch import Tensor, nn

from ivme_train.config.model import ModelConfig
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
        settings = _with_earlier_rope_keys(self.hf.config.to_diff_dict())
        return settings | {"architectures": [type(self.hf).__name__]}, weights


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
    """Return transformers' config for the settings of an architecture that this adapter trains."""
    kind = settings.get("model_type")
    if kind not in TRAINABLE:
        raise InputError(
            f"The architecture {kind} cannot be trained. Choose a parent of one of these: "
            f"{', '.join(TRAINABLE)}, or an lfm2 without biases."
        )
    return config_with_own_keys(settings)


def config_with_own_keys(settings: dict[str, Any]) -> Any:
    """Return transformers' config for these settings, with the architecture's own keys alone.

    Other keys can name code for transformers to fetch and run.
    """
    kind = settings["model_type"]
    make = _transformers().AutoConfig.for_model
    general = _transformers().PreTrainedConfig().to_dict().keys()
    known = {*make(kind).to_dict().keys() - general, *UNDECLARED_KEYS, "tie_word_embeddings"}
    return make(kind, **{key: settings[key] for key in settings if key in known and key[0] != "_"})


def _with_earlier_rope_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Repeat rope_parameters under the keys that transformers 4 and other tools read."""
    rope = settings.get("rope_parameters")
    if not rope:
        return settings
    earlier = {}
    if "full_attention" in rope:  # Gemma 3 has one RoPE for each kind of layer.
        earlier["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    earlier["rope_theta"] = rope["rope_theta"]
    if rope.get("rope_type", "default") != "default":
        earlier["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
    if "partial_rotary_factor" in rope:
        earlier["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if settings["model_type"] == "gpt_neox":
        earlier["rotary_emb_base"] = rope["rope_theta"]
        earlier["rotary_pct"] = rope.get("partial_rotary_factor", 1.0)
    return settings | earlier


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


def trainable_shape(theirs: Any) -> ModelConfig:
    """Return our config for a parent that trains as transformers' own module."""
    stored = json.dumps(theirs.to_diff_dict() | {"transformers_version": None}, sort_keys=True)
    return shape_of(theirs, settings=stored)


def trainable_model(module: Any, config: ModelConfig) -> Model:
    """Return a loaded module as our Model, with its weights laid out for training."""
    _replace_conv1d(module)
    return TransformersModel(config, module=module)

"""Opens the parent that init_from names: a run, or a Hugging Face model by name or folder.

A Llama, Qwen3 or LFM2 that our own model can express becomes that, which is faster and exports to
GGUF. Any other parent trains as a module of transformers.
"""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ivme_train.config.model import ModelConfig
from ivme_train.data.read.hub import model_file
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import checksum, file_sha256, read_json, user_path
from ivme_train.hf.adapter import (
    config_with_own_keys,
    plain_config,
    trainable_model,
    trainable_shape,
)
from ivme_train.hf.loading import (
    asking_transformers,
    import_transformers,
    load_models_tokenizer,
    load_module,
    refuse_adapter,
)
from ivme_train.hf.remote_code import config_from_remote
from ivme_train.hf.stock import config_from_stock, weights_from_stock
from ivme_train.model.build import empty_model, model_from_weights, weights_of
from ivme_train.runs.checkpoint import WEIGHTS, Checkpoint
from ivme_train.runs.folder import RunFolder, split_checkpoint
from ivme_train.runs.sweep_index import is_sweep, read_jobs
from ivme_train.runs.trained import (
    find_weights,
    own_tokenizer,
    refuse_changed_model,
    trained_context,
)

EMBEDDING_NAMES = ("embed_tokens.weight", "wte.weight", "embed_in.weight")
FLOAT_TYPES = ("F16", "BF16", "F32", "F64")
HEAD_NAMES = ("lm_head.weight", "embed_out.weight")
# With these keys a model is not a causal one in plain weights. The values are the harmless ones.
PLAIN_MODEL = {
    "quantization_config": None,
    "transformers_weights": None,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
}


@dataclass(frozen=True)
class FromRun:
    """A parent that is a checkpoint of one of our runs."""

    name: str
    model: ModelConfig
    tokenizer: Tokenizer
    sha256: str
    context: int  # The length that it was trained with.

    def weights(self) -> dict[str, Tensor]:
        """Read the weights, unless they have changed since the parent was opened."""
        return _with_hash(self.name, self.sha256)[1].tensors(WEIGHTS)


@dataclass(frozen=True)
class FromTransformers:
    """A parent in transformers' format."""

    name: str
    model: ModelConfig
    tokenizer: Tokenizer
    their_config: Any  # It is None for one of our own exports that brings its modelling code.

    @property
    def context(self) -> int:
        """The longest sequence that the parent is meant for."""
        return self.model.context

    @functools.cached_property
    def sha256(self) -> str:
        """The hash of the files that hold the weights."""
        return self._hash_now()

    def weights(self) -> dict[str, Tensor]:
        """Read the weights, unless they have changed since the parent was opened."""
        if self._hash_now() != self.sha256:
            raise _changed(self.name)
        if self.their_config is None:  # Our own code is the model's, so the export's never runs.
            stored = _stored_tensors(self.name).items()
            weights = {key.removeprefix("model."): part[:].float().clone() for key, part in stored}
            return weights_of(model_from_weights(self.model, weights))
        module = load_module(
            _location(self.name),
            config=self.their_config,
            use_safetensors=True,
            trust_remote_code=False,
        )
        if self.model.is_ivme:
            return weights_from_stock(self.model, module.state_dict())
        return weights_of(trainable_model(module, self.model))

    def _hash_now(self) -> str:
        return checksum([file_sha256(file) for file in _weight_files(self.name)])


Pretrained = FromRun | FromTransformers


def open_pretrained(name: str, listener: Listener, sha256: str | None = None) -> Pretrained:
    """Open a parent, but leave its weights on disk. `sha256` asks for particular weights."""
    path = user_path(name)
    if RunFolder(split_checkpoint(path)[0]).exists() or is_sweep(path):
        run, checkpoint = _with_hash(name, sha256) if sha256 else find_weights(path, listener)
        refuse_changed_model(run, checkpoint)
        spec, tokenizer = checkpoint.spec, own_tokenizer(run, checkpoint)
        context = spec.seq_len if spec.inherit_seq_len else trained_context(spec)
        return FromRun(
            name, spec.model, tokenizer.for_new_run(), checkpoint.sha256[WEIGHTS], context
        )
    config, their_config = _configs(name, _settings(name))
    tokenizer = load_models_tokenizer(_location(name), config.vocab_size)
    parent = FromTransformers(name, config, tokenizer, their_config)
    if sha256 and parent.sha256 != sha256:
        raise _changed(name)
    return parent


def _settings(name: str) -> dict[str, Any]:
    """Return the parent's config.json, if it describes a plain causal model."""
    try:
        settings = read_json(_fetch(name, "config.json"))
        if not settings:
            raise InputError(f"init_from={name} is not a run and has no readable config.json.")
    except InputError:
        if not Path(name).is_absolute() or user_path(name).is_dir():
            refuse_adapter(_location(name))
        raise
    for key, plain in PLAIN_MODEL.items():
        if settings.get(key) not in (None, plain):
            raise InputError(
                f"{name} has {key} in its config. init_from needs a causal model with unquantised "
                "weights in model.safetensors."
            )
    return settings


def _configs(name: str, settings: dict[str, Any]) -> tuple[ModelConfig, Any]:
    """Return our config and that of transformers, after checking them against the weights."""
    stored = _stored_tensors(name)
    for key, tensor in stored.items():
        if key.endswith(".weight") and tensor.get_dtype() not in FLOAT_TYPES:
            raise InputError(
                f"{name} stores {key} as {tensor.get_dtype()}. Use its unquantised weights."
            )
    if settings.get("model_type") == "ivme":
        return config_from_remote(settings, name), None
    if settings.get("model_type") != "lfm2":
        plain_config({"model_type": settings.get("model_type")})
    if _has_own_head(stored):
        settings = settings | {"tie_word_embeddings": False, "tie_embedding": False}
    with asking_transformers(name):
        # This fills in the defaults, and moves keys such as rope_theta to their present places.
        current = import_transformers().AutoConfig.for_model(**settings).to_dict()
        theirs = config_with_own_keys(current)
    config = config_from_stock(theirs.to_dict(), name) or trainable_shape(plain_config(current))
    needed = sum(parameter.numel() for parameter in empty_model(config).parameters())
    if needed > 2 * sum(math.prod(tensor.get_shape()) for tensor in stored.values()):
        raise InputError(
            f"The config of {name} describes a far larger model than its weights hold."
        )
    return config, theirs


def _has_own_head(stored: dict[str, Any]) -> bool:
    """Return whether a head is stored that differs from the embedding.

    transformers does not tie two such matrices, whatever the config says.
    """
    embedding = next((stored[key] for key in stored if key.endswith(EMBEDDING_NAMES)), None)
    head = next((stored[key] for key in stored if key.endswith(HEAD_NAMES)), None)
    return bool(embedding and head and not torch.equal(embedding[:].float(), head[:].float()))


def _location(name: str) -> str:
    """Return the parent's folder, or else its name on the Hub, as transformers takes it."""
    path = user_path(name)
    return str(path) if path.is_dir() else name


def _with_hash(name: str, sha256: str) -> tuple[RunFolder, Checkpoint]:
    """Find the checkpoint with these weights. If its run was extended, it lies in earlier/."""
    path = split_checkpoint(user_path(name))[0]
    for folder in map(RunFolder, [path, *(path / job.dir for job in read_jobs(path))]):
        for run in (folder, *folder.earlier_runs()):
            for checkpoint in run.checkpoints(Listener()):
                if checkpoint.sha256[WEIGHTS] == sha256 == file_sha256(checkpoint.path / WEIGHTS):
                    return run, checkpoint
    raise _changed(name)


def _changed(name: str) -> InputError:
    return InputError(
        f"init_from={name} no longer holds the weights that this run began with. Restore them, "
        "or choose another out=."
    )


def _fetch(name: str, file: str) -> Path:
    """Return the path of one of the parent's files, and download it if it is on the Hub."""
    if user_path(name).is_dir():
        return user_path(name) / file
    if Path(name).is_absolute():
        raise InputError(f"init_from={name} is not a folder. Check the path, or put it back.")
    return model_file(name, file, f"init_from={name} is not a folder")


def _weight_files(name: str) -> list[Path]:
    """Return the parent's weight files. As in transformers, a single file wins over shards."""
    with contextlib.suppress(InputError):
        single = _fetch(name, WEIGHTS)
        if single.is_file():
            return [single]
    try:
        shards = read_json(_fetch(name, f"{WEIGHTS}.index.json")).get("weight_map", {})
    except InputError:
        shards = {}
    files = [_fetch(name, file) for file in sorted(set(shards.values())) or [WEIGHTS]]
    missing = [file for file in files if not file.is_file()]
    if missing:
        raise InputError(f"{name} has no {missing[0].name}. Only safetensors are read.")
    return files


def _stored_tensors(name: str) -> dict[str, Any]:
    """Return the parent's tensors by name. Each is read from the disk only when it is indexed."""
    stored: dict[str, Any] = {}
    for path in _weight_files(name):
        try:
            file = safe_open(path, "pt")
        except SafetensorError as error:
            raise InputError(
                f"Cannot read {path.name} of {name}: {error}. Only safetensors are read."
            ) from error
        stored |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
    return stored

"""Opens the parent that init_from names: a run, or a Hugging Face model by name or folder.

A Llama or Qwen3 that our own model can express becomes that, which is faster and exports to GGUF.
Any other parent trains as a module of transformers.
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
from ivme_train.data.tokenize.loading import load_tokenizer
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import checksum, file_sha256, read_json, user_path
from ivme_train.hf.adapter import trainable_shape, trainable_weights
from ivme_train.hf.stock import from_llama_config, llama_name
from ivme_train.model.build import empty_model, weights_of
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
        if self.model._target_:
            path = user_path(self.name)
            location = str(path) if path.is_dir() else self.name
            return weights_of(trainable_weights(location, self.model))
        return _llama_weights(self.model, _stored_tensors(self.name), self.name)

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
        return FromRun(name, spec.model, tokenizer, checkpoint.sha256[WEIGHTS], context)
    settings = read_json(_fetch(name, "config.json"))
    if not settings:
        raise InputError(f"init_from={name} is not a run and has no readable config.json.")
    config = _shape(name, settings, listener)
    tokenizer = load_tokenizer(str(path) if path.is_dir() else name)
    if tokenizer.size > config.vocab_size:
        raise InputError(f"The tokenizer of {name} has more tokens than its model has embeddings.")
    parent = FromTransformers(name, config, tokenizer)
    if sha256 and parent.sha256 != sha256:
        raise _changed(name)
    return parent


def _shape(name: str, settings: dict[str, Any], listener: Listener) -> ModelConfig:
    """Return our config for a parent's config.json, after checking it against the weights."""
    for key, plain in PLAIN_MODEL.items():
        if settings.get(key) not in (None, plain):
            raise InputError(
                f"{name} has {key} in its config. init_from needs a causal model with unquantised "
                "weights in model.safetensors."
            )
    stored = _stored_tensors(name)
    embedding, head = (
        next((stored[key] for key in stored if key.endswith(names)), None)
        for names in (EMBEDDING_NAMES, HEAD_NAMES)
    )
    # transformers does not tie two stored matrices that differ, whatever the config says.
    if embedding and head and not torch.equal(embedding[:].float(), head[:].float()):
        settings = settings | {"tie_word_embeddings": False}
    config = from_llama_config(settings, name) or trainable_shape(name, settings)
    needed = dict(empty_model(config).named_parameters())
    if sum(map(Tensor.numel, needed.values())) > 2 * sum(
        math.prod(tensor.get_shape()) for tensor in stored.values()
    ):
        raise InputError(
            f"The config of {name} describes a far larger model than its weights hold."
        )
    expected = {*map(llama_name, needed), *HEAD_NAMES}
    unused = [key for key in stored if key not in expected and not key.endswith("inv_freq")]
    if unused and not config._target_:
        listener.warning(
            f"{name} holds tensors that its config has no place for, such as {min(unused)}. They "
            "are left out, as transformers leaves them out."
        )
    return config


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


def _llama_weights(config: ModelConfig, stored: dict[str, Any], name: str) -> dict[str, Tensor]:
    """Read a Llama's or a Qwen3's tensors as the weights of our own model."""
    weights = {}
    for ours, parameter in empty_model(config).named_parameters():
        theirs = llama_name(ours)
        if theirs not in stored or stored[theirs].get_shape() != list(parameter.shape):
            raise InputError(f"{name} has no {theirs} of the shape that its config gives.")
        dtype = stored[theirs].get_dtype()
        if dtype not in ("F16", "BF16", "F32", "F64"):
            raise InputError(f"{name} stores {theirs} as {dtype}. Use its unquantised weights.")
        weights[ours] = stored[theirs][:].to(parameter.dtype, copy=True)
    return weights

"""A model to start from: a run, or a Hugging Face Llama as a name or a folder."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ivme_train.config.model import ModelConfig
from ivme_train.data.tokenize.loading import load_tokenizer
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import checksum, file_sha256, read_json, user_path
from ivme_train.interop.llama import from_llama_config, llama_name
from ivme_train.model.transformer import empty_model
from ivme_train.runs.checkpoint import WEIGHTS, Checkpoint
from ivme_train.runs.folder import RunFolder, split_checkpoint
from ivme_train.runs.sweep_index import is_sweep, read_jobs
from ivme_train.runs.trained import find_weights, own_tokenizer, trained_context


@dataclass(frozen=True)
class FromRun:
    name: str
    model: ModelConfig
    tokenizer: Tokenizer
    sha256: str
    context: int  # that it was trained with

    def weights(self) -> dict[str, Tensor]:
        return _with_hash(self.name, self.sha256)[1].tensors(WEIGHTS)


@dataclass(frozen=True)
class FromTransformers:
    name: str
    model: ModelConfig
    tokenizer: Tokenizer

    @property
    def context(self) -> int:
        return self.model.context

    @functools.cached_property
    def sha256(self) -> str:
        return self._hash_now()

    def weights(self) -> dict[str, Tensor]:
        if self._hash_now() != self.sha256:
            raise _changed(self.name)
        return _llama_weights(self.model, self._files(), self.name)

    def _hash_now(self) -> str:
        return checksum([file_sha256(file) for file in self._files()])

    def _files(self) -> list[Path]:
        try:
            shards = read_json(_fetch(self.name, f"{WEIGHTS}.index.json")).get("weight_map", {})
        except InputError:
            shards = {}
        files = [_fetch(self.name, file) for file in sorted(set(shards.values())) or [WEIGHTS]]
        if missing := [file for file in files if not file.is_file()]:
            raise InputError(f"{self.name} has no {missing[0].name}. Only safetensors are read.")
        return files


Pretrained = FromRun | FromTransformers


def open_pretrained(name: str, listener: Listener, sha256: str | None = None) -> Pretrained:
    """Leaves the weights on disk. `sha256` asks for particular ones."""
    path = user_path(name)
    if RunFolder(split_checkpoint(path)[0]).exists() or is_sweep(path):
        run, checkpoint = _with_hash(name, sha256) if sha256 else find_weights(path, listener)
        spec, tokenizer = checkpoint.spec, own_tokenizer(run, checkpoint)
        context = spec.seq_len if spec.inherit_seq_len else trained_context(spec)
        return FromRun(name, spec.model, tokenizer, checkpoint.sha256[WEIGHTS], context)
    settings = read_json(_fetch(name, "config.json"))
    if not settings:
        raise InputError(f"init_from={name} is not a run and has no readable config.json.")
    config = from_llama_config(settings, name)
    tokenizer = load_tokenizer(str(path) if path.is_dir() else name)
    if tokenizer.size > config.vocab_size:
        raise InputError(f"The tokenizer of {name} has more tokens than its model has embeddings.")
    parent = FromTransformers(name, config, tokenizer)
    if sha256 and parent.sha256 != sha256:
        raise _changed(name)
    return parent


def _with_hash(name: str, sha256: str) -> tuple[RunFolder, Checkpoint]:
    """A run that has been extended keeps the weights that it had in earlier/."""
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
    if user_path(name).is_dir():
        return user_path(name) / file
    if Path(name).is_absolute():
        raise InputError(f"init_from={name} is not a folder. Check the path, or put it back.")
    return _download(name, file)


def _download(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:
        raise InputError(
            f"init_from={name} is not a folder, and its {file} could not be fetched from "
            f"Hugging Face: {error}"
        ) from error


def _llama_weights(config: ModelConfig, files: list[Path], name: str) -> dict[str, Tensor]:
    theirs: dict[str, Tensor] = {}
    for file in files:
        try:
            theirs |= load_file(file)
        except SafetensorError as error:
            raise InputError(
                f"Cannot read {file.name} of {name}: {error}. Only safetensors are read."
            ) from error
    weights = {}
    for ours, parameter in empty_model(config).named_parameters():
        tensor = theirs.get(llama_name(ours))
        if tensor is None or tensor.shape != parameter.shape:
            raise InputError(
                f"{name} has no {llama_name(ours)} of the shape that its config gives."
            )
        weights[ours] = tensor.to(parameter.dtype, copy=True)
    return weights

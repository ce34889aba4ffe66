"""The text, tokenizers and parent models that runs learn from, each opened once."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ivme_train.config.data import DataConfig
from ivme_train.config.identity import differences
from ivme_train.config.roles import Role
from ivme_train.config.run import Config
from ivme_train.data.dataset import Dataset
from ivme_train.data.estimate import (
    TextSize,
    bytes_needed,
    is_on_hub,
    longest_conversation,
    measure_sources,
)
from ivme_train.data.past_runs import PastRun
from ivme_train.data.portable import Prepared, is_prepared, prepared_source
from ivme_train.data.prepare import prepare
from ivme_train.data.split.record import HeldOutRecord
from ivme_train.data.texts import Texts
from ivme_train.data.tokenize.loading import load_tokenizer
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import absolute_pattern, user_path
from ivme_train.runs.folder import RunFolder

if TYPE_CHECKING:
    from ivme_train.hf.pretrained import Pretrained


@dataclass(frozen=True)
class TokenCounts:
    """The number of training tokens in each source, and of validation tokens in all of them."""

    train: dict[str, int]
    validation: int

    @classmethod
    def of(cls, data: Dataset) -> TokenCounts:
        """Return the exact counts of prepared data."""
        return cls(data.train_tokens, data.facts.val_tokens)


class Sources:
    """Opens inputs on demand, and remembers them.

    A sweep hands one `Sources` to all its jobs. They then learn from the same content, whatever
    happens to the files meanwhile. `siblings` are the jobs that earlier commands left in the sweep.
    A new job on the same text takes their held-out text and tokenizer, so that the scores compare.
    """

    most_bytes_to_read: int | None = None  # of a source, in search of its longest conversation

    def __init__(self, siblings: Sequence[RunFolder] = ()) -> None:
        self._siblings = siblings
        self._parents: dict[str, Pretrained] = {}
        self._tokenizers: dict[str, Tokenizer] = {}
        self._sizes: dict[DataConfig, dict[str, TextSize]] = {}
        self._longest: dict[tuple[DataConfig, Tokenizer], int] = {}
        self._datasets: dict[Hashable, Dataset] = {}

    def parent(self, name: str, listener: Listener, sha256: str | None = None) -> Pretrained:
        """Open the model that init_from names.

        With `sha256`, a run that has been trained further gives the weights that had that hash.
        """
        from ivme_train.hf.pretrained import open_pretrained

        if name not in self._parents:
            self._parents[name] = open_pretrained(name, listener, sha256)
        return self._parents[name]

    def opened_parent(self, name: str | None) -> Pretrained | None:
        """Return the parent of this name if it is open already."""
        return self._parents.get(name) if name else None

    def tokenizer(self, name: str) -> Tokenizer:
        """Open the tokenizer that tokenizer.name names, which may be a prepared folder's."""
        if name not in self._tokenizers:
            if name != "bytes" and is_prepared(Path(name)):
                self._tokenizers[name] = Prepared(Path(name)).tokenizer
            else:
                self._tokenizers[name] = load_tokenizer(name)
        return self._tokenizers[name]

    def text_sizes(self, config: DataConfig, listener: Listener) -> dict[str, TextSize]:
        """Return the size of each source, which needs no tokenizer."""
        key = _reading_settings(config)
        if key not in self._sizes:
            self._sizes[key] = self.measure(config, listener)
        return self._sizes[key]

    def measure(self, config: DataConfig, listener: Listener) -> dict[str, TextSize]:
        """Read each source for its exact size."""
        return measure_sources(config, listener)

    def longest_conversation(self, config: DataConfig, tokenizer: Tokenizer) -> int:
        """Return the tokens of one source's longest conversation, as its template renders it."""
        if (config, tokenizer) not in self._longest:
            tokens = longest_conversation(config, tokenizer, self.most_bytes_to_read)
            self._longest[config, tokenizer] = tokens
        return self._longest[config, tokenizer]

    def token_counts(
        self,
        config: Config,
        tokenizer: Tokenizer | None,
        listener: Listener,
        held_out: HeldOutRecord | None = None,
    ) -> TokenCounts:
        """Count the tokens of the config's text, which is tokenized for that."""
        return TokenCounts.of(self.dataset(config, tokenizer, listener, held_out))

    def dataset(
        self,
        config: Config,
        tokenizer: Tokenizer | None,
        listener: Listener,
        held_out: HeldOutRecord | None = None,
        reading: bool = False,
    ) -> Dataset:
        """Return the config's tokens. Without a `tokenizer`, one is trained on the text.

        `held_out` is the record of a run that has begun, whose split is then followed.
        `reading` says that the tokens are about to be read, so damaged files are made again.
        """
        vocab_size, seq_len = config.model.vocab_size, config.sequence_length
        key = (
            _reading_settings(config.data),
            config.tokenizer,
            vocab_size,
            seq_len,
            config.init_from,
        )
        asked = key, tokenizer, held_out
        known = self._datasets.get(asked)
        if known and (not reading or known.is_intact()):
            return known
        if held_out is None:
            held_out, siblings_tokenizer = self._from_siblings(config, listener)
            tokenizer = siblings_tokenizer or tokenizer
        texts = Texts(config.data, listener, held_out, lambda: _ancestors(config, listener))
        data = prepare(texts, config.tokenizer, vocab_size, seq_len, listener, tokenizer)
        if known and known.facts != data.facts:
            raise InputError("The text has changed since this command began. Restore it.")
        self._datasets[asked] = data
        self._datasets[key, data.tokenizer, None] = data
        self._datasets[key, data.tokenizer, data.held_out] = data
        return data

    def _from_siblings(
        self, config: Config, listener: Listener
    ) -> tuple[HeldOutRecord | None, Tokenizer | None]:
        """Return the held-out record and the tokenizer of siblings that asked for the same ones."""
        found = None
        for folder, spec in self._sibling_specs:
            same_tokenizer = _tokenizer_settings(spec) == _tokenizer_settings(config)
            if _splits_same_text(spec, config) and (same_tokenizer or not found):
                record = folder.held_out(config.data, listener)
                if record and same_tokenizer:
                    return record, folder.read_tokenizer(record.tokenizer_sha256)
                found = found or record
        return found, None

    @functools.cached_property
    def _sibling_specs(self) -> list[tuple[RunFolder, Config]]:
        specs = [(folder, folder.saved_spec()) for folder in self._siblings]
        return [(folder, spec) for folder, spec in specs if spec]


def _ancestors(config: Config, listener: Listener) -> list[PastRun]:
    """Return the runs of ours that the parent has been through."""
    if not config.init_from:
        return []
    from ivme_train.runs.lineage import lineage  # which imports torch

    return lineage(config.init_from, listener)


def _splits_same_text(one: Config, other: Config) -> bool:
    """Return whether two configs name the same files, and read and split them alike."""
    changed = differences(one, other, Role.DEFINES, Role.LOCATION)
    ignored = ("data.shift_windows", "data.prefer_conversations")
    return not any(key.startswith("data.") and key not in ignored for key in changed)


def _tokenizer_settings(config: Config) -> Hashable:
    """Return the settings that decide which tokenizer a text gets."""
    return config.tokenizer, config.model.vocab_size, config.init_from


def _reading_settings(config: DataConfig) -> DataConfig:
    """Return the config without the settings that only say how batches are drawn."""
    sources = {
        name: dataclasses.replace(source, weight=None, decay_weight=None)
        for name, source in config.sources.items()
    }
    return dataclasses.replace(config, shift_windows=False, sources=sources)


def locate_inputs(config: Config, saved: Config | None, listener: Listener) -> dict[str, Any]:
    """Return the settings that name the run's inputs, in a form that works from any folder.

    A prepared folder gives its sources and its tokenizer, and a download gets a limit.
    """
    data = _with_prepared_sources(config.data.with_paths(absolute_pattern))
    data = _with_download_limits(data, config, saved)
    tasks = config.watch.tasks and tuple(map(_absolute_if_local, config.watch.tasks))
    tokenizer_name = config.tokenizer.name and _absolute_if_local(config.tokenizer.name)
    choices: dict[str, Any] = {
        "data": data,
        "init_from": config.init_from and _absolute_if_local(config.init_from),
        "tokenizer": dataclasses.replace(config.tokenizer, name=tokenizer_name),
        "watch": dataclasses.replace(config.watch, tasks=tasks),
    }
    found = [source for source in map(prepared_source, data.parts().values()) if source]
    if not found:
        return choices
    prepared, _ = found[0]
    choices["seq_len"] = config.seq_len or prepared.seq_len
    if config.init_from:
        return choices
    if saved:  # the run has its own copy, so the prepared folder may have moved
        return choices | {"tokenizer": saved.tokenizer}
    listener.notice(f"The tokenizer is the prepared one, of {prepared.tokenizer.size:,} tokens.")
    return choices | {"tokenizer": dataclasses.replace(config.tokenizer, name=str(prepared.folder))}


def _absolute_if_local(name: str) -> str:
    """Return the absolute path of a file or folder. Any other name, such as a Hub's, stays."""
    if name != "bytes" and user_path(name).exists():
        return str(user_path(name))
    return name


def _with_prepared_sources(data: DataConfig) -> DataConfig:
    """Replace a data.path that names a prepared folder with the sources in that folder."""
    if not data.path or len(data.path) > 1:
        return data
    folder = Path(data.path[0])
    if not is_prepared(folder):
        return data
    if data.val_path:
        raise InputError(f"{folder} has its own validation text. Leave out data.val_path.")
    return Prepared(folder).config(data)


def _with_download_limits(data: DataConfig, config: Config, saved: Config | None) -> DataConfig:
    """Limit each source on the Hub to the bytes that the run's length needs.

    A run keeps the limits that it began with, so a longer one goes on with the same text.
    """
    tokens = config.tokens
    if data.sources and config.steps:
        tokens = config.steps * config.step_tokens
    saved_parts = saved.data.parts() if saved else {}
    limits: dict[str, int | None] = {}
    for name, part in data.parts().items():
        if is_on_hub(part) and not part.max_bytes and part.format != "tokens":
            if name in saved_parts:
                limits[name] = saved_parts[name].max_bytes
            elif tokens:
                limits[name] = bytes_needed(data, name, tokens)
    sources = {
        name: dataclasses.replace(source, max_bytes=limits.get(name, source.max_bytes))
        for name, source in data.sources.items()
    }
    return dataclasses.replace(data, max_bytes=limits.get("", data.max_bytes), sources=sources)

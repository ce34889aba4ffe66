"""The text, tokenizers and parent models that runs learn from, each opened once.

A sweep hands one `Sources` to all its jobs. They then learn from the same content, whatever
happens to the files meanwhile.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING

from ivme_train.config.data import DataConfig
from ivme_train.config.run import Config
from ivme_train.data.dataset import Dataset
from ivme_train.data.estimate import bytes_needed, is_on_hub
from ivme_train.data.portable import Prepared, is_prepared, prepared_source
from ivme_train.data.prepare import prepare
from ivme_train.data.texts import Texts
from ivme_train.data.tokenize.loading import load_tokenizer
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener

if TYPE_CHECKING:
    from ivme_train.hf.pretrained import Pretrained


class Sources:
    def __init__(self) -> None:
        self._parents: dict[str, Pretrained] = {}
        self._tokenizers: dict[str, Tokenizer] = {}
        self._surveys: dict[DataConfig, tuple[int, bool, int]] = {}
        self._datasets: dict[Hashable, Dataset] = {}

    def parent(self, name: str, listener: Listener, sha256: str | None = None) -> Pretrained:
        """With `sha256`, a run that has been trained further gives the weights that it had."""
        from ivme_train.hf.pretrained import open_pretrained

        if name not in self._parents:
            self._parents[name] = open_pretrained(name, listener, sha256)
        return self._parents[name]

    def opened_parent(self, name: str | None) -> Pretrained | None:
        return self._parents.get(name or "")

    def tokenizer(self, name: str) -> Tokenizer:
        if name not in self._tokenizers:
            is_folder = name != "bytes" and is_prepared(Path(name))
            self._tokenizers[name] = (
                Prepared(Path(name)).tokenizer if is_folder else load_tokenizer(name)
            )
        return self._tokenizers[name]

    def text_bytes(self, config: DataConfig, listener: Listener) -> int:
        return self._survey(config, listener)[0]

    def has_chats(self, config: DataConfig, listener: Listener) -> bool:
        return self._survey(config, listener)[1]

    def longest_bytes(self, config: DataConfig, listener: Listener) -> int:
        """Of the longest document, or of the longest conversation as JSON."""
        return self._survey(config, listener)[2]

    def _survey(self, config: DataConfig, listener: Listener) -> tuple[int, bool, int]:
        if (key := _as_read(config)) not in self._surveys:
            texts = Texts(config, listener)
            self._surveys[key] = texts.bytes, texts.has_chats, texts.longest_bytes
        return self._surveys[key]

    def dataset(
        self, config: Config, tokenizer: Tokenizer | None, listener: Listener, reading: bool = False
    ) -> Dataset:
        """`reading` says that the tokens are about to be read, so their files must be intact."""
        sizes = config.model.vocab_size, config.sequence_length
        key = _as_read(config.data), config.tokenizer, sizes
        known = self._datasets.get((key, tokenizer))
        if known and (not reading or known.is_intact()):
            return known
        data = prepare(Texts(config.data, listener), config.tokenizer, *sizes, listener, tokenizer)
        if known and known.facts != data.facts:
            raise InputError("The text has changed since this command began. Restore it.")
        self._datasets[key, tokenizer] = self._datasets[key, data.tokenizer] = data
        return data


def settle_data(config: Config, saved: Config | None, listener: Listener) -> Config:
    """Takes the sources and tokenizer from a prepared folder, and sizes any downloads."""
    data = config.data
    if data.path and len(data.path) == 1 and is_prepared(folder := Path(data.path[0])):
        if data.val_path:
            raise InputError(f"{folder} has its own validation text. Leave out data.val_path.")
        data = Prepared(folder).config(data)
    config = Config.of(config, data=data)
    if data.version > 2:
        config = Config.of(config, data=_with_download_limits(config, saved))
    found = next(filter(None, map(prepared_source, data.parts().values())), None)
    if not found:
        return config
    prepared = found[0]
    config = Config.of(config, seq_len=config.seq_len or prepared.seq_len)
    if config.init_from:
        return config
    if saved:  # it has its own copy, so the folder may have moved
        return Config.of(config, tokenizer=saved.tokenizer)
    listener.notice(f"The tokenizer is the prepared one, of {prepared.tokenizer.size:,} tokens.")
    tokenizer = dataclasses.replace(config.tokenizer, name=str(prepared.folder))
    return Config.of(config, tokenizer=tokenizer)


def _with_download_limits(config: Config, saved: Config | None) -> DataConfig:
    """A run keeps the limits that it began with, so a longer one goes on with the same text."""
    data, tokens = config.data, config.tokens
    if data.sources and config.steps and not config.minutes:
        tokens = config.steps * config.step_tokens
    earlier, limits = saved.data.parts() if saved else {}, {}
    for name, part in data.parts().items():
        if is_on_hub(part) and not part.max_bytes and part.format != "tokens":
            if name in earlier:
                limits[name] = earlier[name].max_bytes
            elif tokens:
                limits[name] = bytes_needed(data, name, tokens)
    sources = {
        name: dataclasses.replace(source, max_bytes=limits.get(name, source.max_bytes))
        for name, source in data.sources.items()
    }
    return dataclasses.replace(data, max_bytes=limits.get("", data.max_bytes), sources=sources)


def _as_read(config: DataConfig) -> DataConfig:
    """Without the settings that only say how the tokens are drawn."""
    replace = dataclasses.replace
    sources = {n: replace(s, weight=None, decay_weight=None) for n, s in config.sources.items()}
    return replace(config, shift_windows=False, sources=sources)

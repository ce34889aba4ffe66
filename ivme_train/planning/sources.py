"""The text, tokenizers and parent models that runs learn from, each opened once.

A sweep hands one `Sources` to all its jobs. They then learn from the same content, whatever
happens to the files meanwhile.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import TYPE_CHECKING

from ivme_train.config.run import Config
from ivme_train.config.sections import DataConfig
from ivme_train.data.prepare import Dataset, prepare
from ivme_train.data.split import SplitText
from ivme_train.data.tokenizer import load_tokenizer, vocab_size
from ivme_train.errors import InputError
from ivme_train.events import Listener

if TYPE_CHECKING:
    from ivme_train.interop.pretrained import Pretrained


class Sources:
    def __init__(self) -> None:
        self._parents: dict[str, Pretrained] = {}
        self._tokenizers: dict[str, tuple[str, int]] = {}
        self._sizes: dict[DataConfig, int] = {}
        self._datasets: dict[Hashable, Dataset] = {}

    def parent(self, name: str, listener: Listener, sha256: str | None = None) -> Pretrained:
        """With `sha256`, a run that has been trained further gives the weights that it had."""
        from ivme_train.interop.pretrained import open_pretrained

        if name not in self._parents:
            self._parents[name] = open_pretrained(name, listener, sha256)
        return self._parents[name]

    def opened_parent(self, name: str | None) -> Pretrained | None:
        return self._parents.get(name or "")

    def tokenizer(self, name: str) -> tuple[str, int]:
        """Its JSON and its vocabulary's size."""
        if name not in self._tokenizers:
            tokenizer = load_tokenizer(name)
            self._tokenizers[name] = tokenizer.to_str(), vocab_size(tokenizer)
        return self._tokenizers[name]

    def text_bytes(self, config: DataConfig, listener: Listener) -> int:
        if config not in self._sizes:
            self._sizes[config] = SplitText(config, listener).readings[0].survey.bytes
        return self._sizes[config]

    def dataset(
        self, config: Config, tokenizer_json: str | None, listener: Listener, reading: bool = False
    ) -> Dataset:
        """`reading` says that the tokens are about to be read, so their files must be intact."""
        reading_keys = dataclasses.replace(config.data, shift_windows=False)
        key = reading_keys, config.tokenizer, config.model.vocab_size
        known = self._datasets.get((key, tokenizer_json))
        if known and (not reading or known.is_intact()):
            return known
        data = prepare(*key, listener, tokenizer_json)
        if known and known.facts != data.facts:
            raise InputError("The text has changed since this command began. Restore it.")
        self._datasets[key, tokenizer_json] = self._datasets[key, data.tokenizer_json] = data
        return data

"""The sources of a config, before they are tokenized."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ivme_train.config.data import DataConfig
from ivme_train.data.portable import prepared_source
from ivme_train.data.read import shards
from ivme_train.data.read.reader import Reader
from ivme_train.data.ready_tokens import ReadyTokens
from ivme_train.data.split.division import Inheritance
from ivme_train.data.split.record import HeldOutRecord
from ivme_train.data.split.validation import SplitText, listings, open_as_recorded
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener

if TYPE_CHECKING:
    from ivme_train.data.past_runs import PastRun


class Texts:
    """The sources of a config. Each is text, ready-made tokens or part of a prepared folder."""

    def __init__(
        self,
        config: DataConfig,
        listener: Listener,
        held_out: HeldOutRecord | None = None,
        ancestors: Callable[[], Sequence[PastRun]] = tuple,
    ) -> None:
        """A source whose text `held_out` knows is split as that record says.

        `ancestors` gives the runs that the model has been through. It is called only if needed.
        """
        self.config = config
        self.parts = config.parts()
        self.held_out = held_out
        self.ancestors = functools.cache(ancestors)
        self._listener = listener
        self.prepared = {
            name: found for name, part in self.parts.items() if (found := prepared_source(part))
        }
        self.named_paths = {
            path
            for part in self.parts.values()
            for path in (*(part.path or ()), *(part.val_path or ()))
        }

    @functools.cached_property
    def split(self) -> dict[str, SplitText]:
        """Return the sources that are text, which are read when this is first asked for."""
        texts = {}
        for name, part in sorted(self.parts.items()):
            with in_source(name):
                if part.format != "tokens" and name not in self.prepared:
                    texts[name] = SplitText(
                        part, self._listener, self.named_paths, self.held_out, self.inheritance
                    )
        # Text that joins a run must not bring the run's validation text into training.
        val_texts = [
            own.text.val_text(own.passages, own.recorded) for own in texts.values() if own.recorded
        ]
        for text in texts.values():
            is_new = not text.recorded or text.recorded.text_sha256 != text.sha256
            if val_texts and is_new:
                text.hold_out_copies(val_texts, self._listener)
        return texts

    def inheritance(self) -> list[Inheritance]:
        """Return what each of the ancestors held out."""
        return [ancestor.inheritance for ancestor in self.ancestors()]

    @property
    def has_chats(self) -> bool:
        """Return whether any source holds conversations."""
        entries = (folder.entry(name) for folder, name in self.prepared.values())
        has_prepared_chats = any("val_stored" in entry["facts"] for entry in entries)
        return has_prepared_chats or any(text.is_chat for text in self.split.values())

    def ready_tokens(self, name: str, tokenizer: Tokenizer) -> ReadyTokens:
        """Return a source of ready-made tokens."""

        def open_source(reader: Reader) -> ReadyTokens:
            ready = ReadyTokens(self.shard_files(name, reader), self.parts[name], tokenizer)
            training, _ = listings(self.parts[name], Listener(), self.named_paths, reader)
            ready.notes += training.notes()
            return ready

        return open_as_recorded(open_source, self.held_out)

    def shard_files(self, name: str, reader: Reader | None = None) -> list[list[Path]]:
        """Return the training files and the validation files of a source of ready-made tokens."""
        if not self.parts[name].path:
            raise InputError("data.format=tokens needs data.path. Name the .bin files.")
        both = []
        for listing in listings(self.parts[name], self._listener, self.named_paths, reader):
            files = listing.files if listing else []
            fetched = (file.fetch() for file in files if shards.is_shard(file))
            # Megatron's index stands for the file of tokens beside it.
            paths = (p.with_suffix(".bin") if p.suffix == ".idx" else p for p in fetched)
            both.append(list(dict.fromkeys(paths)))
        return both


@contextlib.contextmanager
def in_source(name: str) -> Iterator[None]:
    """Make the advice in an InputError name this source's own keys."""
    try:
        yield
    except InputError as error:
        raise InputError(with_own_keys(str(error), name)) from error


def with_own_keys(message: str, source: str) -> str:
    """Return the message with data.sources.SOURCE.path in place of data.path, and so on."""
    if not source:
        return message
    for key in ("path", "val_path", "format", "text_field", "encoding", "separator", "max_bytes"):
        message = message.replace(f"data.{key}", f"data.sources.{source}.{key}")
    return message

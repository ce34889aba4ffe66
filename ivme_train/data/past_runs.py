"""What another run trained on: a fine-tune's parent, or a run beside it in `eval`."""

from __future__ import annotations

import functools
import itertools

from ivme_train.config.data import DataConfig
from ivme_train.data.dataset import Dataset, Source
from ivme_train.data.estimate import is_on_hub
from ivme_train.data.held_out_text import as_held_out_text, has_val_text, overlap_of
from ivme_train.data.prepare import Encoder, training_texts
from ivme_train.data.ready_tokens import tokens_as_text
from ivme_train.data.split.division import Divisible, Inheritance, find_passages, recorded_division
from ivme_train.data.split.overlap import HeldOutText, TrainingText
from ivme_train.data.split.record import HeldOutRecord, Passage
from ivme_train.data.split.validation import SourceText, listings, open_as_recorded, without
from ivme_train.data.texts import Texts
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError, IvmeError
from ivme_train.events import Listener
from ivme_train.files import checksum

USUAL_BYTES_OF_PARENTS_TEXT = 50_000


class PastRun:
    """A run whose training text is read again from where its config says.

    If the files there have changed, all they hold but its held-out passages counts as trained on.
    """

    def __init__(
        self,
        name: str,
        config: DataConfig,
        tokenizer: Tokenizer,
        held_out: HeldOutRecord | None,
        listener: Listener,
    ) -> None:
        self.name = name
        self.training: list[TrainingText] = []
        self.val_texts: dict[str, tuple[HeldOutText, bool]] = {}  # and whether each is chats
        self.is_at_hand = True  # whether all of its text was found unchanged
        self._held_out = held_out or HeldOutRecord("", ())
        self._passages = tuple(p for source in self._held_out.sources for p in source.passages)
        self._listener = listener
        try:
            texts = Texts(config, listener, held_out)
        except IvmeError:
            self.is_at_hand = False
            return
        for source in texts.parts:
            try:
                self._open(texts, source, tokenizer)
            except (IvmeError, OSError):
                self.is_at_hand = False

    @property
    def inheritance(self) -> Inheritance:
        """Return what a fine-tune of this run takes over from it."""
        return Inheritance(self._passages, self.is_at_hand)

    def warnings(self) -> list[str]:
        """Return a line if some of its training text could not be compared."""
        if self.is_at_hand:
            return []
        return [
            f"The text that {self.name} trained on has moved or changed, so the held-out text was "
            "compared only with what is there now."
        ]

    def _open(self, texts: Texts, name: str, tokenizer: Tokenizer) -> None:
        """Add a source's training text, and its validation text if that is still there."""
        part = texts.parts[name]
        if is_on_hub(part) and not listings(part, self._listener, ())[0].files[0].is_downloaded():
            raise InputError("A comparison is not worth a download.")
        if name in texts.prepared:
            folder, own_name = texts.prepared[name]
            source = folder.source(own_name, tokenizer, folder.seq_len or 0, self._listener)
        elif part.format == "tokens":
            ready = texts.ready_tokens(name, tokenizer)
            source = ready.split(self._held_out_of(ready))
        else:
            open_text = functools.partial(SourceText, part, self._listener, texts.named_paths)
            text = open_as_recorded(open_text, self._held_out)
            self.training.append(text.training_text(self._held_out_of(text)))
            passages, recorded = recorded_division(text, self._held_out, self._listener)
            if recorded:
                self.val_texts[name] = text.val_text(passages, recorded), text.is_chat
            return
        self.training.append(tokens_as_text(source, tokenizer))
        recorded = self._held_out.find(source.text_sha256)
        if recorded and has_val_text(source):
            whole, overlap = as_held_out_text(source, tokenizer), recorded.overlap or ()
            identity = checksum([whole.identity, overlap])
            clean = HeldOutText(identity, whole.size, lambda: without(whole.read(), overlap))
            self.val_texts[name] = clean, source.is_chat

    def _held_out_of(self, source: Divisible) -> tuple[Passage, ...]:
        if recorded := self._held_out.find(source.sha256):
            return recorded.passages
        self.is_at_hand = False
        return find_passages(source, self._passages, self._listener)


def parents_text(
    parent: PastRun, data: Dataset, texts: Texts, encoder: Encoder
) -> dict[str, Source]:
    """Return the parent's held-out text, without what its fine-tune on `data` trains on.

    It shows what the fine-tune forgets. A long one is thinned, so that scoring it costs little.
    """
    held_out = {name: text for name, (text, _) in parent.val_texts.items()}
    training = training_texts(data.sources, texts, data.tokenizer)
    overlap = overlap_of(held_out, training, encoder.listener)
    most_bytes = max(data.facts.val_bytes, USUAL_BYTES_OF_PARENTS_TEXT)
    step = max(1, round(sum(text.size for text in held_out.values()) / most_bytes))
    sources = {}
    for name, (text, is_chat) in parent.val_texts.items():
        pieces = itertools.islice(without(text.read(), overlap[name]), 0, None, step)
        identity = [text.identity, overlap[name], step]
        sources[name] = encoder.encode_val_text(identity, pieces, is_chat)
    return {name: source for name, source in sources.items() if source.facts.val_bytes}

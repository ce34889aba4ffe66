"""A tokenizer, together with the settings that say how it is used."""

from __future__ import annotations

import functools
import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, cast

import tokenizers
from tokenizers import processors

from ivme_train.config.checks import Flag, Section
from ivme_train.errors import InputError
from ivme_train.files import checksum

END_OF_TEXT = "<|endoftext|>"
END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
UNUSED_PREFIX = "<|unused_"  # Such tokens fill a vocabulary up to its size, and never occur.
NFC = {"type": "NFC"}
ANCHOR = "\0"  # No tokenizer merges this character with its neighbours.


@dataclass(frozen=True)
class TokenizerSettings(Section):
    """How a tokenizer is used. A run keeps this in a file, unless all of it is at the default."""

    begin: tuple[str, ...] = ()  # The tokens before each document.
    end: str | None = None  # The token after each. By default it is the first known of END_TOKENS.
    reads_special: Flag = False  # Whether special tokens in the text are encoded as themselves.
    # Whether we watch for text that it loses, and for a space that it adds where a document is cut.
    # A tokenizer that we trained does neither.
    is_checked: Flag = False
    chat_template: str | None = None
    named: dict[str, str] = field(default_factory=dict, hash=False)  # bos_token and its like.
    generation: dict[str, Any] = field(default_factory=dict, hash=False)  # generation_config.json


@dataclass(frozen=True)
class Tokenizer:
    """The text of a tokenizer.json with its settings. It is immutable, so it can be a cache key."""

    json: str
    settings: TokenizerSettings = field(default_factory=TokenizerSettings)
    # Whether text is brought to NFC first, for a model that was trained only on such text. It is no
    # part of the hash, because it changes none of the tokens of that text.
    composes: bool = False

    def with_settings(self, **changes: Any) -> Tokenizer:
        """Return a copy in which these settings are changed."""
        return replace(self, settings=replace(self.settings, **changes))

    def for_new_run(self) -> Tokenizer:
        """Return the tokenizer with `composes` written into the JSON that a run stores."""
        return Tokenizer(self.backend.to_str(), self.settings) if self.composes else self

    @functools.cached_property
    def normalizes_to_nfc(self) -> bool:
        """Whether the first thing that happens to a text is Unicode's NFC."""
        return _normalizers(json.loads(self.backend.to_str()))[:1] == [NFC]

    def definition_apart_from_nfc(self) -> dict[str, Any]:
        """Return the tokenizer.json in a form that is equal for all that encode NFC text alike."""
        saved = json.loads(self.backend.to_str())
        return dict(saved, normalizer=[step for step in _normalizers(saved) if step != NFC])

    @property
    def backend(self) -> tokenizers.Tokenizer:
        """The library's tokenizer, set up for documents. It is shared, so do not change it."""
        return _shared_backend(self, self.settings.reads_special)

    @property
    def prompt_backend(self) -> tokenizers.Tokenizer:
        """The library's tokenizer, set up for prompts."""
        return _shared_backend(self, self.prompts_have_markers)

    @property
    def prompts_have_markers(self) -> bool:
        """Whether special tokens in a prompt, such as a chat's role markers, count as such."""
        return self.settings.reads_special or bool(self.settings.chat_template)

    @functools.cached_property
    def sha256(self) -> str:
        """The hash of the tokenizer and its settings, which ignores the layout of the JSON."""
        content = json.loads(self.json)
        if self.settings == TokenizerSettings():
            return checksum(content)
        return checksum([content, asdict(self.settings)])

    @functools.cached_property
    def size(self) -> int:
        """The number of embeddings that a model needs: the highest id plus one."""
        return int(max(self.backend.get_vocab().values())) + 1

    @functools.cached_property
    def end_id(self) -> int:
        """The id that follows each document."""
        return cast(int, self.backend.token_to_id(_end_token(self.backend, self.settings)))

    @functools.cached_property
    def begin_ids(self) -> list[int]:
        """The ids that come before each document."""
        return [cast(int, self.backend.token_to_id(token)) for token in self.settings.begin]

    @property
    def stop_ids(self) -> list[int]:
        """The ids at which generating stops. The first one ends a chat model's reply."""
        listed = self.settings.generation.get("eos_token_id")
        named = self.backend.token_to_id(self.settings.named.get("eos_token", ""))
        ids = [*(listed if isinstance(listed, list) else [listed]), named, self.end_id]
        return list(dict.fromkeys(i for i in ids if isinstance(i, int)))

    @property
    def named_tokens(self) -> dict[str, str]:
        """The BOS, EOS and padding tokens for other tools. They default to the end token."""
        end = _end_token(self.backend, self.settings)
        begin = self.settings.begin[0] if self.settings.begin else end
        return {"bos_token": begin, "eos_token": end, "pad_token": end} | self.settings.named

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        """The text of each special token, by id."""
        added = self.backend.get_added_tokens_decoder().items()
        return {number: token.content for number, token in added if token.special}

    @functools.cached_property
    def anchor_ids(self) -> list[int]:
        """The ids of ANCHOR if the tokenizer puts a space before each text, and otherwise none.

        Text from the middle of a document is then encoded after ANCHOR, which takes that space.
        """
        if not self.settings.is_checked:
            return []
        alone, followed = self.plain_ids(ANCHOR), self.plain_ids(f"{ANCHOR}a")
        adds_space = alone + self.plain_ids("a") != followed
        stays_apart = followed[: len(alone)] == alone
        return alone if adds_space and stays_apart else []

    def plain_ids(self, text: str) -> list[int]:
        """Encode text without adding any token, and with special tokens read as plain text."""
        return list(_shared_backend(self, False).encode(text, add_special_tokens=False).ids)

    def new_backend(self, reads_special: bool) -> tokenizers.Tokenizer:
        """Return a new tokenizer of the library, which encodes text exactly as training does."""
        backend = parse_backend(_with_nfc(self.json) if self.composes else self.json)
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        end = _end_token(backend, self.settings)
        backend.add_special_tokens([end])
        backend.encode_special_tokens = not reads_special
        # What the tokenizer adds by itself must be what training added.
        begin = [(token, backend.token_to_id(token)) for token in self.settings.begin]
        if any(number is None for _, number in begin):
            raise InputError(f"not a valid tokenizer.json: it lacks {self.settings.begin}")
        if begin:
            backend.post_processor = processors.TemplateProcessing(
                [*self.settings.begin, "$A"], [*self.settings.begin, "$A", "$B:1"], begin
            )
        elif backend.num_special_tokens_to_add(False):
            backend.post_processor = None
        return backend


_shared_backend = functools.lru_cache(maxsize=8)(Tokenizer.new_backend)


def parse_backend(text: str) -> tokenizers.Tokenizer:
    """Return the library's tokenizer for the text of a tokenizer.json, as it stands."""
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"not a valid tokenizer.json: {error}") from error


def _normalizers(saved: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the steps of a tokenizer.json's normalizer."""
    normalizer = saved.get("normalizer")
    return list(normalizer.get("normalizers", [normalizer])) if normalizer else []


def _with_nfc(text: str) -> str:
    """Return a tokenizer.json whose normalizer begins with NFC."""
    saved = json.loads(text)
    steps = [NFC, *(step for step in _normalizers(saved) if step != NFC)]
    saved["normalizer"] = NFC if len(steps) == 1 else {"type": "Sequence", "normalizers": steps}
    return json.dumps(saved)


def _end_token(backend: tokenizers.Tokenizer, settings: TokenizerSettings) -> str:
    """Return the token that follows each document."""
    known = (token for token in END_TOKENS if backend.token_to_id(token) is not None)
    return settings.end or next(known, END_OF_TEXT)

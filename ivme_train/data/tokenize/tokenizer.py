"""A tokenizer together with what its maker's other files say about using it."""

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

SETTINGS_FILES = ("tokenizer_settings.json", "manners.json")  # older runs have the second name
END_OF_TEXT = "<|endoftext|>"
END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
UNUSED_PREFIX = "<|unused_"
ANCHOR = "\0"  # a character that no tokenizer merges with its neighbours


@dataclass(frozen=True)
class TokenizerSettings(Section):
    """A run keeps this in tokenizer_settings.json, unless all of it is at the default."""

    begin: tuple[str, ...] = ()  # the tokens before each document
    end: str | None = None  # the token after each; by default the first of END_TOKENS
    reads_special: Flag = False  # special tokens in the text are encoded as themselves
    is_checked: Flag = False  # for text that it loses, and for a space that it adds at a cut
    chat_template: str | None = None
    named: dict[str, str] = field(default_factory=dict, hash=False)  # bos_token and its like
    generation: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Tokenizer:
    json: str  # tokenizer.json
    settings: TokenizerSettings = field(default_factory=TokenizerSettings)

    def with_settings(self, **changes: Any) -> Tokenizer:
        return Tokenizer(self.json, replace(self.settings, **changes))

    @property
    def backend(self) -> tokenizers.Tokenizer:
        """For documents. It is shared, so leave it as it is."""
        return _shared(self, self.settings.reads_special)

    @property
    def prompt_backend(self) -> tokenizers.Tokenizer:
        """A chat model's prompts have role markers in them."""
        return _shared(self, self.prompts_have_markers)

    @property
    def prompts_have_markers(self) -> bool:
        return self.settings.reads_special or bool(self.settings.chat_template)

    @functools.cached_property
    def sha256(self) -> str:
        """Of the content, however the JSON is laid out."""
        content = json.loads(self.json)
        return checksum(
            content if self.settings == TokenizerSettings() else [content, asdict(self.settings)]
        )

    @functools.cached_property
    def size(self) -> int:
        return int(max(self.backend.get_vocab().values())) + 1

    @functools.cached_property
    def end_id(self) -> int:
        return cast(int, self.backend.token_to_id(_end_token(self.backend, self.settings)))

    @functools.cached_property
    def begin_ids(self) -> list[int]:
        return [cast(int, self.backend.token_to_id(token)) for token in self.settings.begin]

    @property
    def stop_ids(self) -> list[int]:
        """Where generating ends. The first ends a chat model's reply."""
        listed = self.settings.generation.get("eos_token_id")
        named = self.backend.token_to_id(self.settings.named.get("eos_token", ""))
        ids = [*(listed if isinstance(listed, list) else [listed]), named, self.end_id]
        return list(dict.fromkeys(i for i in ids if isinstance(i, int)))

    @property
    def named_tokens(self) -> dict[str, str]:
        """As other tools know them. The end token stands in for those that the maker left out."""
        end = _end_token(self.backend, self.settings)
        begin = self.settings.begin[0] if self.settings.begin else end
        return {"bos_token": begin, "eos_token": end, "pad_token": end} | self.settings.named

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self.backend.get_added_tokens_decoder().items()
        return {number: token.content for number, token in added if token.special}

    @functools.cached_property
    def anchor_ids(self) -> list[int]:
        """Empty unless the tokenizer puts a space before each text.

        Text from the middle of a document is then encoded after ANCHOR, which takes that space.
        """
        if not self.settings.is_checked:
            return []
        one, two = self.plain_ids(ANCHOR), self.plain_ids(f"{ANCHOR}a")
        return one if one + self.plain_ids("a") != two and two[: len(one)] == one else []

    def plain_ids(self, text: str) -> list[int]:
        """Nothing is added, and special tokens stay text."""
        return list(_shared(self, False).encode(text, add_special_tokens=False).ids)

    def new_backend(self, reads_special: bool) -> tokenizers.Tokenizer:
        try:
            backend = tokenizers.Tokenizer.from_str(self.json)
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"not a valid tokenizer.json: {error}") from error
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


_shared = functools.lru_cache(maxsize=8)(Tokenizer.new_backend)


def _end_token(backend: tokenizers.Tokenizer, settings: TokenizerSettings) -> str:
    known = (token for token in END_TOKENS if backend.token_to_id(token) is not None)
    return settings.end or next(known, END_OF_TEXT)

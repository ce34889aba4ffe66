"""A tokenizer together with what its maker's other files say about using it."""

from __future__ import annotations

import functools
import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, cast

from tokenizers import Tokenizer, processors

from ivme_train.config.checks import Flag, Section
from ivme_train.errors import InputError
from ivme_train.files import checksum

END_OF_TEXT = "<|endoftext|>"
END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
UNUSED_PREFIX = "<|unused_"
ANCHOR = "\0"  # a character that no tokenizer merges with its neighbours


@dataclass(frozen=True)
class Manners(Section):
    """A run keeps this in manners.json, unless all of it is at the default."""

    begin: tuple[str, ...] = ()  # the tokens before each document
    end: str | None = None  # the token after each; by default the first of END_TOKENS
    reads_special: Flag = False  # special tokens in the text are encoded as themselves
    is_checked: Flag = False  # for text that it loses, and for a space that it adds at a cut
    chat_template: str | None = None
    named: dict[str, str] = field(default_factory=dict, hash=False)  # bos_token and its like
    generation: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Codec:
    json: str  # tokenizer.json
    manners: Manners = field(default_factory=Manners)

    def with_manners(self, **changes: Any) -> Codec:
        return Codec(self.json, replace(self.manners, **changes))

    @property
    def tokenizer(self) -> Tokenizer:
        """For documents. It is shared, so leave it as it is."""
        return _shared(self, self.manners.reads_special)

    @property
    def prompt_tokenizer(self) -> Tokenizer:
        """A chat model's prompts have role markers in them."""
        return _shared(self, self.prompts_have_markers)

    @property
    def prompts_have_markers(self) -> bool:
        return self.manners.reads_special or bool(self.manners.chat_template)

    @functools.cached_property
    def sha256(self) -> str:
        """Of the content, however the JSON is laid out."""
        content = json.loads(self.json)
        return checksum(content if self.manners == Manners() else [content, asdict(self.manners)])

    @functools.cached_property
    def size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1

    @functools.cached_property
    def end_id(self) -> int:
        return cast(int, self.tokenizer.token_to_id(_end_token(self.tokenizer, self.manners)))

    @functools.cached_property
    def begin_ids(self) -> list[int]:
        return [cast(int, self.tokenizer.token_to_id(token)) for token in self.manners.begin]

    @property
    def stop_ids(self) -> list[int]:
        """Where generating ends."""
        listed = self.manners.generation.get("eos_token_id")
        named = self.tokenizer.token_to_id(self.manners.named.get("eos_token", ""))
        ids = [named, *(listed if isinstance(listed, list) else [listed]), self.end_id]
        return list(dict.fromkeys(i for i in ids if isinstance(i, int)))

    @property
    def named_tokens(self) -> dict[str, str]:
        """As other tools know them. The end token stands in for those that the maker left out."""
        end = _end_token(self.tokenizer, self.manners)
        begin = self.manners.begin[0] if self.manners.begin else end
        return {"bos_token": begin, "eos_token": end, "pad_token": end} | self.manners.named

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self.tokenizer.get_added_tokens_decoder().items()
        return {number: token.content for number, token in added if token.special}

    @functools.cached_property
    def anchor_ids(self) -> list[int]:
        """Empty unless the tokenizer puts a space before each text.

        Text from the middle of a document is then encoded after ANCHOR, which takes that space.
        """
        if not self.manners.is_checked:
            return []
        one, two = self.plain_ids(ANCHOR), self.plain_ids(f"{ANCHOR}a")
        return one if one + self.plain_ids("a") != two and two[: len(one)] == one else []

    def plain_ids(self, text: str) -> list[int]:
        """Nothing is added, and special tokens stay text."""
        return list(_shared(self, False).encode(text, add_special_tokens=False).ids)

    def new_tokenizer(self, reads_special: bool) -> Tokenizer:
        try:
            tokenizer = Tokenizer.from_str(self.json)
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"not a valid tokenizer.json: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        end = _end_token(tokenizer, self.manners)
        tokenizer.add_special_tokens([end])
        tokenizer.encode_special_tokens = not reads_special
        # What the tokenizer adds by itself must be what training added.
        begin = [(token, tokenizer.token_to_id(token)) for token in self.manners.begin]
        if any(number is None for _, number in begin):
            raise InputError(f"not a valid tokenizer.json: it lacks {self.manners.begin}")
        if begin:
            tokenizer.post_processor = processors.TemplateProcessing(
                [*self.manners.begin, "$A"], [*self.manners.begin, "$A", "$B:1"], begin
            )
        elif tokenizer.num_special_tokens_to_add(False):
            tokenizer.post_processor = None
        return tokenizer


_shared = functools.lru_cache(maxsize=8)(Codec.new_tokenizer)


def _end_token(tokenizer: Tokenizer, manners: Manners) -> str:
    known = (token for token in END_TOKENS if tokenizer.token_to_id(token) is not None)
    return manners.end or next(known, END_OF_TEXT)

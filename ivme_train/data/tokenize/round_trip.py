"""Checks, as a text is tokenized, that its tokens still say what it said."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np
from tokenizers import pre_tokenizers

from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.text import command_line

# The share of the characters that may be lost. Some real vocabularies lack a few control bytes.
TOLERATED_LOSS = 1e-4


class RoundTrip:
    """Counts the characters that a tokenizer loses, and special tokens that stay plain text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._may_lose = tokenizer.settings.is_checked and not _is_byte_level(tokenizer)
        literal = () if tokenizer.settings.reads_special else tokenizer.special_tokens.values()
        self._special = re.compile("|".join(map(re.escape, literal)) or "(?!)")
        self._chars = 0
        self._lost = Counter[str]()
        self._literal = Counter[str]()

    def see(self, texts: list[str], ids: Iterable[Iterable[int]]) -> None:
        """Compare texts with what their ids decode to."""
        self._chars += sum(map(len, texts))
        self._literal.update(self._special.findall("\0".join(texts)))
        if self._may_lose:
            lists = [np.asarray(own).tolist() for own in ids]
            decoded = self._tokenizer.backend.decode_batch(lists, skip_special_tokens=False)
            for text, back in zip(texts, decoded, strict=True):
                if self._tokenizer.normalizes_to_nfc:  # That spells the same text another way.
                    text = unicodedata.normalize("NFC", text)
                if text != back:
                    self._lost += Counter(text.strip()) - Counter(back)

    def lost(self) -> list[str]:
        """Return a warning if a little text was lost, and raise if more was.

        A model would score better for not having to predict that text.
        """
        if lost := self._lost.total():
            commonest = " ".join(repr(character) for character, _ in self._lost.most_common(8))
            finding = f"The tokenizer loses {lost:,} of {self._chars:,} characters: {commonest}."
            if lost > TOLERATED_LOSS * self._chars:
                raise InputError(
                    f"{finding} Its scores would flatter it. Use a byte-level tokenizer, or leave "
                    "out tokenizer.name to train one."
                )
            return [finding]
        return []

    def warnings(self) -> list[str]:
        """Return the warning of `lost`, and one for each common special token in the text."""
        warnings = self.lost()
        for token, count in self._literal.most_common(3):
            fix = "To make it one token, add data.special_tokens=true."
            if self._tokenizer.backend.token_to_id(token) == self._tokenizer.end_id:
                fix = f"If it ends documents, add {command_line(f'data.separator={token}')}. {fix}"
            warnings.append(f"The text has {token} {count:,} times, read as plain text. {fix}")
        return warnings


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    """Return whether the tokenizer is a plain byte-level BPE, which can lose nothing."""
    saved = tokenizer.definition_apart_from_nfc()
    pre_tokenizer = saved["pre_tokenizer"] or {}
    *splits, last = pre_tokenizer.get("pretokenizers") or [pre_tokenizer]
    return (
        last.get("type") == (saved["decoder"] or {}).get("type") == "ByteLevel"
        and all(split.get("behavior") == "Isolated" for split in splits)
        and not saved["normalizer"]
        and saved["model"]["type"] == "BPE"
        and not any(token["lstrip"] or token["rstrip"] for token in saved["added_tokens"])
        and saved["model"]["vocab"].keys() >= set(pre_tokenizers.ByteLevel.alphabet())
    )

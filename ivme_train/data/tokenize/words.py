"""Encodes text a word at a time, and remembers each word's tokens.

Most of a text is words that came before. The library splits and merges each of them again, which
takes several times as long as looking it up here.
"""

from __future__ import annotations

import string
from array import array
from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from ivme_train.data.tokenize.loading import SINGLE_DIGIT_PATTERNS, WORD_PATTERNS
from ivme_train.data.tokenize.tokenizer import Tokenizer

# A word ends before a space that follows no white space, and before one of ENDS after a letter.
ENDS = b"\r\n,.;:()"
_LAST_BYTES_OF_SPACES = [chr(code).encode()[-1] for code in range(0x3001) if chr(code).isspace()]
_IS_BETWEEN_WORDS = np.zeros((256, 256), bool)  # by the byte after a place, and the one before it
_IS_BETWEEN_WORDS[ord(" ")] = True
_IS_BETWEEN_WORDS[ord(" "), _LAST_BYTES_OF_SPACES] = False
_IS_BETWEEN_WORDS[np.ix_(list(ENDS), list(string.ascii_letters.encode()))] = True

# Two numbers hold a word of up to 16 bytes. These keep that many bytes of a number.
_MASKS = np.array([256**count - 1 for count in range(9)], np.uint64)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # spreads a number's bits, as in Fibonacci hashing

MOST_WORDS = 2**18  # that are remembered, after which they are forgotten together
LONGEST_WORD = 48  # bytes; a longer one seldom comes again

Ids = NDArray[np.uint32]
Places = NDArray[np.intp]


class WordEncoder(dict[bytes, bytearray]):
    """Gives the ids that the library gives, without adding any. It maps words to their ids."""

    def __init__(self, tokenizer: Tokenizer, worker: Executor) -> None:
        """`worker` is one thread, in which the library encodes on all cores."""
        self._backend = tokenizer.backend
        self._by_word = keeps_words_apart(tokenizer)
        self._worker = worker
        self._new: dict[bytes, bytearray] = {}

    def start(self, texts: list[str]) -> Callable[[], list[Ids]]:
        """Start to encode these texts. Return a function that waits for each one's ids."""
        if len(self) > MOST_WORDS:
            self.clear()
        contents = [text.encode() for text in texts]
        content = b"".join(contents)
        text_edges = np.cumsum([0, *map(len, contents)])
        is_edge = _word_edges(content) if self._by_word else np.zeros(len(content) + 1, bool)
        is_edge[text_edges] = True
        edges = np.flatnonzero(is_edge)
        distinct, kinds = _distinct_words(content, edges)
        spans = zip(edges[distinct].tolist(), edges[distinct + 1].tolist(), strict=True)
        places = [self[content[start:stop]] for start, stop in spans]
        filled = self._worker.submit(self._fill, self._new)
        self._new = {}

        def result() -> list[Ids]:
            filled.result()
            ids, token_edges = _joined(places, kinds)
            return np.split(ids, token_edges[np.searchsorted(edges, text_edges)])[1:-1]

        return result

    def __missing__(self, word: bytes) -> bytearray:
        """Return an empty place for a new word's ids, which the worker will fill."""
        place = self._new.setdefault(word, bytearray())
        if len(word) <= LONGEST_WORD:
            self[word] = place
        return place

    def _fill(self, places: dict[bytes, bytearray]) -> None:
        words = [word.decode() for word in places]
        encodings = self._backend.encode_batch_fast(words, add_special_tokens=False)
        for place, encoding in zip(places.values(), encodings, strict=True):
            place += array("I", encoding.ids)


def _word_edges(content: bytes) -> NDArray[np.bool_]:
    """Return whether a word ends before each byte, and False for both ends of the text."""
    pairs = np.ndarray(max(0, len(content) - 1), "<u2", content, strides=1)
    is_edge = np.zeros(len(content) + 1, bool)
    is_edge[1:-1] = _IS_BETWEEN_WORDS.take(pairs)
    return is_edge


def _distinct_words(content: bytes, edges: Places) -> tuple[Places, Places]:
    """Return the numbers of the words to look up, and for every word which of those it equals.

    Each word is compared with the last one that has its hash. So a long word, or one whose hash
    is taken, is only looked up more often.
    """
    starts, lengths = edges[:-1], np.diff(edges)
    numbers = np.ndarray(len(content) + 9, "<u8", content + bytes(16), strides=1)
    low = numbers[starts] & _MASKS[lengths.clip(max=8)]
    high = numbers[starts + 8] & _MASKS[(lengths - 8).clip(0, 8)]
    bits = len(starts).bit_length() + 1
    slots = ((low * _MULTIPLIER + high) * _MULTIPLIER >> np.uint64(64 - bits)).view(np.int64)
    own = np.arange(len(starts))
    last_with_hash = np.empty(2**bits, np.intp)
    last_with_hash[slots] = own
    other = last_with_hash[slots]
    is_same = (low[other] == low) & (high[other] == high) & (lengths[other] == lengths)
    other = np.where(is_same & (lengths <= 16), other, own)
    is_looked_up = other == own
    return np.flatnonzero(is_looked_up), (np.cumsum(is_looked_up) - 1)[other]


def _joined(parts: list[bytearray], order: Places) -> tuple[Ids, Places]:
    """Return the ids of the parts in this order, and where each begins and the last one ends."""
    ids = np.frombuffer(b"".join(parts), np.uint32)
    sizes = np.fromiter(map(len, parts), np.intp, len(parts)) // ids.itemsize
    starts = np.cumsum(sizes) - sizes
    edges = np.append(0, np.cumsum(sizes[order]))
    shifts = np.repeat(starts[order] - edges[:-1], sizes[order])
    return ids[shifts + np.arange(len(shifts))], edges


def keeps_words_apart(tokenizer: Tokenizer) -> bool:
    """Return whether a word's tokens are sure to be the same alone and in any text.

    That holds for GPT-2's way of splitting and for ours: none of their pieces crosses the end of a
    word, and none depends on what came before.
    """
    saved = tokenizer.definition_apart_from_nfc()
    pre_tokenizer = saved["pre_tokenizer"] or {}
    *splits, last = pre_tokenizer.get("pretokenizers") or [pre_tokenizer]
    if saved["normalizer"] or last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        return False
    for split in splits:
        if split["type"] != "Split" or split["behavior"] != "Isolated" or split["invert"]:
            return False
    for token in saved["added_tokens"]:
        has_several_words = _word_edges(token["content"].encode()).any()
        if has_several_words or token["lstrip"] or token["rstrip"] or token["single_word"]:
            return False
    patterns = tuple(split["pattern"].get("Regex") for split in splits)
    return patterns in (WORD_PATTERNS, SINGLE_DIGIT_PATTERNS) or (not splits and last["use_regex"])

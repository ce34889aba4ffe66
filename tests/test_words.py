"""Encoding by remembered words gives the ids of the library, for any text."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import prose
from hypothesis import example, given
from hypothesis import strategies as st

from ivme_train.data.tokenize import words
from ivme_train.data.tokenize.loading import SINGLE_DIGIT_PATTERNS, WORD_PATTERNS, train_bpe
from ivme_train.data.tokenize.tokenizer import Tokenizer

PARTS = [
    *" " * 6,
    *"\n\t\r\x1c\x85\xa0\u2003\u0301\0~.,('e\u4e00",
    "12",
    "s",
    "the",
    "<|endoftext|>",
]
WORKER = ThreadPoolExecutor(1)
TEXTS = st.lists(st.lists(st.sampled_from(PARTS), max_size=30).map("".join), max_size=4)


@functools.cache
def trained(patterns):
    """Its merges include every pair of parts that the patterns leave together."""
    pairs = [a + b for a in PARTS for b in PARTS]
    return train_bpe([prose(300), *pairs], 900, patterns=patterns)


def assert_equal_ids(encoder, tokenizer, texts):
    expected = [tokenizer.backend.encode(text, add_special_tokens=False).ids for text in texts]
    assert [ids.tolist() for ids in encoder.start(texts)()] == expected


@functools.cache
def encoder_of(tokenizer):
    return words.WordEncoder(tokenizer, WORKER)


@pytest.mark.parametrize("patterns", [(), WORD_PATTERNS, SINGLE_DIGIT_PATTERNS])
@pytest.mark.parametrize("other_settings", [False, True])
@given(texts=TEXTS)
@example(texts=["the \n  the\n the \xa0 s  ", "", " e \u0301e\u0301"])
def test_words_give_the_ids_of_the_whole_text(patterns, other_settings, texts):
    tokenizer = Tokenizer(trained(patterns).json, composes=other_settings)
    tokenizer = tokenizer.with_settings(reads_special=other_settings)
    assert words.keeps_words_apart(tokenizer)
    assert_equal_ids(encoder_of(tokenizer), tokenizer, texts)


def test_forgetting_and_long_words_change_nothing(monkeypatch):
    monkeypatch.setattr(words, "MOST_WORDS", 5)
    tokenizer = trained(WORD_PATTERNS)
    encoder = words.WordEncoder(tokenizer, WORKER)
    for count in (3, 50, 50):
        assert_equal_ids(encoder, tokenizer, [prose(count), f" {'e' * 99}" * 2, " e e"])
    alike = [f" {'the' * 5}{end}" for end in ("", "\0", "e", "s", "ee", "es")]
    assert_equal_ids(encoder, tokenizer, ["".join(alike), " e e\0 e\0\0"])
    assert len(encoder) < 60 and max(map(len, encoder)) <= words.LONGEST_WORD


@pytest.mark.parametrize("change", ["no_splitting", "prefix_space", "phrase", "normalizer"])
def test_a_tokenizer_whose_words_depend_on_each_other_gets_whole_texts(change):
    saved = json.loads(trained(()).json)
    if change == "no_splitting":
        saved = json.loads(train_bpe(["the the the"] * 9, 270, patterns=[".+"]).json)
    elif change == "prefix_space":
        saved["pre_tokenizer"]["add_prefix_space"] = True
    elif change == "phrase":
        phrase = {"id": 900, "content": "the the", "special": False}
        saved["added_tokens"].append(saved["added_tokens"][0] | phrase)
    else:
        saved["normalizer"] = {"type": "Strip", "strip_left": True, "strip_right": True}
    tokenizer = Tokenizer(json.dumps(saved))
    assert_equal_ids(words.WordEncoder(tokenizer, WORKER), tokenizer, ["the the the", "e\n the"])

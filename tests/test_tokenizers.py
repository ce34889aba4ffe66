"""A given tokenizer is used as its maker meant, everywhere, or is refused."""

import json
import random
import unicodedata
from pathlib import Path

import pytest
from helpers import config_of, data_of, prose, written
from hypothesis import given
from hypothesis import strategies as st
from test_export import TEXTS, llama_cpp_ids, needs_llama_cpp
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import ivme_train
from ivme_train.data.tokenize.loading import load_tokenizer, train_bpe
from ivme_train.inference import sampling


@pytest.fixture
def given_tokenizer(small):
    return [*(o for o in small if "vocab" not in o), "steps=4", "tokenizer.name=t/tokenizer.json"]


def llama_2_style(byte_fallback=True):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=byte_fallback))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=specials, show_progress=False)
    tokenizer.train_from_iterator(prose(300).split(), trainer)
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    parts = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*parts, decoders.Strip(" ", 1, 0)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    saved = json.loads(tokenizer.to_str())
    vocab = saved["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    written("t/tokenizer.json", json.dumps(saved | {"model": saved["model"] | {"dropout": 0.5}}))
    return Tokenizer.from_str(json.dumps(saved))


@needs_llama_cpp
def test_training_loading_and_both_exports_encode_as_the_maker_does(
    cli, given_tokenizer, monkeypatch
):
    from transformers import AutoTokenizer

    makers, text = llama_2_style(), prose(900)
    options = [*given_tokenizer, f"data.path={written('a.txt', text)}", "data.val_path=a.txt"]
    monkeypatch.setattr("ivme_train.data.split.survey.PIECE_CHARS", 100)
    assert data_of(config_of(*options)).tokens("train")[:].tolist() == [*makers.encode(text).ids, 2]
    cli(*options, "out=run")
    cli("export", "run", "--format", "hf", "--out", "hf")
    cli("export", "run", "--format", "gguf", "--out", "model.gguf")
    for text in TEXTS:
        expected = makers.encode(text).ids
        assert ivme_train.load("run")[1].encode(text).ids == expected == llama_cpp_ids(text)
        assert AutoTokenizer.from_pretrained("hf")(text).input_ids == expected

    prompts = []
    rest = makers.encode("the cat 🙂 sat").ids[2:]
    monkeypatch.setattr(sampling, "generate", lambda _, ids, *__: prompts.append(ids) or iter(rest))
    assert cli("sample", "run", "the").out == "the cat 🙂 sat\n" and prompts == [
        makers.encode("the").ids
    ]


def test_a_tokenizer_that_loses_text_is_refused(cli, given_tokenizer):
    llama_2_style(byte_fallback=False)
    path = written("a.txt", prose(300) + " 面包" * 99)
    assert "'面'" in cli(*given_tokenizer, f"data.path={path}", code=2).err
    saved = json.loads(train_bpe([], 257).json) | {"normalizer": {"type": "Lowercase"}}
    written("t/tokenizer.json", json.dumps(saved))
    assert "'İ'" in cli(*given_tokenizer, code=2).err


def test_special_tokens_in_the_text_are_pointed_out_and_can_be_kept(cli, given_tokenizer):
    written("t/tokenizer.json", train_bpe([], 258, ["<|note|>"]).json)
    options = [*given_tokenizer, f"data.path={written('a.txt', 'the cat <|note|> sat ' * 39)}"]
    assert "<|note|> 39 times" in cli("prepare", *options).err
    cli(*options, "data.special_tokens=true", "out=run")
    data = data_of(config_of(*options, "data.special_tokens=true"))
    assert sum((data.tokens(split)[:] == 1).sum() for split in ("train", "val")) == 39
    assert ivme_train.load("run")[1].encode("<|note|>").ids == [1]


def test_companion_files_name_the_begin_and_end_tokens():
    written("t/tokenizer.json", train_bpe([], 259, ["[go]", "[stop]"]).json)
    settings = {"bos_token": "[go]", "eos_token": {"content": "[stop]"}, "add_bos_token": True}
    Path("t/tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer("t")
    assert (tokenizer.begin_ids, tokenizer.end_id, tokenizer.backend.encode("a").ids[0]) == (
        [1],
        2,
        1,
    )


@given(st.sets(st.integers(0, 40), min_size=1, max_size=8), st.integers(0, 8))
def test_every_token_keeps_an_id_of_its_own_despite_gaps(ids, added):
    """The highest ids are those of added tokens, and the end token is missing."""
    tokens = {f"t{number}": number for number in sorted(ids)}
    vocab = dict(list(tokens.items())[: max(1, len(tokens) - added)])
    saved = json.loads(Tokenizer(models.BPE(vocab, [])).to_str())
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    saved["added_tokens"] = [
        flags | {"id": number, "content": t} for t, number in tokens.items() if t not in vocab
    ]
    tokenizer = load_tokenizer(written("gaps.json", json.dumps(saved)))
    assert {token: tokenizer.backend.token_to_id(token) for token in tokens} == tokens
    assert tokenizer.end_id == max(ids) + 1


MARKED_WORDS = ["किताबें", "பள்ளிக்கூடம்", "ที่นี่", "مَدْرَسَة", "שָׁלוֹם", "ẹ́kọ́"]


def test_a_trained_tokenizer_keeps_marks_with_their_letters_and_can_split_digits():
    words = [unicodedata.normalize("NFC", word) for word in [*MARKED_WORDS, "1984"]]
    path = written("a.txt", " ".join(words * 50))

    def counts(*overrides):
        backend = data_of(config_of(f"data.path={path}", *overrides)).backend
        return [len(backend.encode(f" {word}").ids) for word in words]

    assert counts() == [1] * 6 + [3]  # a space, 198 and 4
    assert counts("tokenizer.digits=true") == [1] * 6 + [5]


@needs_llama_cpp
@pytest.mark.parametrize("digits", [False, True])
def test_llama_cpp_splits_words_as_a_trained_tokenizer_does(cli, small, digits):
    parts = [*MARKED_WORDS, *"~<.'aZ  \n面の。", "'LL", "1984", "१२", "❤️", "\u200d"]
    text = unicodedata.normalize("NFC", "".join(random.Random(0).choices(parts, k=2000)))
    options = [f"data.path={written('a.txt', text)}", f"tokenizer.digits={digits}"]
    cli(*small, *options, "model.vocab_size=900", "steps=4", "out=run")
    cli("export", "run", "--format", "gguf", "--out", "model.gguf")
    assert llama_cpp_ids(text) == ivme_train.load("run")[1].encode(text).ids

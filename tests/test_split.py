"""The held-out text has the size that was asked for, comes from everywhere, and is unseen."""

import hashlib
import json
import random

import numpy as np
import pytest
from helpers import config_of, data_of, prose, written
from test_data import composed

from ivme_train.data.prepare import prepare
from ivme_train.data.split.record import HeldOutRecord
from ivme_train.data.split.validation import SplitText
from ivme_train.data.texts import Texts
from ivme_train.data.tokenize.loading import load_tokenizer
from ivme_train.data.tokenize.template import with_chatml
from ivme_train.events import Listener

SCRIPTS = {"latin": "abcdefghijklmnop    ", "chinese": "面包猫狗树下坐跑", "mixed": "aé面🙂b \n"}
LENGTHS = {
    "one file": lambda rng, size, done: size,
    "a few huge": lambda rng, size, done: size // 3,
    "tiny": lambda rng, size, done: rng.randint(5, 30),
    "sorted": lambda rng, size, done: 5 + int(done**0.5),
    "heavy tail": lambda rng, size, done: int(10 * rng.paretovariate(0.6)),
    "alternating": lambda rng, size, done: (8, 900)[done % 2],
}


def corpus(shape, script, size, seed):
    rng, letters = random.Random(seed), np.array([*SCRIPTS[script]])
    size = size * len(letters) // len(SCRIPTS[script].encode())
    text = np.random.default_rng(seed).choice(letters, size).view(f"<U{size}")[0]
    documents, done = [], 0
    while done < size:
        length = LENGTHS[shape](rng, size, len(documents) if shape == "alternating" else done)
        documents.append(f"<{text[done : done + length]}>")
        done += length
    return documents


def split(rows, *overrides):
    written("a.jsonl", "\n".join(map(json.dumps, rows)))
    text = SplitText(composed("data.path=a.jsonl", *overrides).data, Listener())
    return [(piece.text, for_val) for piece, for_val in text.pieces(int)]


def check(pieces, share, fewest_quarters):
    sizes = np.array([len(text.encode()) for text, _ in pieces])
    held_out = np.array([for_val for _, for_val in pieces])
    assert 1 / 1.5 < sizes[held_out].sum() / sizes.sum() / share < 1.5
    middles = (sizes.cumsum() - sizes / 2)[held_out] / sizes.sum()
    assert len(set((4 * middles).astype(int))) >= fewest_quarters


@pytest.mark.parametrize("shape", LENGTHS)
def test_the_split_keeps_its_promises(shape):
    rng = random.Random(shape)
    sizes = [3000, *(int(3000 * 130 ** rng.random()) for _ in range(3))]
    for seed, size in enumerate(sizes):
        share = rng.choice([0.02, 0.02, 0.1, 0.5])
        documents = corpus(shape, rng.choice([*SCRIPTS]), size, seed)
        pieces = split(documents, f"data.val_fraction={share}")
        # Every character is on exactly one side.
        assert "".join(text for text, _ in pieces) == "".join(documents)
        check(pieces, share, 3 if size * share > 4000 else 1)


@pytest.mark.parametrize(("shape", "size"), [("one file", 262_500), ("sorted", 3_000_000)])
def test_large_corpora_and_the_cap(shape, size):
    documents = corpus(shape, "latin", size, 0)
    check(split(documents, "data.val_max_bytes=30000"), min(0.02, 30_000 / size), 3)


def test_a_tiny_file_has_its_share_too():
    check(split([prose(500)]), 0.02, 1)


def test_conversations_stay_whole_and_have_their_share():
    rng = random.Random(0)
    lengths = [rng.choice([3000, *range(1, 200)]) for _ in range(900)]
    pieces = split({"instruction": f"{i}", "output": "a" * n} for i, n in enumerate(lengths))
    assert len(pieces) == 900
    check(pieces, 0.02, 3)


@pytest.mark.parametrize("length", [3_000, 400_000])
def test_one_long_conversation_does_not_take_the_split(length):
    rows = [{"instruction": f"Say {i}.", "output": prose(20, i)} for i in range(100)]
    pieces = split([*rows, {"instruction": "Go on.", "output": "on " * length}])
    held_out = [text for text, for_val in pieces if for_val]
    assert 1 <= len(held_out) <= 3 and max(map(len, held_out)) < 1000


def test_more_text_moves_little():
    documents = corpus("heavy tail", "latin", 330_000, 0) + corpus("one file", "latin", 300_000, 1)

    def held_out_words(rows):
        return {word for text, for_val in split(rows) if for_val for word in text.split()}

    before = {word for word in held_out_words(documents) if len(word) > 8}
    after = held_out_words(corpus("sorted", "latin", 30_000, 2) + documents)
    assert len(before & after) > 0.8 * len(before) > 100


def test_ready_made_tokens_are_held_out_from_all_over_with_their_copies():
    ids = np.random.default_rng(0).integers(1, 250, 100_000)
    written("shards/a.bin", ids.astype("<u2").tobytes())
    written("shards/b.bin", ids[777:].astype("<u2").tobytes())
    data = prepared("data.format=tokens", "data.path=shards").sources[""]
    train, val = (data.unfiltered.tokens(split)[:] for split in ("train", "val"))
    assert 1 / 1.5 < len(val) / len(train) / 0.02 < 1.5
    assert len({4 * passage.start // len(ids) for passage in data.passages}) >= 6
    assert sorted([*train, *val]) == sorted([*ids, *ids[777:]])
    train, val = (bytes(part.astype(np.uint8)) for part in (train, val))
    assert not any(val[start : start + 12] in train for start in range(0, len(val) - 12, 5))


def test_the_plan_says_how_much_is_held_out_and_when_that_is_too_little(cli):
    options = ["prepare", "tokenizer.name=bytes", "steps=1"]
    little = cli(*options, f"data.path={written('a.txt', prose(2000))}")
    assert "too little text for a reliable score" in little.err
    enough = cli(*options, f"data.path={written('b.txt', prose(30_000))}")
    held_out = data_of(config_of(*options[1:], "data.path=b.txt")).facts.val_bytes
    assert f"Held out: {held_out:,} bytes" in enough.out and not enough.err


def prepared(*overrides, held_out=None, tokenizer=None):
    config = config_of("tokenizer.name=bytes", *overrides)
    texts = Texts(config.data, Listener(), held_out)
    return prepare(texts, config.tokenizer, 257, 64, Listener(), tokenizer)


def val_ids(data):
    return [source.tokens("val")[:].tolist() for source in data.sources.values()]


KINDS = {
    "text": ["data.path=a.txt"],
    "chats": ["data.path=a.jsonl"],
    "tokens": ["data.path=a.bin", "data.format=tokens"],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_record_decides_the_split_whatever_the_rule_would_choose(kind):
    written("a.txt", prose(3000))
    rows = ({"instruction": f"Say {i}.", "output": f"It is {i}."} for i in range(200))
    written("a.jsonl", "\n".join(map(json.dumps, rows)))
    written("a.bin", np.random.default_rng(0).integers(1, 250, 5000).astype("<u2").tobytes())
    tokenizer = with_chatml(load_tokenizer("bytes"))
    first = prepared(*KINDS[kind], tokenizer=tokenizer)
    stored = json.dumps(first.held_out.to_json())
    assert "cat" not in stored and "Say" not in stored

    other = [*KINDS[kind], "data.val_fraction=0.3"]
    assert val_ids(prepared(*other, tokenizer=tokenizer)) != val_ids(first)
    record = HeldOutRecord.from_json(json.loads(stored))
    again = prepared(*other, held_out=record, tokenizer=first.tokenizer)
    assert val_ids(again) == val_ids(first) and again.held_out == record
    assert not any("bit for bit" in note for note in again.sources[""].notes)


def test_a_record_names_the_held_out_bytes_by_position_and_hash():
    text = prose(3000).encode()
    data = prepared(f"data.path={written('a.txt', text)}")
    (source,) = data.held_out.sources
    parts = [text[start:stop] for start, stop, *_ in source.passages]
    assert data.tokenizer.backend.decode(val_ids(data)[0]).encode() == b"".join(parts)
    hashes = [hashlib.blake2b(part, digest_size=8).hexdigest() for part in parts]
    assert [passage.hash for passage in source.passages] == hashes

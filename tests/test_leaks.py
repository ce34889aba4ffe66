"""No score is given on text that was trained on, whoever trained on it and however it was saved."""

import itertools
import json
import math
import random
import shutil
import textwrap
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import config_of, read_json, summary, written

from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.dataset import MaskedTokens
from ivme_train.data.prepare import prepare
from ivme_train.data.read.corpus import Piece
from ivme_train.data.split import overlap
from ivme_train.data.split.validation import without
from ivme_train.data.texts import Texts
from ivme_train.data.tokenize.chats import in_windows
from ivme_train.data.tokenize.loading import load_tokenizer
from ivme_train.data.tokenize.template import with_chatml
from ivme_train.data.yardstick import bigram_bits_per_byte
from ivme_train.events import Listener
from ivme_train.runs.folder import RunFolder

SURE_MATCH = 47  # letters


def words(count, seed):
    """Return text in which no eight words in a row ever come twice."""
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdeéfghij", k=rng.randint(2, 8))) for _ in range(count))


def lines(records):
    return "\n".join(map(json.dumps, records))


def prepared(*overrides, held_out=None, seq_len=64):
    config = config_of("tokenizer.name=bytes", *overrides)
    tokenizer = with_chatml(load_tokenizer("bytes"))
    texts = Texts(config.data, Listener(), held_out)
    return prepare(texts, config.tokenizer, 259, seq_len, Listener(), tokenizer)


def text_of(data, split):
    ids = [token for source in data.sources.values() for token in source.tokens(split)[:].tolist()]
    return data.tokenizer.backend.decode(ids)


def runs_of(text):
    letters = "".join(text.split())
    return {letters[start : start + SURE_MATCH] for start in range(len(letters) - SURE_MATCH)}


def plant_copies(rng, documents):
    """Write the documents, and copies of some as people come to have them."""
    written("a/original.jsonl", lines(documents))
    text = "\n".join(rng.sample(documents, len(documents) // 2 + 1))
    size = rng.randint(100, 900)
    copies = {
        "same.jsonl": lines(documents),
        "shifted.txt": words(rng.randint(1, 30), rng.random()) + text[rng.randint(0, 99) :],
        "wrapped.txt": textwrap.fill(text, 60),
        "headed.jsonl": lines(f"Chapter {n}. {own}" for n, own in enumerate(documents)),
        "records.jsonl": lines(text[start : start + size] for start in range(0, len(text), size)),
    }
    written("b/added.txt", words(rng.randint(500, 3000), rng.random()))
    for name in rng.sample(sorted(copies), rng.randint(1, 2)):
        written(f"{rng.choice('ab')}/{name}", copies[name])


@pytest.mark.parametrize("seed", range(16))
def test_no_scored_passage_is_in_the_training_text(seed):
    rng = random.Random(seed)
    length = rng.choice([12, 40, 300, 6000])
    plant_copies(rng, [words(length, rng.random()) for _ in range(6000 // length)])
    data = prepared(rng.choice(["data.path=[a,b]", "data.sources={a:{path:a},b:{path:b}}"]))

    scored, facts = text_of(data, "val"), data.facts
    assert not runs_of(scored) & runs_of(text_of(data, "train"))
    assert len(scored.encode()) == facts.val_bytes == facts.held_out_bytes - facts.overlap_bytes
    assert 1 / 1.5 < facts.held_out_bytes / facts.bytes / 0.02 < 1.5
    assert facts.val_bytes > 0.1 * facts.held_out_bytes


def test_a_copy_is_held_out_too_and_scored_once():
    text = words(9000, 0)
    written("books/a.txt", text)
    written("books/b.txt", f"A preface.\n{text}")
    data = prepared("data.path=books")
    assert data.facts.val_bytes * 2 == data.facts.held_out_bytes > 0


def test_short_records_and_conversations_are_known_by_their_whole_text():
    names = [f"name {number}" for number in range(300)]
    chats = [{"instruction": name, "output": "yes"} for name in names]
    for records, size in ((names, 8), (chats, 3)):
        written("train.jsonl", lines(records[:200]))
        written("val.jsonl", lines(records[190:]))
        source = prepared("data.path=train.jsonl", "data.val_path=val.jsonl").sources[""]
        assert source.facts.val_documents == 110 and source.clean.facts.val_documents == 100
        assert source.facts.overlap_bytes == 10 * size


def test_tokens_are_compared_by_their_text():
    seen, fresh = words(300, 0), words(100, 1)
    encode = load_tokenizer("bytes").plain_ids
    written("shards/train.bin", np.array(encode(f"{words(500, 2)} {seen}"), "<u2").tobytes())
    written("shards/val.bin", np.array(encode(f"{fresh} {seen}"), "<u2").tobytes())
    data = prepared("data.format=tokens", "data.path=shards")
    assert text_of(data, "val") == fresh


def test_a_reply_that_was_trained_on_is_left_out_whatever_the_question():
    replies = [words(30, number) for number in range(20)]
    written("train.jsonl", lines({"instruction": "Why?", "output": own} for own in replies[:15]))
    written("val.jsonl", lines({"instruction": "How?", "output": own} for own in replies[10:]))
    source = prepared("data.path=train.jsonl", "data.val_path=val.jsonl").sources[""]
    assert source.clean.facts.val_bytes == len("".join(replies[15:]).encode())


def test_an_edited_copy_is_left_out_with_its_edits():
    original = words(200, 0).split()
    edited = [word if number % 14 else "changed" for number, word in enumerate(original)]
    written("train.txt", " ".join(original))
    written("val.jsonl", lines([" ".join(edited), words(50, 1)]))
    source = prepared("data.path=train.txt", "data.val_path=val.jsonl").sources[""]
    assert source.clean.facts.val_bytes == len(words(50, 1).encode())


@pytest.mark.parametrize("seed", range(4))
def test_no_long_match_survives_in_any_patchwork_of_seen_and_new_text(seed):
    rng, seen = random.Random(seed), words(600, -1)
    training = [overlap.TrainingText("", 0, lambda: [Piece(seen, True)])]

    def patch():
        start = rng.randrange(len(seen))
        copied = seen[start : start + rng.choice([20, 45, 60, 300])]
        return rng.choice([copied, copied, "\n    ", "面包" * 9, words(rng.choice([1, 40]), start)])

    pieces = [Piece("".join(patch() for _ in range(rng.randint(1, 9))), True) for _ in range(150)]
    text = overlap.HeldOutText("", 0, lambda: pieces)
    kept = list(without(pieces, overlap.find_overlap({"": text}, training, [""])[""]))
    assert len(kept) > 30 and not runs_of(seen) & set().union(*(runs_of(p.text) for p in kept))


def test_long_matches_are_found_in_a_text_too_large_to_index_whole(monkeypatch):
    monkeypatch.setattr(overlap, "MOST_WINDOWS", 2000)
    seen = words(300, 1)
    written("train.txt", f"{words(2000, 2)} {seen} {words(2000, 3)}")
    written("val.txt", f"{words(1500, 4)} {seen} {words(1500, 5)}")
    facts = prepared("data.path=train.txt", "data.val_path=val.txt").facts
    assert facts.overlap_bytes == pytest.approx(len(seen.encode()), rel=0.1)


@pytest.mark.parametrize("kind", ["text", "chats"])
def test_more_text_keeps_the_held_out_passages_and_stays_clear_of_them(kind):
    def save(name, texts):
        records = texts if kind == "text" else [{"instruction": "?", "output": t} for t in texts]
        written(name, lines(records))

    old = [words(80 if kind == "text" else 20, number) for number in range(150)]
    save("books/old.jsonl", old)
    first = prepared("data.path=books")
    save("books/new.jsonl", [words(80, -1), *(text[9:] + " More." for text in old), *old[::2]])
    grown = prepared("data.path=books", held_out=first.held_out)

    assert grown.facts.train_tokens > 2 * first.facts.train_tokens
    assert grown.facts.val_digest == first.facts.val_digest
    assert sorted(text_of(grown, "val")) == sorted(text_of(first, "val"))
    assert not runs_of(text_of(first, "val").replace("user\n?", "<>")) & runs_of(
        text_of(grown, "train")
    )
    again = prepared("data.path=books", held_out=grown.held_out)
    assert again.facts == grown.facts and again.held_out == grown.held_out


@pytest.mark.parametrize(
    "joining", ["path:copy.txt", "path:copy.txt,val_path:val.txt", "path:copy.bin,format:tokens"]
)
def test_a_source_that_joins_a_run_never_trains_on_what_is_scored(joining):
    text, fresh = words(6000, 0), words(50, 1)
    first = prepared(f"data.path={written('a.txt', text)}")
    copy = text[: len(text) // 2] + words(9000, 2)
    written("copy.txt", copy)
    written("val.txt", fresh)
    written("copy.bin", np.array(first.tokenizer.plain_ids(copy), "<u2").tobytes())
    sources = f"data.sources={{main:{{path:a.txt}},new:{{{joining}}}}}"
    data = prepared(sources, held_out=first.held_out)

    assert not runs_of(text_of(data, "val")) & runs_of(text_of(data, "train"))
    main, new = (data.sources[name].facts for name in ("main", "new"))
    is_same_text = main.val_bytes == first.facts.val_bytes
    assert is_same_text == (main.val_digest == first.facts.val_digest) == ("tokens" not in joining)
    assert "val_path" not in joining or new.val_bytes == len(fresh.encode())
    assert prepared(sources, held_out=data.held_out).facts == data.facts


@pytest.fixture
def train(cli, small):
    options = [option for option in small if not option.startswith(("data.path", "model.vocab"))]

    def run(out, *overrides):
        return cli(*options, "tokenizer.name=bytes", "steps=4", *overrides, f"out={out}")

    return run


def finetune(cli, out, *overrides):
    common = ["recipe=finetune", "steps=2", "batch_size=2", "device=cpu", "threads=1"]
    return cli(*common, "compile=false", *overrides, f"out={out}")


def text_of_run(run, split):
    folder = RunFolder(Path(run).absolute())
    config = folder.spec().data
    texts = Texts(config, Listener(), folder.held_out(config, Listener()))
    data = prepare(texts, None, 257, 32, Listener(), folder.read_tokenizer(None))
    return text_of(data, split)


def test_eval_scores_only_what_no_run_in_the_table_trained_on(cli, train):
    written("books/a.txt", words(4000, 0))
    train("old", "data.path=books", "data.val_fraction=0.2")
    unseen = runs_of(text_of_run("old", "val"))
    written("books/b.txt", words(1000, 1))
    train("new", "data.path=books", "data.val_fraction=0.1")
    assert unseen & runs_of(text_of_run("new", "train"))

    shown = cli("eval", "old", "new", "--json")
    old, new = read_json(shown.out)
    assert 0 < old["bytes"] == new["bytes"] <= summary("new")["val_bytes"]
    assert old["bytes"] + old["overlap_bytes"] == summary("old")["val_bytes"]
    assert f"{old['overlap_bytes']:,} bytes" in shown.err

    named = read_json(cli("eval", "new", "--data", "books/b.txt", "--json").out)
    assert named["bytes"] == Path("books/b.txt").stat().st_size
    assert 0 < named["clean_bytes"] < 0.3 * named["bytes"] and named["clean_val_bpb"] > 0


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_fine_tune_validates_on_text_that_no_ancestor_trained_on(cli, train, is_moved):
    for seed, name in enumerate(["one", "two"]):
        written(f"books/{name}.txt", words(4000, seed))
    train("first", "data.path=books", "data.val_fraction=0.05")
    seen = runs_of(text_of_run("first", "train"))
    finetune(cli, "second", "init_from=first", f"data.path={written('other.txt', words(900, 2))}")
    shutil.copy("books/two.txt", "two.txt")
    if is_moved:
        shutil.rmtree("books")
    shown = finetune(cli, "third", "init_from=second", "data.path=two.txt")
    scored = runs_of(text_of_run("third", "val"))
    assert scored and not scored & seen and ("has moved" in shown.err) == is_moved


def test_without_clean_text_there_is_no_number(cli, train):
    written("a.txt", words(2000, 0))
    train("parent", "data.path=a.txt", f"data.val_path={written('val.txt', words(99, 1))}")
    assert "no validation score" in finetune(cli, "kid", "init_from=parent", "data.path=a.txt").err
    assert summary("kid")["status"] == "done" and summary("kid")["val_bpb"] is None
    shown = cli("eval", "kid", "--json")
    assert read_json(shown.out)["val_bpb"] is None and "no score" in shown.err


def test_a_summary_has_a_yardstick_a_clean_score_and_the_score_on_the_parents_text(cli, train):
    seen, fresh = words(2000, 0), words(60, 1)
    train("parent", f"data.path={written('a.txt', seen)}")
    val = written("val.jsonl", lines([seen[:400], fresh]))
    new = written("b.txt", words(500, 2))
    finetune(cli, "kid", "init_from=parent", f"data.path={new}", f"data.val_path={val}")
    kid = summary("kid")

    def score(*arguments):
        scores = read_json(cli("eval", *arguments, "--step", "last", "--json").out)
        return scores[-1] if isinstance(scores, list) else scores

    assert 3 < kid["bigram_val_bpb"] < 4  # Eleven letters and a space, nearly at random.
    clean = score("kid", "--data", written("fresh.txt", fresh))
    assert kid["clean_val_bpb"] == pytest.approx(clean["val_bpb"], rel=1e-5)
    expected = {"parent_val_bpb": summary("parent"), "val_bpb": score("parent", "kid")}
    assert kid["parent_text"] == pytest.approx(
        {key: scores["val_bpb"] for key, scores in expected.items()}, rel=1e-5
    )


@pytest.mark.parametrize("size", [2, 3, 8, 33])
def test_the_windows_of_a_long_conversation_score_each_reply_token_once(size):
    rng = np.random.default_rng(size)
    ids, loss_mask = np.arange(500), np.repeat(rng.random(50) < 0.4, 10)
    loss_mask[0] = False
    parts = list(in_windows(MaskedTokens(ids, loss_mask), size, []))
    assert np.concatenate([own[mask] for own, mask in parts]).tolist() == ids[loss_mask].tolist()
    for own, mask in parts:
        assert len(own) <= size and (np.diff(own) == 1).all()
        assert own[0] == 0 or mask.argmax() >= size // 2


def test_every_reply_of_a_long_conversation_is_trained_on_and_scored():
    def conversation(seed):
        roles = ["user", "assistant"] * 6
        return [{"role": role, "content": words(9, f"{seed} {n}")} for n, role in enumerate(roles)]

    replies = {}
    for split, seeds in (("train", range(3)), ("val", range(3, 5))):
        chats = [conversation(seed) for seed in seeds]
        written(f"{split}.jsonl", lines({"messages": chat} for chat in chats))
        replies[split] = "".join(turn["content"] for chat in chats for turn in chat[1::2]).encode()
    source = prepared("data.path=train.jsonl", "data.val_path=val.jsonl").sources[""]
    assert source.facts.val_bytes == len(replies["val"])
    assert source.loss_mask("train")[:].sum() == len(replies["train"]) + 3 * 6  # and the markers


def test_the_yardstick_is_a_kneser_ney_bigram_model():
    train, val = (written(f"{seed}.txt", words(400, seed) + "xyz"[seed:]) for seed in (2, 0))
    overrides = f"data.path={train}", f"data.val_path={val}"
    data = prepared(*overrides)
    train, val = (data.sources[""].tokens(split)[:].tolist() for split in ("train", "val"))
    pairs, size = Counter(itertools.pairwise(train)), data.tokenizer.size
    after = Counter(second for _, second in pairs)

    def probability(first, second):
        lower = (max(after[second] - 0.75, 0) + 0.75 * len(after) / size) / len(pairs)
        counts = [count for pair, count in pairs.items() if pair[0] == first]
        kept = max(pairs[first, second] - 0.75, 0)
        return (kept + 0.75 * len(counts) * lower) / sum(counts) if counts else lower

    assert sum(probability(val[0], token) for token in range(size)) == pytest.approx(1)
    contexts = [data.tokenizer.end_id, *val]
    bits = -sum(math.log2(probability(*pair)) for pair in zip(contexts, val, strict=False))
    mixture = Mixture(data, config_of(*overrides).data, 64, 1, 0, None)
    assert bigram_bits_per_byte(data, mixture) == pytest.approx(bits / data.facts.val_bytes)

"""`score`, `eval --stride` and the windows that both rest on."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import prose, read_json, written
from hypothesis import given
from hypothesis import strategies as st

import ivme_train
from ivme_train.training import scoring
from ivme_train.training.scoring import Row, windows

TEXTS = [prose(10 * (1 + seed % 4), seed)[: 9 + 17 * seed].strip() for seed in range(12)]


def lines(text):
    return [read_json(line) for line in text.splitlines()]


def plain_bits(model, ids, stride):
    """Token by token in float64. Each is predicted in the first window that holds it."""
    nats = 0
    for at in range(1, len(ids)):
        start = max(0, math.ceil((at - 32) / stride)) * stride
        nats -= model(torch.tensor([ids[start:at]]))[0, -1].log_softmax(-1)[ids[at]].item()
    return nats / math.log(2)


@given(st.lists(st.integers(0, 30), max_size=6), st.integers(1, 9), st.integers(1, 9))
def test_windows_score_each_token_once_with_the_promised_context(sizes, size, stride):
    stride, ids = min(size, stride), np.arange(1, 1 + sum(sizes))
    parts = [Row.of(part, True) for part in np.split(ids, np.cumsum(sizes)[:-1].astype(int))]
    rows = list(windows([Row.of([0], False), *parts], size, stride))
    assert [i for row in rows for i in row.ids[row.loss_mask]] == ids.tolist()
    for number, row in enumerate(rows):
        assert len(row.ids) <= size + 1
        assert (~row.loss_mask).sum() == (size + 1 - stride if number else 1)
        assert row.ids.tolist() == [number * stride + i for i in range(len(row.ids))]


@pytest.mark.parametrize("stride", [32, 7])
def test_scores_are_those_of_a_plain_loop(cli, trained, stride, monkeypatch):
    monkeypatch.setattr(scoring, "SORTED_TOKENS", 100)
    records = [{"id": f"\x1b{i}", "text": text} for i, text in enumerate(TEXTS)]
    records[3:3] = [{"text": ""}]
    written("a.jsonl", "\n".join(map(json.dumps, records)))
    shown = cli("score", trained, "a.jsonl", "--stride", stride).out
    scored, (model, tokenizer) = lines(shown), ivme_train.load(trained)
    empty = scored.pop(3)
    assert (empty["bytes"], empty["tokens"], empty["bpb"]) == (0, 0, None)
    assert empty["id"].endswith("a.jsonl, line 4") and "\x1b" not in shown
    for i, (text, line) in enumerate(zip(TEXTS, scored, strict=True)):
        ids, size = tokenizer.encode(text).ids, len(text.encode())
        bpb = pytest.approx(plain_bits(model.double(), [0, *ids], stride) / size, rel=1e-5)
        assert line == {"id": f"\x1b{i}", "bytes": size, "tokens": len(ids), "bpb": bpb}
    assert max(line["tokens"] for line in scored) > 32

    written("last.txt", text)
    scores = read_json(cli("eval", trained, "--data", "last.txt", "--stride", stride, "--json").out)
    assert scores["val_bpb"] == pytest.approx(plain_bits(model, [0, *ids, 0], stride) / size, 1e-5)


def test_every_format_gives_the_same_scores(cli, trained, monkeypatch):
    monkeypatch.setattr("ivme_train.inference.documents.READ_TOKENS", 13)
    tokenizer = ivme_train.load(trained)[1]
    np.save("a.npy", [i for text in TEXTS for i in [*tokenizer.encode(text).ids, 0]])
    written("a.json", json.dumps([{"body": text} for text in TEXTS]))
    written("a.txt", "\r\n---\r\n".join(TEXTS))
    first, *others = (
        [(line["bytes"], line["tokens"], round(line["bpb"], 4)) for line in lines(shown.out)]
        for shown in (
            cli("score", trained, "a.json", "--text-field", "body"),
            cli("score", trained, "a.txt", "--separator=---"),
            cli("score", trained, "a.npy", "--format", "tokens"),
        )
    )
    assert len(first) == len(TEXTS) and others == [first, first]


def test_only_the_replies_of_a_conversation_are_scored(cli, small, trained):
    rows = [{"instruction": f"say {i}", "output": "the cat"} for i in range(30)]
    written("chats.jsonl", "\n".join(map(json.dumps, rows)))
    cli(*small, "data.path=chats.jsonl", "steps=4", "out=run")
    each = lines(cli("score", "run", "chats.jsonl").out)
    whole = read_json(cli("eval", "run", "--data", "chats.jsonl", "--json").out)
    assert {line["bytes"] for line in each} == {len("the cat")}
    assert np.mean([line["bpb"] for line in each]) == pytest.approx(whole["val_bpb"], rel=1e-5)
    assert "no chat template" in cli("score", trained, "chats.jsonl", code=2).err


def test_the_output_file_is_whole_or_untouched(cli, trained):
    written("a.jsonl", '{"text": "the cat"}\n')
    assert cli("score", trained, "a.jsonl", "--out", "out.jsonl").out == ""
    before = Path("out.jsonl").read_text()
    assert before == cli("score", trained, "a.jsonl").out
    written("b.jsonl", '{"text": "the dog"}\n{"text": \n')
    assert "line 2" in cli("score", trained, "b.jsonl", "--out", "out.jsonl", code=2).err
    assert (
        "not a file of scores" in cli("score", trained, "a.jsonl", "--out", "a.jsonl", code=2).err
    )
    assert "32 or less" in cli("score", trained, "a.jsonl", "--stride", 33, code=2).err
    assert Path("out.jsonl").read_text() == before and len(list(Path().iterdir())) == 3

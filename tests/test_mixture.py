import io
import os
import re
import struct
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from helpers import config_of, data_of, outcome, prose, read_json, records, summary, written
from hypothesis import given
from hypothesis import strategies as st
from test_distributed import assert_follows, on_ranks

import ivme_train
from ivme_train.data.batch.mixture import Dealer, Mixture
from ivme_train.data.tokenize.loading import train_bpe

CODE = "\n".join(f"def f{i}(x): return x + {i * i}" for i in range(300))


@given(st.lists(st.integers(1, 50), min_size=1, max_size=8))
def test_shares_hold_at_every_row_and_each_source_is_read_in_order(weights):
    dealer, dealt = Dealer({str(i): Fraction(w) for i, w in enumerate(weights)}), Counter()
    for row in range(120):
        name, position = dealer.deal(row)
        assert position == dealt[name] and Counter(dealer.counts(row)) == dealt
        dealt[name] += 1
        assert all(
            abs(dealt[str(i)] - (row + 1) * w / sum(weights)) <= 1.5 for i, w in enumerate(weights)
        )


@pytest.fixture
def textless(small):
    written("prose.txt", prose(1500))
    written("code.py", CODE)
    return small[:-1]


MIXED = "data.sources={prose:{path:prose.txt,weight:3},code:{path:code.py,weight:1,decay_weight:9}}"


def test_each_source_has_its_share_and_its_score(cli, textless, monkeypatch):
    real, batches = Mixture.batch, {}
    monkeypatch.setattr(
        Mixture, "batch", lambda s, step, r: batches.setdefault(step, real(s, step, r))
    )
    shown = cli(*textless, MIXED, "out=run").out
    decode = ivme_train.load("run")[1].decode
    code_rows = [
        sum("return" in decode(row.tolist()) for row in batches[s].ids) for s in range(1, 21)
    ]
    assert code_rows == [1] * 16 + [3] * 4
    own = summary("run")["sources"]
    assert (own["code"]["tokens_seen"], own["prose"]["tokens_seen"]) == (28 * 32, 52 * 32)
    assert records("run", "sources")[-1]["sources"] == own
    assert (
        re.search(r"code +1 +[\d,]+ +25.0% +75.0%", shown)
        and f"code: {own['code']['val_bpb']:.4f}" in shown
    )
    scores = read_json(cli("eval", "run", "--json").out)
    assert scores["sources"]["code"] == pytest.approx(own["code"], rel=1e-5)
    assert "repeats the source code" in cli(*textless, MIXED, "steps=900", "dry_run=true").err


def test_a_sweep_over_decay_weights_trains_the_stable_phase_once(cli, textless, steps_taken):
    cli("-m", *textless, MIXED, "data.sources.code.decay_weight=0,1,9", "out=sweep")
    assert len(steps_taken) == 16 + 3 * 4
    for job in read_json(Path("sweep/sweep.json"))["jobs"]:
        cli(*job["overrides"], f"out=alone{job['dir']}")
        assert outcome(f"alone{job['dir']}") == outcome(Path("sweep", job["dir"]))


def test_a_finished_run_anneals_again_on_a_new_source(cli, textless, steps_taken):
    options = [*(o for o in textless if "vocab" not in o), "tokenizer.name=bytes"]
    cli(*options, "data.path=prose.txt", "out=run")
    added = "code:{path:code.py,weight:0,decay_weight:1}"
    assert "Add steps=" in cli("resume", "run", "data.sources={code:{path:code.py}}", code=2).err
    for change in (f"data.sources={{{added}}}", "data.sources.code.decay_weight=3"):
        steps_taken.clear()
        cli("resume", "run", change)
        assert len(steps_taken) == 4
    cli(
        *options, f"data.sources={{main:{{path:prose.txt}},{added.replace('1', '3')}}}", "out=alone"
    )
    assert outcome("run")[:3] == outcome("alone")[:3]
    for changed in (CODE[:-20], CODE.upper() + "pass"):  # It has shrunk, or was rewritten.
        written("code.py", changed)
        assert "data has changed" in cli("resume", "run", "steps=30", code=2).err
    written("code.py", CODE + "pass")
    assert "has grown" in cli("resume", "run", "steps=30").out


def test_ranks_deal_the_same_mixture(cli, textless):
    on_ranks(3, *textless, MIXED, "out=ranks")
    cli(*textless, MIXED, "out=alone")
    assert_follows("ranks", "alone")


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([MIXED, "data.path=prose.txt"], "takes the place of"),
        ([MIXED, "data.sources.cod.weight=2"], "data.sources.cod.path is missing"),
        ([MIXED, "data.sources.code.wieght=2"], "Did you mean data.sources.code.weight?"),
        (["data.sources={a:{path:prose.txt,weight:0}}"], "weight of 0"),
        (["data.sources={a:{path:gone}}"], "data.sources.a.path: there is no file"),
    ],
)
def test_a_bad_mixture_is_named(cli, textless, arguments, says):
    assert says in cli(*textless, *arguments, code=2).err


IDS = np.random.default_rng(0).integers(0, 257, 3000)
SHARDS = ["data.format=tokens", "tokenizer.name=bytes"]


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    return (
        np.array([magic, version, len(ids), *[0] * 253], "<i4").tobytes()
        + ids.astype(dtype).tobytes()
    )


def npy(ids):
    np.save(out := io.BytesIO(), ids)
    return out.getvalue()


def megatron(code, dtype):
    lengths, size = np.array([1000, 2000], "<i4"), np.dtype(dtype).itemsize
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 3) + lengths.tobytes()
    index += np.array([0, 1000 * size, 0, 1, 2], "<i8").tobytes()
    return {"a.idx": index, "a.bin": IDS.astype(dtype).tobytes()}


@pytest.mark.parametrize(
    "files",
    [
        {"a.bin": IDS.astype("<u2").tobytes(), "meta.pkl": b"?"},
        {"1.bin": llm_c(IDS[:777]), "2.bin": llm_c(IDS[777:], 20240801, 7, "<u4")},
        {"a.bin": IDS.astype("<u4").tobytes()},
        {"a.bin": IDS.astype("<i8").tobytes()},
        {"a.npy": npy(IDS)},
        megatron(8, "<u2"),
        megatron(4, "<i4"),
    ],
)
def test_every_layout_gives_its_tokens(files):
    for name, content in files.items():
        written(f"shards/{name}", content)
    data = data_of(config_of(*SHARDS, "data.path=shards"))
    held_out = np.zeros(len(IDS), bool)
    for passage in data.passages:
        held_out[passage.start : passage.stop] = True
    assert held_out.sum() == 60
    assert [*data.tokens("train")[:]] == [*IDS[~held_out]]
    assert [*data.tokens("val")[:]] == [*IDS[held_out]]


@pytest.mark.parametrize("size", [300, 70_000])
def test_datatroves_shards_give_the_tokens_of_its_documents(cli, size):
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer

    texts = [prose(50, seed) for seed in range(9)]
    tokenizer = train_bpe(texts, size)
    paths = os.path.abspath("shards"), os.path.abspath(written("tokenizer.json", tokenizer.json))
    step = DocumentTokenizer(*paths, eos_token="<|endoftext|>", seed=0)
    for rank, part in enumerate([texts[:4], texts[4:]]):
        step.run((Document(text, "id") for text in part), rank, 2)
    options = ["data.format=tokens", "tokenizer.name=tokenizer.json", "data.path=shards"]
    options += ["data.val_path=shards", "seq_len=8"]
    ids = data_of(config_of(*options)).tokens("train")[:].tolist()
    read = tokenizer.backend.decode(ids, skip_special_tokens=False).split("<|endoftext|>")
    assert sorted(read) == sorted([*texts, ""])
    shard = min(Path("shards").glob("*.ds"))
    shard.write_bytes(shard.read_bytes()[:-4])
    assert f"{shard.name}.index was cut short" in cli("prepare", *options, code=2).err


def test_shards_train_as_the_text_that_they_came_from(cli, small):
    options = [*(o for o in small if "vocab" not in o), "tokenizer.name=bytes"]
    cli(*options, "out=text")
    for split in ("train", "val"):
        written(f"shards/{split}.bin", data_of(config_of(*options)).tokens(split)[:].tobytes())
    cli(*options, "data.format=tokens", "data.path=shards", "out=run")
    assert outcome("run") == outcome("text")


@pytest.mark.parametrize(
    ("files", "options", "says"),
    [
        ({"a.bin": llm_c(IDS)[:-2]}, SHARDS, "cut short"),
        ({"a.bin": b"abc"}, SHARDS, "cut short"),
        (megatron(8, "<u2") | {"a.bin": b"ab"}, SHARDS, "cut short"),
        ({"a.bin": IDS.astype("<i8").tobytes()}, [*SHARDS, "data.token_bits=32"], "64-bit ids"),
        ({"a.bin": IDS.astype("<i8").tobytes()[:-4]}, SHARDS, "cut short"),
        ({"a.bin": (IDS + 65_536).astype("<i8").tobytes()}, SHARDS, "Give tokenizer.name"),
        ({"a.bin": npy(IDS).replace(b"}", b"(", 1)}, SHARDS, "a.bin is damaged"),
        ({"a.bin": npy(IDS)[:7]}, SHARDS, "a.bin is damaged"),
        ({"a.bin": llm_c(np.append(IDS, 300))}, SHARDS, "the id 300 at byte 7,024"),
        ({"a.bin": llm_c(IDS)}, SHARDS[:1], "Add tokenizer.name"),
        ({"a.bin": llm_c(IDS)}, [], "data.format=tokens"),
    ],
)
def test_a_bad_shard_is_named(cli, files, options, says):
    for name, content in files.items():
        written(name, content)
    assert says in cli("prepare", *options, "data.path=a.bin", code=2).err

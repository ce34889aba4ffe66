import csv
import gzip
import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from helpers import config_of, data_of, die_at_sync, exit_code, prose, spawn, written
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from ivme_train import InputError
from ivme_train.data.batch.windows import Batches, shuffled
from ivme_train.data.prepare import prepare
from ivme_train.data.read import formats, records
from ivme_train.data.read import listing as sources
from ivme_train.data.read.corpus import Corpus, cut
from ivme_train.data.texts import Texts
from ivme_train.data.tokenize.loading import train_bpe
from ivme_train.events import Listener

DOCS = [f'{prose(30, seed)}\n\n"Quoted", café; {seed}' for seed in range(60)]


composed = cache(config_of)  # which takes longer than preparing a small file


def prepared(path, *overrides):
    config = composed("tokenizer.name=bytes", *overrides)
    return data_of(replace(config, data=replace(config.data, path=(path,))))


@cache
def clean_facts():
    clean = prepared(written("clean.jsonl", jsonl()))
    assert sorted(texts(clean, "train")[:-1] + texts(clean, "val")[:-1]) == sorted(DOCS)
    return clean.facts


def all_ids(data):
    return np.concatenate([data.tokens(split)[:] for split in ("train", "val")])


def texts(data, split):
    ids = data.tokens(split)[:].tolist()
    return data.backend.decode(ids, skip_special_tokens=False).split("<|endoftext|>")


def jsonl(docs=DOCS, key="text"):
    return "".join(json.dumps({"id": 1, key: doc}, ensure_ascii=False) + "\n" for doc in docs)


def table(delimiter=","):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(
        [("id", "text"), *enumerate(DOCS)]
    )
    return out.getvalue()


def parquet(docs=DOCS):
    out = io.BytesIO()
    pq.write_table(pa.table({"text": docs, "id": range(len(docs))}), out, row_group_size=7)
    return out.getvalue()


STORIES = "\n<|endoftext|>\n".join(DOCS) + "\n<|endoftext|>\n"
SEPARATED = "data.separator=<|endoftext|>"
SAME_TEXT = {
    "a.json": (json.dumps([{"text": doc} for doc in DOCS], indent=1),),
    "strings.json": (json.dumps(DOCS),),
    "lines.json.gz": (gzip.compress(jsonl().encode()),),
    "frames.jsonl.zst": (
        zstandard.compress(jsonl(DOCS[:9]).encode()) + zstandard.compress(jsonl(DOCS[9:]).encode()),
    ),
    "field.jsonl": (jsonl(key="body"), "data.text_field=body"),
    "WINDOWS.JSONL": ("\ufeff" + jsonl().replace("\n", "\r\n\r\n"),),
    "inner.jsonl": (jsonl([doc.replace("\n", "\r\n") + " \n" for doc in DOCS] + [None, " "]),),
    "a.csv": (table(),),
    "excel.csv": (
        "\ufeffsep=;\n" + table(";").replace("text", " Text").replace("\n", "\r\n") + ";\r\n",
    ),
    "a.tsv": (table("\t"),),
    "a.parquet": (parquet([*DOCS, None]),),
    "a.parquet.gz": (gzip.compress(parquet()),),
    "a.txt": (STORIES, SEPARATED),
    "old mac.txt": (STORIES.replace("\n", "\r"), SEPARATED),
    "wide.txt.gz": (gzip.compress(STORIES.encode("utf-16")), SEPARATED, "data.encoding=utf-16"),
    "turkish.txt": (STORIES.encode("cp1254"), SEPARATED, "data.encoding=cp1254"),
}


@pytest.mark.parametrize("name", SAME_TEXT)
@pytest.mark.parametrize("chunk", [7, 2**20])
def test_every_form_of_the_same_text_gives_the_same_tokens(name, chunk, monkeypatch, tmp_path):
    expected = clean_facts()
    monkeypatch.setattr(formats, "CHUNK_CHARS", chunk)
    monkeypatch.setenv("IVME_CACHE", str(tmp_path / "cache"))
    content, *options = SAME_TEXT[name]
    assert prepared(written(name, content), *options).facts == expected


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("a.txt", "café au lait".encode("cp1252"), "data.encoding="),
        ("a.txt", "plain".encode("utf-16"), "data.encoding="),
        ("a.txt", "plain".encode("utf-16-le"), "data.encoding="),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3: broken JSON"),
        ("a.jsonl", '{"body": "a", "id": 1}', "data.text_field=body"),
        ("a.jsonl", '{"text": 5}', "found int"),
        ("a.jsonl", '{"text": "' + "a" * 2000 + '"}', "over the limit"),
        ("a.json", '[{"text": "' + "a" * 3000 + '"}]', "over the limit"),
        ("a.json", '[{"text": "a"},\n{"text": a}]', "line 2: broken JSON"),
        ("a.json", '[{"text": "a"}', "broken JSON"),
        ("a.csv", "id,body\n1,a\n", "data.text_field=id or data.text_field=body"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: broken row"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "line 2: broken row"),
        ("a.parquet", parquet()[:-20], "damaged"),
        ("a.jsonl.gz", gzip.compress(jsonl().encode())[:-20], "damaged"),
        ("a.txt.zst", zstandard.compress(STORIES.encode())[:-20], "damaged"),
        ("a.pdf", "%PDF", "not text"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named_with_the_cause(name, content, says, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 1000)
    monkeypatch.setattr(formats, "CHUNK_CHARS", 100)
    with pytest.raises(InputError, match=f"{name}.*{says}"):
        prepared(written(name, content))


def test_a_folder_reports_all_that_it_skips(cli):
    for number, doc in enumerate(DOCS):
        written(f"my [texts]/{number // 10}/{number:02}.TXT", doc + "\n")
    expected = prepared(written("clean.jsonl", jsonl())).facts
    assert prepared("my*/**/*.TXT").facts == prepared("my*/**").facts == expected
    for name, content in {
        ".hidden": "x",
        "cover.png": b"\x89PNG",
        "blob": b"a\0b",
        "empty.txt": " \n",
    }.items():
        written(f"my [texts]/{name}", content)
    assert prepared("my [texts]").facts == expected
    shown = cli("prepare", "data.path=my [texts]").out
    for part in (
        "60 documents",
        "hidden files or folders: 1",
        "non-text files: 2",
        "empty documents: 1",
        "Cache: ",
    ):
        assert part in shown


@pytest.mark.integration
def test_an_ascii_locale(cli):
    written("İ/ğ.txt", STORIES)
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "ivme_train", "prepare", "data.path=İ", "tokenizer.name=bytes"]
    shown = subprocess.run(command, env=plain, capture_output=True, text=True, check=True).stdout
    assert str(prepared("İ").folder) in shown


@given(st.text(" \n\tab.'sé\u0301界", max_size=600), st.integers(1, 90))
def test_pieces_are_the_cleaned_document_however_it_arrives(text, size):
    pieces = list(cut([text], 40))
    assert list(cut((text[i : i + size] for i in range(0, len(text), size)), 40)) == pieces
    assert "".join(p.text for p in pieces).strip() == text.strip()
    assert all(len(p.text) <= 104 for p in pieces) and sum(p.ends_document for p in pieces) == bool(
        pieces
    )


def test_cutting_does_not_change_the_tokens():
    text = Path(json.__file__).read_text().strip()
    tokenizer = train_bpe([text], 600).backend
    pieces = [tokenizer.encode(piece.text).ids for piece in cut([text], 300)]
    assert len(pieces) > 30 and [i for ids in pieces for i in ids] == tokenizer.encode(text).ids


def test_validation_from_one_file_is_unseen_by_training_and_the_tokenizer():
    words = [f"w{number}" for number in range(5000)]
    path = written("one.txt", " ".join(words))
    data = prepared(path)
    train, val = (set(" ".join(texts(data, split)).split()) for split in ("train", "val"))
    assert val and not train & val and train | val == set(words)
    assert prepared(path, "seed=5", "batch_size=3").facts == data.facts
    # Only the words in the held-out places have a Q.
    marked = " ".join("Q" * len(word) if word in val else word for word in words)
    config = config_of(f"data.path={written('marked.txt', marked)}", "model.vocab_size=400")
    split = Texts(config.data, Listener())
    split.split[""].passages = data.passages
    tokenizer = prepare(split, config.tokenizer, 400, 32, Listener()).tokenizer
    assert not any("QQ" in token for token in tokenizer.backend.get_vocab())


def test_the_tokenizer_sample_is_drawn_from_the_whole_corpus():
    path = written(
        "a.jsonl",
        jsonl([f"{word} " * 20 for word in ("first", "middle", "last") for _ in range(200)]),
    )
    vocab = prepared(path, "tokenizer.name=null", "tokenizer.sample_bytes=2000").backend.get_vocab()
    assert {"Ġfirst", "Ġmiddle", "Ġlast"} <= set(vocab) and len(vocab) == 4096


def test_duplicates_and_many_epochs_are_warned_of(cli):
    written("val.jsonl", jsonl([DOCS[3], "unseen", DOCS[9]]))
    shown = cli(
        "prepare", f"data.path={written('a.jsonl', jsonl())}", "data.val_path=val.jsonl"
    ).err
    assert "held-out bytes overlap the training text" in shown and "repeats the data" in shown


def test_a_validation_file_inside_the_training_folder_is_not_trained_on():
    written("all/train.jsonl", jsonl())
    data = prepared("all", f"data.val_path={written('all/val.txt', 'held out')}")
    assert "held out" not in texts(data, "train") and texts(data, "val")[0] == "held out"


def test_a_literal_end_token_stays_text():
    data = prepared(written("a.txt", STORIES), "tokenizer.name=null")
    assert (all_ids(data) == data.tokenizer.end_id).sum() == 1


def test_large_ids_survive():
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(70_000)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(4)
    tokenizer.save("words.json")
    data = prepared(written("a.txt", "w69999 " * 500), "tokenizer.name=words.json")
    assert set(all_ids(data)) == {69_999, 70_000} and len(all_ids(data)) == 501


def test_the_cache_is_not_reread_yet_notices_a_disguised_edit(monkeypatch):
    path = written("a.jsonl", jsonl())
    first, stat = prepared(path), os.stat(path)
    with monkeypatch.context() as patch:
        patch.delattr(Corpus, "pieces")
        assert prepared(path).facts == first.facts
    written(path, jsonl().replace("cat", "cow"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prepared(path).facts.fingerprint != first.facts.fingerprint


def test_the_cache_survives_kills_races_and_truncation(monkeypatch, tmp_path):
    command = ["prepare", f"data.path={written('a.jsonl', jsonl())}"]
    expected = prepared("a.jsonl", "tokenizer.name=null")
    monkeypatch.setenv("IVME_CACHE", str(tmp_path / "cache"))
    for count in itertools.count(1):  # each start finds what the kills before it left
        if (code := exit_code(spawn(command, "log", partial(die_at_sync, count)))) == 0:
            break
        assert code == -signal.SIGKILL
    shutil.rmtree(tmp_path / "cache/tokens")
    assert [exit_code(process) for process in [spawn(command, "log") for _ in range(3)]] == [
        0,
        0,
        0,
    ]
    data = prepared("a.jsonl", "tokenizer.name=null")
    assert np.array_equal(all_ids(data), all_ids(expected))
    os.truncate(data.folder / "train.bin", 10)
    assert np.array_equal(all_ids(prepared("a.jsonl", "tokenizer.name=null")), all_ids(expected))


@given(st.integers(1, 150), st.integers(0, 2**63 - 1))
def test_each_epoch_visits_each_window_once(windows, seed):
    batches = Batches(np.arange(windows * 4 + 3), 4, seed)
    rows = np.array([batches.window(position).ids for position in range(2 * windows)])
    assert (np.diff(rows) == 1).all()
    first, second = rows[:windows, 0].tolist(), rows[windows : 2 * windows, 0].tolist()
    assert sorted(first) == sorted(second) == list(range(0, windows * 4, 4))
    assert windows < 12 or sorted(first) != first != second


def test_shifted_epochs_see_the_text_cut_elsewhere():
    batches = Batches(np.arange(81), 8, seed=0, shift=True)
    epochs = np.array([batches.window(position).ids for position in range(40)]).reshape(4, 10, 9)
    assert len({frozenset(rows[:, 0] % 8) for rows in epochs}) == 4
    assert all(
        (np.diff(rows) % 81 == 1).all() and len(set(rows[:, 1:].flat)) == 80 for rows in epochs
    )


def test_shuffling_100_billion_tokens_stores_nothing():
    size = 10**11 // 256
    tenths = [shuffled(index, size, b"key") * 10 // size for index in range(2000)]
    assert all(150 < tenths.count(tenth) < 250 for tenth in range(10))


def test_the_built_in_text_has_no_tests_or_packages():
    root = Path(os.__file__).parent
    names = [Path(file.name).relative_to(root) for file in sources.standard_library().files]
    assert Path("json/decoder.py") in names
    assert not any({"test", "tests", "site-packages"} & set(name.parts) for name in names)


@pytest.mark.parametrize("pattern", ["*", "**/*"])
def test_a_glob_passes_over_runs(cli, small, run, pattern):
    Path("a.txt").write_text(prose(900), encoding="utf-8")
    shown = cli("prepare", *small, f"data.path={pattern}").out
    assert "Data: 1 documents" in shown and "run folders" in shown

"""Files as people really have them, and advice that works when it is followed."""

import bz2
import gzip
import io
import json
import lzma
import re
import shlex
import shutil
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import zstandard
from helpers import checkpoint_steps, config_of, read_json, summary, written
from test_data import DOCS, clean_facts, jsonl, parquet, prepared, table, texts

from ivme_train import InputError
from ivme_train.cli.main import main
from ivme_train.data.read.corpus import Corpus
from ivme_train.data.read.formats import holds_text
from ivme_train.data.read.listing import Listing, LocalFile
from ivme_train.data.read.shards import count_tokens
from ivme_train.runs.folder import RunFolder

BYTES = ["prepare", "tokenizer.name=bytes", "seq_len=8"]
PARTS = {"d/b.jsonl.gz": gzip.compress(jsonl(DOCS[9:]).encode()), "d/a.jsonl": jsonl(DOCS[:9])}
PARTS |= {"d/README.md": "About this dataset", "__MACOSX/d/._a.jsonl": b"\0"}


def zipped(members=PARTS):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def tarred(mode="w:xz"):
    with tarfile.open(
        fileobj=(out := io.BytesIO()), mode=mode, format=tarfile.GNU_FORMAT
    ) as archive:
        for name, content in PARTS.items():
            archive.add(written(f"unpacked/{name}", content), name)
    return out.getvalue()


def arrow(new_writer):
    rows = pa.table({"doc": [{"text": doc} for doc in DOCS]})
    with new_writer(out := io.BytesIO(), rows.schema) as writer:
        writer.write_table(rows, 7)
    return out.getvalue()


RECORDS = [{"text": doc, "score": float("nan")} for doc in DOCS]
NESTED = "data.text_field=doc.text"
FORMS = {
    "a.jsonl.bz2": lambda: [bz2.compress(jsonl().encode())],
    "a.jsonl.xz": lambda: [lzma.compress(jsonl().encode())],
    "still packed.jsonl": lambda: [gzip.compress(jsonl().encode())],
    "unpacked by the browser.jsonl.gz": lambda: [jsonl()],
    "pzstd.jsonl.zst": lambda: [b"P*M\x18\4\0\0\0...." + zstandard.compress(jsonl().encode())],
    "a.jsonl.lzma": lambda: [lzma.compress(jsonl().encode(), lzma.FORMAT_ALONE)],
    "a.zip": lambda: [zipped()],
    "a.txz": lambda: [tarred()],
    "no extension": lambda: [parquet()],
    "stream.arrow": lambda: [arrow(pa.ipc.new_stream), NESTED],
    "a.feather": lambda: [arrow(pa.ipc.new_file), NESTED],
    "array.jsonl": lambda: [json.dumps(RECORDS, indent=1)],
    "nested.jsonl": lambda: ["\n".join(json.dumps({"doc": r}) for r in RECORDS), NESTED],
    "dotted.jsonl": lambda: [jsonl(key="doc.text").replace('"id"', '"doc"'), NESTED],
    "wrapped.json": lambda: [json.dumps({"v": [1], "doc": RECORDS}), NESTED],
    "wiki_00": lambda: [jsonl(), "data.format=jsonl"],
    "titled.csv": lambda: ['# Exported, "today"\nReport,,\n,,\n' + table()],
    "joined.csv": lambda: [table().replace("\n9,", "\n  \nid,text\n9,")],
    "spaced.csv": lambda: [re.sub(r"(?m)^(id|\d+),", r"\1, ", table())],
    "backslashed.csv": lambda: [table().replace('""Quoted""', r"\"Quoted\"")],
    "commas.tsv": lambda: [table()],
    "nul.jsonl": lambda: [jsonl() + "\0" * 4000],
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_tokens(name):
    content, *options = FORMS[name]()
    assert prepared(written(name, content), *options).facts == clean_facts()


def test_a_tar_that_is_cut_or_garbled_anywhere_is_refused():
    whole = tarred("w")
    headers = [member.offset for member in tarfile.TarFile(fileobj=io.BytesIO(whole))]
    cut = [whole[: at + more] for at in headers[1:] for more in (0, 100, 512)]
    garbled = [whole[:i] + b"?" + whole[i + 1 :] for at in headers for i in (at + 3, at + 258)]
    config = config_of().data
    for content in [*cut, *garbled, whole + whole]:
        written("a.tar", content)
        with pytest.raises(InputError, match=r"a\.tar is damaged"):
            list(Corpus(Listing([LocalFile("a.tar")]), config).pieces(999, int))
    with pytest.raises(InputError, match=r"cut short or garbled after d/b\.jsonl\.gz"):
        prepared(written("a.tar", cut[1]))


@pytest.mark.parametrize(
    ("suffix", "compress"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress)]
)
def test_garbled_compression_is_named(suffix, compress):
    whole = compress(jsonl().encode())
    name = written(f"a.jsonl.{suffix}", whole[:12] + b"\xff" * 40 + whole[52:])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        prepared(name)


def test_files_are_sized_without_reading_them():
    config = config_of().data
    contents = {"a.txt": "text", "scan.pdf": "%PDF", "blob": b"a\0b", "a.zip": zipped()}
    files = [LocalFile(written(name, content)) for name, content in contents.items()]
    assert [file.name for file in files if holds_text(file, config)] == ["a.txt", "a.zip"]
    for dtype in ("<u2", "<u4", "<i8"):
        shard = LocalFile(written("a.bin", np.arange(1000, 1600).astype(dtype).tobytes()))
        assert count_tokens(shard, None) == count_tokens(shard, 8 * int(dtype[2])) == 600


def test_two_members_of_one_name_are_refused():
    twice = zipped({"1.txt": DOCS[0], "2.txt": DOCS[1]}).replace(b"2.txt", b"1.txt")
    with pytest.raises(InputError, match=r"two members named 1\.txt"):
        prepared(written("a.zip", twice))


def test_documents_come_with_their_ids():
    written("a.jsonl", '{"id": "x", "text": "a"}\n{"text": ""}\n{"id": 0, "text": "b"}')
    found = Corpus(Listing([LocalFile("a.jsonl")]), config_of().data).documents()
    assert [(name, [piece.text for piece in pieces]) for name, pieces in found] == [
        ("x", ["a"]),
        ("a.jsonl, line 2", []),
        (0, ["b"]),
    ]


def test_quotation_marks_in_an_unquoted_table_are_prose():
    lines = ['"Stop," she said.', '"It goes on', "and on", 'to its end."', '"Yes."'] * 9
    for rows in (lines, lines[1:4] * 9):
        data = prepared(written("a.tsv", "id\ttext\n" + "".join(f"1\t{row}\n" for row in rows)))
        assert sorted(texts(data, "train")[:-1] + texts(data, "val")[:-1]) == sorted(rows)


def test_a_saved_dataset_keeps_its_splits():
    import datasets

    splits = {"train": DOCS, "validation": ["held out"], "test": ["never seen"]}
    tables = {name: datasets.Dataset.from_dict({"text": docs}) for name, docs in splits.items()}
    datasets.DatasetDict(tables).save_to_disk("ds")
    data = prepared("ds")
    assert texts(data, "train")[:-1] == DOCS and texts(data, "val")[:-1] == ["held out"]
    assert prepared("ds/train").facts == prepared(written("clean.jsonl", jsonl())).facts


@pytest.mark.parametrize(
    ("files", "advice", "documents"),
    [
        ({"a.json": json.dumps({"v": 1, "data": RECORDS})}, r"data\.text_field=data\.text", 60),
        (
            {"package.json": '{"name": "a"}', "a.ts": DOCS[0], "b.py": DOCS[1]},
            r"data\.format=text",
            3,
        ),
        ({"wiki_00": jsonl()}, r"data\.format=jsonl", 60),
        ({"a.txt": "<|endoftext|>".join(DOCS)}, r"'data\.separator=\S+'", 60),
        (
            {"a.txt": DOCS[0], "it's.txt": DOCS[1].encode("cp1252", "replace")},
            r"'data\.sources=.*'",
            2,
        ),
    ],
)
def test_advice_works_when_followed(cli, capsys, files, advice, documents):
    for name, content in files.items():
        written(f"folder/{name}", content)
    main([*BYTES, "data.path=folder"])
    (fix,) = shlex.split(re.search(advice, capsys.readouterr().err)[0])
    followed = cli(*BYTES, *(["data.path=folder"] * ("sources" not in fix)), "steps=1", fix)
    assert f"Data: {documents} documents" in followed.out
    assert followed.err.count("warning") == followed.err.count("too little text") == 1


def test_repairs_and_large_skips_are_told(cli):
    written("all/a.json", json.dumps([*DOCS, "half \ud83d"]))
    written("all/scan.pdf", b"%PDF" * 9000)
    shown = cli(*BYTES, "data.path=all")
    assert "61 documents" in shown.out and "surrogate pairs: 1" in shown.out
    assert "Most of the bytes were skipped: 36,000" in shown.err


@pytest.mark.parametrize("name", ["a.txt.gz", "a.jsonl.gz"])
def test_a_bomb_of_blank_lines_takes_no_memory(name, monkeypatch):
    monkeypatch.setattr("ivme_train.data.read.formats.CHUNK_CHARS", 2**14)
    line = gzip.compress(jsonl(DOCS[:3]).encode())
    written(name, line + gzip.compress(b"\n" * 2**20) * 30 + line)
    tracemalloc.start()
    try:
        pieces = list(Corpus(Listing([LocalFile(name)]), config_of().data).pieces(999, int))
        assert tracemalloc.get_traced_memory()[1] < 9e6 and pieces
    finally:
        tracemalloc.stop()


def test_a_glob_under_a_folder_with_brackets(cli, small):
    written("it's [v2]/a.jsonl", jsonl())
    cli(*small, "steps=4", "data.path=it's [v2]/*.jsonl", "out=run")
    cli("resume", "run", "steps=5")
    assert summary("run")["data"]["documents"] == 60


def test_a_released_run_reads_its_folder_as_it_did(cli):
    run = Path(shutil.copytree(Path(__file__).parent / "fixtures/format-1", "run"))
    (text,) = RunFolder(run.absolute()).spec().data.path
    written("texts/more.zip", zipped())
    shutil.copy(text, "texts")
    cli("resume", run, "data.path=texts")
    assert checkpoint_steps(run)[-1] == 20
    assert summary(run)["val_bpb"] == pytest.approx(
        read_json(run / "expected.json")["val_bpb"], rel=1e-4
    )

"""What a folder holds but a model must not learn: secrets, ignored files, other splits, blobs."""

import base64
import json
import random
import shutil
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import config_of, prose, written
from hypothesis import given, settings
from hypothesis import strategies as st
from test_files import zipped

from ivme_train import InputError
from ivme_train.data.read.corpus import SECRET_AS_TEXT, Corpus
from ivme_train.data.read.listing import list_files
from ivme_train.data.read.splits import find_splits
from ivme_train.events import Listener
from ivme_train.migrations.old_reading import OldCorpus, old_listing

BLOB = base64.encodebytes(random.Random(0).randbytes(3000)).decode()
# These are put together here, so that no scanner takes this file for a leak.
PRIVATE_KEY = "-----BEGIN OPENSSH PRIVATE" + f" KEY-----\n{BLOB[:70]}\n"
TOKEN = "hf" + "_" + "aBcDeFgHiJkLmNoPq" * 2


@pytest.fixture(scope="module")
def config():
    return config_of().data


@pytest.fixture
def read(config):
    def documents(*paths, key="data.path"):
        corpus = Corpus(list_files(paths, key, config, Listener()), config)
        return sorted("".join(piece.text for piece in own) for _, own in corpus.documents())

    return documents


def folder(root, names, contents=()):
    """Write files that each hold their own name, and others with the given contents."""
    for name, content in ({name: name for name in names.split()} | dict(contents)).items():
        written(f"{root}/{name}", content)
    return root


def test_secrets_are_skipped_unless_they_are_named(read):
    prose_and_code = "key.py keys.md secret_garden.txt secrets.py tokens.txt"
    by_name = "id_rsa deploy/id_ed25519 PROD.env tls.pem credentials app/secrets.prod.yaml a.tfvars"
    by_content = {
        "backup.txt": f"My key:\n{PRIVATE_KEY}",
        "upload.py": "import os\n" * 2000 + f"login('{TOKEN}')",
        "settings.py": 'DB_PASSWORD = "c0rrect-horse-battery-staple"',
        "compose.yml": "api_key: 9f8e7d6c5b4a39281706f5e4\n",
    }
    harmless = {"howto.md": "Set password = os.environ['PASSWORD'] and token=hf_" + "x" * 34}
    folder("src", f"{prose_and_code} {by_name}", by_content | harmless)
    assert read("src") == read("src/**") == sorted([*prose_and_code.split(), *harmless.values()])
    assert read("src/id_rsa", "src/settings.py") == [by_content["settings.py"], "id_rsa"]
    assert "id_rsa" in read("src", "src/id_rsa")


def test_every_skip_is_counted(cli):
    contents = {"a.py": prose(400), ".gitignore": "*.log", "b.txt": BLOB, "c.py": TOKEN}
    folder("src", "id_rsa prod.env run.log", contents)
    shown = cli("prepare", "tokenizer.name=bytes", "seq_len=8", "data.path=src").out
    for count in ("secrets: 2", "excludes: 1", "base64: 1", "password in them: 1", " 1 documents"):
        assert count in " ".join(shown.split())


def test_score_counts_what_it_skips(cli, trained):
    shown = cli("score", trained, folder("src", "a.txt id_rsa"))
    assert len(shown.out.splitlines()) == 1 and "named as secrets: 1" in shown.err


def test_skipped_shards_are_counted(cli):
    ids = bytes(byte for letter in prose(400).encode() for byte in (letter, 0))
    folder("ds", "", {"a.bin": ids, "test.bin": ids})
    shown = cli("prepare", "tokenizer.name=bytes", "data.format=tokens", "data.path=ds").out
    assert "files of the test split: 1" in shown


def test_an_archive_is_screened_as_a_folder_is(read):
    members = {"p/.gitignore": "build/", "p/a.py": "code", "p/build/a.py": "built", "p/id_rsa": "k"}
    assert read(written("src.zip", zipped(members))) == ["code"]


NAMES = st.sampled_from(["a", "b", "a.log", "c d"])
RULES = st.sampled_from(
    ["a", "/a", "b/", "*.log", "!a.log", "!b", "a/*", "**/b/a", "c\\ d", "[", "#a"]
)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@settings(max_examples=30)
@given(
    st.lists(st.lists(NAMES, min_size=1, max_size=3), min_size=4, max_size=9),
    st.dictionaries(st.sampled_from([".", "a", "b/a"]), st.lists(RULES, max_size=4)),
)
def test_the_ignored_files_are_those_of_git(config, tmp_path_factory, paths, rules):
    root = tmp_path_factory.mktemp("repository")
    written(root / "kept.py", "")
    for name, lines in rules.items():
        written(root / name / ".gitignore", "\r\n".join(lines))
    for path in sorted((root.joinpath(*parts) for parts in paths), reverse=True):
        if not path.exists():
            written(path, "")
    command = "git init -q && git ls-files -z --others --exclude-per-directory=.gitignore"
    theirs = subprocess.check_output(command, shell=True, cwd=root, text=True).split("\0")[:-1]
    ours = list_files([str(root)], "data.path", config, Listener()).files
    assert {file.name for file in ours} == {str(root / n) for n in theirs if ".gitignore" not in n}


@pytest.mark.parametrize(
    "rules",
    [
        {".gitignore": "data/"},
        {".gitignore": "data/*\n!data/fetch.sh"},
        {".gitignore": "*.jsonl"},
        {"data/.gitignore": "*\n!.gitignore\n!fetch.sh"},
    ],
)
def test_a_corpus_that_is_kept_out_of_git_is_read(read, rules):
    folder(
        "repo", ".git/HEAD main.py data/fetch.sh data/id_rsa", {"data/a.jsonl": '"text"'} | rules
    )
    assert read("repo/data") == read("repo/data/*") == ["data/fetch.sh", "text"]
    assert "text" not in read("repo")


def test_a_repositorys_rules_reach_its_subfolders(read):
    folder("repo", ".git/HEAD src/a.py src/local.py books/a.txt", {".gitignore": "local.py\n*.txt"})
    assert read("repo/src") == read("repo/src/*.py") == ["src/a.py"]
    assert read("repo/books") == ["books/a.txt"]


@pytest.mark.parametrize(
    "expected",
    [
        "train.jsonl validation.jsonl:val test.jsonl:test",
        "train_sft-00000-of-00002.parquet test_gen-00000.parquet:test dev.csv.gz:val",
        "corpus.jsonl corpus_test.jsonl:test blood_test_results.csv",
        "ptb.train.txt ptb.valid.txt:val ptb.test.txt:test prepare.py",
        "wiki.train.raw wiki.test.raw:test train.en test.en:test corpus.train corpus.dev:val",
        "shard_000.bin val.bin:val test_001.bin:test",
        "book.txt book_test.txt:test val.txt:val",
        "train/pos/1.txt test/pos/2.txt:test Test/neg/test.txt:test",
        "train/a.py validation/b.py:val",
        "train.md test.md:test",
        "train.py test.py eval.py",
        "main.py train/loop.py test/test_loop.py eval/run.py",
        "main.go a_test.go test/input.txt tsconfig.dev.json b.go requirements-dev.txt",
        "a.py b.py c.py data/train.csv data/test.csv:test",
        "index.md training.md testing.md validation.md",
        "the-test-of-time.txt training-day.txt dev/ideas.txt contest.txt",
    ],
)
def test_splits_are_known_by_their_names(expected):
    pairs = [entry.partition(":") for entry in expected.split()]
    found = find_splits([path for path, _, _ in pairs])
    held_out = {path: split for path, split in found.items() if split != "train"}
    assert held_out == {path: split for path, _, split in pairs if split}


def test_only_the_training_split_is_trained_on(read, config):
    files = {f"{split}.jsonl": json.dumps(split) for split in ("train", "validation", "test")}
    folder("ds", "README.md", files)
    assert read("ds") == read("ds/*.jsonl") == read(written("ds.zip", zipped(files))) == ["train"]
    (validation,) = list_files(["ds"], "data.path", config, Listener()).validation
    assert Path(validation.name).name == "validation.jsonl"
    assert read("ds", key="data.val_path") == read("ds.zip", key="data.val_path") == ["validation"]
    assert read("ds/test.jsonl") == read("ds/test*") == ["test"]
    assert read("ds", key="--data") == ["test", "train", "validation"]
    Path("ds/train.jsonl").unlink()
    assert read("ds") == []


def test_shards_of_other_splits_are_not_trained_on():
    folder("ds", "shard_0.bin val.bin test.bin prepare.py")
    listing = list_files(["ds"], "data.path", config_of("data.format=tokens").data, Listener())
    assert [Path(file.name).name for file in listing.files] == ["prepare.py", "shard_0.bin"]
    assert [Path(file.name).name for file in listing.validation] == ["val.bin"]


def test_a_split_column_is_obeyed(read):
    splits = ["test", "train", "validation"]
    pq.write_table(pa.table({"text": splits, "split": splits}), "all.parquet")
    assert read("all.parquet") == ["train"]
    assert read(written("one.csv", "text,split\nchosen,test\n")) == ["chosen"]


NOTEBOOK = {
    "cells": [
        {"cell_type": "markdown", "source": ["# Tides\n", "![](data:image/png;base64,iVBORw0K)"]},
        {"cell_type": "code", "source": "plot()\n", "outputs": [{"data": {"image/png": BLOB}}]},
    ]
}


def test_a_notebook_is_read_by_its_cells(read):
    expected = ["# Tides\n![](data:image/png;base64,)\n\nplot()"]
    assert read(written("all/a.ipynb", json.dumps(NOTEBOOK))) == read("all") == expected
    old = {"worksheets": [{"cells": [{"cell_type": "code", "input": ["a\n", "b"]}]}]}
    assert read(written("old.ipynb", json.dumps(old))) == ["a\nb"]
    with pytest.raises(InputError, match=r"b\.ipynb, line 2: broken notebook"):
        read(written("b.ipynb", '{"cells":\n<<<<<<< HEAD'))


def test_encoded_data_is_skipped_but_sequences_are_text(read, cli):
    text = {"dna.txt": "ACGT" * 500, "pi.txt": "31415926" * 300, "zh.txt": "天地玄黄" * 300}
    encoded = {"mail.eml": f"Hello\n{BLOB}", "a.html": f'<img src="{"".join(BLOB.split())}">'}
    encoded |= {"dump.txt": random.Random(0).randbytes(900).hex(), "a.jsonl": json.dumps(BLOB)}
    assert read(folder("all", "", text | encoded)) == sorted(text.values())
    shown = cli("prepare", "tokenizer.name=bytes", "seq_len=8", "data.path=all/mail.eml")
    assert "Mostly encoded data" in shown.err


def test_an_old_run_still_reads_all_that_it_read(config):
    contents = {".gitignore": "b.log", "c.ipynb": '{"cells": []}', "d.txt": TOKEN}
    contents |= {"e.zip": zipped({"test.txt": "packed", "train.txt": "too"})}
    folder("all", "b.log id_rsa test.txt train.txt", contents)
    corpus = OldCorpus(old_listing(["all"], "data.path", config, 3), config, None, 3)
    expected = ["b.log", '{"cells": []}', TOKEN, "packed", "too", "id_rsa", "test.txt", "train.txt"]
    assert [piece.text for piece in corpus.pieces(999, int)] == expected
    assert corpus.examples[SECRET_AS_TEXT].endswith("id_rsa")

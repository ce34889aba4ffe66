"""A prepared folder trains anywhere as the text did, or is refused by the name of a file."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import config_of, outcome, prose, snapshot, summary, written
from test_chat import PAIRS, chats, turns

from ivme_train import InputError
from ivme_train.data.estimate import estimate_sources
from ivme_train.events import Listener
from ivme_train.planning.resolve import resolve
from ivme_train.planning.sources import Sources
from ivme_train.runtime.machine import ANY_MACHINE


@pytest.fixture
def mixed(small):
    written("raw/prose.txt", prose(1500))
    chats("raw/chats.jsonl", [{"messages": turns(f"{n} {q}", a)} for n, (q, a) in enumerate(PAIRS)])
    chat = "chat:{path:raw/chats.jsonl,weight:1,decay_weight:9}"
    return [*small[:-1], f"data.sources={{prose:{{path:raw/prose.txt,weight:3}},{chat}}}"]


@pytest.mark.parametrize("is_mixture", [False, True])
def test_it_trains_without_the_text_or_the_cache_bit_for_bit(cli, mixed, is_mixture, monkeypatch):
    common = [*mixed[:-1], "steps=10"]
    text = mixed[-1] if is_mixture else "data.path=raw/prose.txt"
    cli(*common, text, "out=from_text")
    cli("prepare", *common, text, "out=here")
    assert not any(os.getcwd().encode() in (c or b"") for c in snapshot("here").values())
    shutil.rmtree("raw")
    monkeypatch.setenv("IVME_CACHE", str(Path("other cache").absolute()))
    cli(*common, "data.path=here", "steps=7", "out=run")
    Path("here").rename("there")
    cli("resume", "run", "steps=10", "data.path=there")
    assert outcome("run") == outcome("from_text")
    assert summary("run")["data"] == summary("from_text")["data"]


def test_damage_to_any_file_is_refused_by_its_name_and_changes_nothing(cli, mixed):
    cli("prepare", *mixed, "out=data")
    files = {path: content for path, content in snapshot("data").items() if content}
    assert len(files) == 21
    config = config_of(*mixed[:-1], "data.path=data")
    for turn, (path, whole) in enumerate(sorted(files.items())):
        path.unlink()
        if damaged := [None, whole[:-3], whole[:-3] + b"???"][turn % 3]:
            path.write_bytes(damaged)
        before = snapshot("data")
        with pytest.raises(InputError, match=re.escape(str(path))):
            resolve(config, Sources(), Listener(), machine=ANY_MACHINE)
        assert snapshot("data") == before
        path.write_bytes(whole)
    assert "seq_len=32" in cli("prepare", *mixed[:-1], "data.path=data", "seq_len=16", code=2).err


def test_it_is_written_over_nothing_but_the_same_data(cli, mixed, trained, tiny_text):
    cli("prepare", *mixed, "out=data")
    whole = snapshot("data")
    written("data/prose.tokens/val.bin", "")
    cli("prepare", *mixed, "out=data")
    assert "other data" in cli("prepare", *mixed, "data.val_fraction=0.3", "out=data", code=2).err
    assert "other files" in cli("prepare", *mixed, "out=raw", code=2).err
    assert snapshot("data") == whole and sorted(os.listdir()) == ["data", "raw"]
    options = [*tiny_text, f"init_from={trained}", "data.path=data"]
    assert "not text" in cli("prepare", "data.path=[data,raw]", code=2).err
    assert "another tokenizer" in cli("prepare", *options, code=2).err


def test_records_are_shown_with_the_scored_tokens_marked(cli):
    path = chats("a.jsonl", [{"messages": turns("[b]q\x1b", "é")}] * 9)
    shown = cli("prepare", f"data.path={path}", "tokenizer.name=bytes", "--show", 2).out
    record = "<|im_start|>user\n[b]q\\x1b<|im_end|>\n<|im_start|>assistant\n«é<|im_end|>»\n"
    assert shown.count(record) == 2
    path = chats("b.jsonl", [f"text {number}" for number in range(99)])
    shown = cli("prepare", f"data.path={path}", "tokenizer.name=bytes", "--show", 2).out
    assert "«text 1<|endoftext|>»" in shown and "text 2" not in shown


def test_the_published_mixture_runs_on_local_stand_ins(cli, small):
    names, paths = list(config_of("data=ivme_v3").data.sources), []
    for seed, name in enumerate(names):
        paths.append(f"data.sources.{name}.path={written(f'{name}.txt', prose(900, seed))}")
    cli(*small[:-1], "data=ivme_v3", *paths, "batch_size=25", "steps=4", "out=run")
    rows = [summary("run")["sources"][name]["tokens_seen"] / 32 for name in names]
    assert rows == pytest.approx([46.67, 27.78, 8.89, 7.78, 5.56, 3.32], abs=1.5)
    estimate = estimate_sources(config_of("data=ivme_v3", *paths).data, 1e9)["dclm"]
    assert (estimate.text_bytes, estimate.download_bytes) == (os.path.getsize("dclm.txt"), 0)


@pytest.mark.integration
def test_preparing_does_not_wait_for_torch():
    arguments = ["prepare", f"data.path={written('a.txt', prose(900))}", "tokenizer.name=bytes"]
    run = f"import sys, ivme_train.cli.main as cli; code = cli.main({arguments})"
    subprocess.run(
        [sys.executable, "-c", f"{run}; exit(code or 'torch' in sys.modules)"], check=True
    )

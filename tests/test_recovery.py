"""Damage and refusals: nothing is lost, and one small file never blocks the rest."""

import errno
import json
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import exit_code, outcome, prose, records, snapshot, spawn, summary, write_to_full_disk

from ivme_train.events import Listener
from ivme_train.runs import checkpoint
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.trained import find_weights

FINAL = "checkpoints/step-00000020"


def contents(folder):
    return set(snapshot(folder).values())


@pytest.mark.parametrize("name", ["state.json", "model.safetensors", "optimizer.safetensors"])
def test_the_only_checkpoint_is_set_aside_when_damaged(cli, run, trained, name):
    shutil.rmtree(run / "checkpoints/step-00000016")
    os.truncate(run / FINAL / name, 50)
    (run / FINAL / "notes.txt").write_text("mine")
    before = contents(run / FINAL)
    assert "from step 0" in cli("resume", run, "steps=8").out
    assert before <= contents(run)


def test_shortening_keeps_every_later_checkpoint(cli, small):
    cli(*small, "save_every=5", "keep_checkpoints=9", "out=run")
    before = contents("run/checkpoints")
    cli("resume", "run", "steps=8")
    assert before <= contents("run")


def test_pruning_spares_a_checkpoint_that_holds_a_users_file(cli, run):
    (run / "checkpoints/step-00000016/notes.txt").write_text("mine")
    cli("resume", run, "steps=40", "keep_checkpoints=1")
    assert (run / "checkpoints/step-00000016/notes.txt").exists()


@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES, errno.EMFILE])
def test_a_read_that_fails_is_no_damage(cli, run, monkeypatch, number):
    def failing(path):
        raise OSError(number, os.strerror(number), str(path))

    before = snapshot(run)
    monkeypatch.setattr(checkpoint, "file_sha256", failing)
    assert os.strerror(number) in cli("resume", run, "steps=30", code=1).err
    assert snapshot(run) == before


def test_a_report_replaces_only_a_report(cli, run):
    Path("mine.html").write_text("<!doctype html><p>mine")
    before = snapshot(".")
    for target in ("mine.html", run / FINAL / "model.safetensors", run):
        assert "exists, and is not a" in cli("report", run, "--out", target, code=2).err
    assert snapshot(".") == before
    cli("report", run, "--out", "page.html")
    Path("link.html").symlink_to("page.html")
    cli("report", run, "--out", "link.html")
    assert Path("link.html").is_symlink()


@pytest.mark.parametrize(
    "change", ["decay_frac=0.9", "lr=0.5", "data.path=nowhere", "device=mps", "warmup=50"]
)
def test_a_refused_resume_changes_no_byte(cli, tiny_text, run, change):
    cli(*tiny_text, "init_from=run", "out=child")
    shutil.rmtree(run)
    Path("child/.step.0123abcd.partial").write_text("left by a kill")
    before = snapshot("child")
    cli("resume", "child", "steps=21", change, code=2)
    assert snapshot("child") == before
    assert "from step 16" in cli("resume", "child", "steps=21").out


@pytest.mark.parametrize("name", ["config.yaml", "tokenizer.json", "summary.json"])
@pytest.mark.parametrize("content", [None, b"\xff\x00", b'{"status": "done"}'])
def test_a_run_survives_the_loss_of_one_small_file(cli, run, trained, steps_taken, name, content):
    (run / name).unlink()
    if content is not None:
        (run / name).write_bytes(content)
    cli("resume", run)
    assert outcome(run) == outcome(trained) and not steps_taken
    assert (run / "tokenizer.json").read_bytes() == (trained / "tokenizer.json").read_bytes()
    assert not (run / "earlier").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [("invented_later: 1", "Unknown key invented_later"), ("format_version: 7", "version 7")],
)
def test_a_config_that_we_cannot_use_is_refused_for_its_cause(cli, run, line, cause):
    with (run / "config.yaml").open("a") as config:
        config.write(f"{line}\n")
    before = snapshot(run)
    message = cli("resume", run, "steps=30", code=2).err
    assert cause in message and "config.yaml" in message and "damaged" not in message
    assert snapshot(run) == before


def test_a_model_opens_without_its_config(cli, run):
    (run / "config.yaml").unlink()
    assert cli("sample", run, "the", "--length", 2).out.startswith("the")


@pytest.mark.parametrize(
    ("old", "new", "left"),
    [
        ('"loss"', '"los"', 29),
        ('"grad_norm": ', '"grad_norm": NaN, "was": ', 30),
        ('"loss": ', '"loss": 1e999, "was": ', 29),
        ('"groups": {', '"groups": {"mlp2": 3, ', 29),
    ],
)
def test_one_bad_record_costs_at_most_that_record(cli, run, old, new, left):
    log = run / "metrics.jsonl"
    log.write_text(log.read_text().replace(old, new, 1))
    cli("resume", run, "steps=30")
    assert len(records(run)) == left


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("sweeping", [[], pytest.param(["-m"], marks=pytest.mark.integration)])
def test_a_full_disk_under_stdout_does_not_fail_the_run(small, trained, sweeping):
    assert exit_code(spawn([*sweeping, *small, "out=run"], "log", write_to_full_disk)) == 0
    (result,) = Path("run").rglob("summary.json")
    assert outcome(result.parent) == outcome(trained)
    assert exit_code(spawn(["eval", "run"], "log", write_to_full_disk)) == 1


@pytest.mark.parametrize("text", ["a.txt", "*.txt"])
def test_a_renamed_project_resumes(cli, tiny_text, trained, monkeypatch, text):
    shutil.copytree(trained, "it's [v1]/parent")
    Path("it's [v1]/a.txt").write_text(prose(400), encoding="utf-8")
    monkeypatch.chdir("it's [v1]")
    cli(*tiny_text, f"data.path={text}", "init_from=parent", "out=runs/first")
    monkeypatch.chdir("..")
    Path("it's [v1]").rename("[v2]")
    assert "from step 0" in cli("resume", "[v2]/runs/first", "steps=6").out
    (earlier,) = Path("[v2]/runs/first/earlier").iterdir()
    assert summary("[v2]/runs/first")["steps"] == 6 and "bits" in cli("eval", earlier).out


def test_an_altered_tokenizer_is_not_used_until_a_resume_restores_it(cli, run):
    saved = json.loads((run / "tokenizer.json").read_bytes())
    (run / "tokenizer.json").write_text(json.dumps(saved, indent=2))
    cli("sample", run, "--length", 1)  # only its layout has changed
    vocab = saved["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (run / "tokenizer.json").write_text(json.dumps(saved))
    export = partial(cli, "export", run, "--format", "hf", "--out", "hf")
    assert "ivme-train resume" in export(code=2).err
    assert "tokenizer.json" in cli(f"init_from={run}", code=2).err
    cli("resume", run)
    export()


def test_a_changed_parent_is_refused_and_a_resume_finds_the_old_one(cli, tiny_text, run):
    command = [*tiny_text, "init_from=run"]
    cli(*command, "out=child")
    cli(*command, "decay_frac=0.9", "out=expected")
    cli("resume", run, "steps=30")
    assert "init_from" in cli(*command, "out=child", code=2).err
    assert "from step 0" in cli("resume", "child", "decay_frac=0.9").out
    assert outcome("child") == outcome("expected")


def test_damage_in_the_cache_stops_the_run_until_it_is_resumed(cli, small, trained, monkeypatch):
    monkeypatch.setenv("IVME_CACHE", str(Path("cache").resolve()))
    cli("prepare", *small)
    (path,) = Path("cache").rglob("train.bin")
    path.write_bytes(b"\xff\xff" + path.read_bytes()[2:])
    assert "token cache" in cli(*small, "out=run", code=1).err
    cli("resume", "run")
    assert outcome("run") == outcome(trained)


@pytest.mark.parametrize("size", ["model.layers=1e9", "model.width=1e6", "model.vocab_size=1e12"])
@pytest.mark.parametrize("dry_run", ["true", "false"])
def test_a_model_beyond_the_memory_is_refused_by_its_size(cli, small, size, dry_run):
    message = cli(*small, size, f"dry_run={dry_run}", "out=new/run", code=2).err
    assert "parameters needs over" in message and not Path("new").exists()


def test_planning_does_not_grow_with_the_steps(cli, small, run):
    assert "from step 16" in cli("resume", run, "steps=1e15", "dry_run=true").out
    shown = cli("-m", *small, "steps=1e15", "decay_frac=0.1,0.2", "dry_run=true").out
    assert f"job 1 at step {8 * 10**14 + 1:,}" in " ".join(shown.split())


@pytest.mark.parametrize(
    ("scores", "status", "step"),
    [
        ({16: 3.0, 20: 2.0}, "done", 20),
        ({16: 2.0, 20: 3.0}, "done", 16),
        ({8: 3.0, 16: 2.0}, "stopped", 20),  # cut off while it improved
        ({16: 2.0, 18: 3.0}, "stopped", 16),  # cut off after it had got worse
        ({8: 3.0, 16: 2.0}, "diverged", 16),
        ({}, "stopped", 20),
    ],
)
def test_which_weights_count_as_the_best(run, scores, status, step):
    folder = RunFolder(run)
    folder.log.replace({"step": at, "val_loss": bpb, "val_bpb": bpb} for at, bpb in scores.items())
    folder.write_summary(summary(run) | {"status": status})
    assert find_weights(run, Listener())[1].step == step
    assert find_weights(run, Listener(), "last")[1].step == 20
    os.truncate(run / "checkpoints/step-00000016/model.safetensors", 50)
    assert find_weights(run, Listener())[1].step == 20


def test_a_changed_token_file_is_refused_by_name(cli, small, monkeypatch):
    monkeypatch.setattr("ivme_train.data.read.shards.BLOCK_TOKENS", 16)
    monkeypatch.setattr("ivme_train.data.read.shards.SAMPLED_TOKENS", 16)
    ids = np.random.default_rng(0).integers(0, 256, (2, 2000)).astype("<u2")
    Path("shards").mkdir()
    for name, part in zip("ab", ids, strict=True):
        part.tofile(f"shards/{name}.bin")
    options = [option for option in small if not option.startswith("model.vocab_size")]
    options += ["data.format=tokens", "tokenizer.name=bytes", "data.path=shards"]
    cli(*options, "steps=4", "out=run")

    status, edited = os.stat("shards/b.bin"), ids[1].copy()
    edited[777] ^= 1  # which the fingerprint's sample misses
    edited.tofile("shards/b.bin")
    os.utime("shards/b.bin", ns=(status.st_atime_ns, status.st_mtime_ns))
    for command in (["resume", "run", "steps=5"], ["eval", "run"]):
        assert "token file b.bin has changed" in cli(*command, code=2).err

    os.remove("shards/b.bin")
    ids[1].tofile("shards/renamed.bin")
    cli("resume", "run", "steps=5")

"""A sweep's folder over several commands."""

import json
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    exit_code,
    outcome,
    prose,
    read_json,
    signal_during_step,
    snapshot,
    spawn,
    summary,
)
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from ivme_train.config.identity import THE_RUN, differences
from ivme_train.planning import resolve, sources
from ivme_train.runs.folder import RunFolder
from ivme_train.sweeps import task


def jobs(sweep="sweep"):
    return read_json(Path(sweep, "sweep.json"))["jobs"]


def results(sweep="sweep"):
    return [(job["values"], job["status"], job["weights_sha256"]) for job in jobs(sweep)]


@pytest.fixture
def sweep(cli, small):
    command = ["-m", *small, "lr=0.01,0.02", "out=sweep"]
    cli(*command)
    return command


def after_the_first_job(monkeypatch, change):
    real, changes = task.launch, [change]

    def execute(*arguments):
        summary = real(*arguments)
        while changes:
            changes.pop()()
        return summary

    monkeypatch.setattr(task, "launch", execute)


def test_new_values_join_the_old_ones(cli, small, sweep):
    best = min(jobs(), key=lambda job: job["val_bpb"])
    cli("-m", *small, "lr=1e-5", "out=sweep")
    shown = cli("-m", *small, "lr=1e-4", "decay_frac=0.1,0.3", "out=sweep").out
    assert [tuple(job["values"].values()) for job in jobs()] == [
        (0.01, 0.2),
        (0.02, 0.2),
        (1e-5, 0.2),
        (1e-4, 0.1),
        (1e-4, 0.3),
    ]
    assert len(Path("sweep/leaderboard.csv").read_text().splitlines()) == 6
    assert f"lr={best['values']['lr']} threads" in shown
    assert best["dir"] in cli("export", "sweep", "--format", "hf", "--out", "hf").out


def test_a_new_option_joins_a_swept_group(cli, small):
    cli("-m", *small, "optim=adamw,muon_hybrid", "out=sweep")
    cli("-m", *small, "optim=muon_tuned", "out=sweep")
    assert [job["values"]["optim"] for job in jobs()] == ["adamw", "muon_hybrid", "muon_tuned"]


@pytest.mark.parametrize("content", [None, "", "[]", '{"steps_requested": 1, "jobs": [{}]}'])
def test_a_lost_index_is_made_again(cli, sweep, steps_taken, content):
    before = results()
    for command in (sweep, ["resume", "sweep"]):
        Path("sweep/sweep.json").unlink()
        if content is not None:
            Path("sweep/sweep.json").write_text(content)
        assert "best job" in cli("sample", "sweep", "--length", 1).err
        cli(*command)
        assert results() == before and not steps_taken


@pytest.mark.parametrize(("lost", "steps"), [("config.yaml", 0), ("checkpoints", 20)])
@pytest.mark.parametrize("resuming", [False, True])
def test_a_job_is_trained_again_only_if_its_model_is_gone(
    cli, sweep, steps_taken, lost, steps, resuming
):
    before, job = results(), Path("sweep", jobs()[0]["dir"])
    (job / lost).rename("elsewhere")
    cli(*(["resume", "sweep"] if resuming else sweep))
    assert results() == before and len(steps_taken) == steps
    cli("sample", job, "--length", 1)


@pytest.mark.parametrize(
    ("axis", "released_index"),
    [("lr=0.01,0.02", True), ("optim=adamw,muon_tuned", True), ("optim=adamw,muon_tuned", False)],
)
def test_resume_finishes_a_sweep_from_any_folder(cli, small, monkeypatch, axis, released_index):
    Path("project").mkdir()
    Path("project/a.txt").write_text(prose(400), encoding="utf-8")
    monkeypatch.chdir("project")
    command = ["-m", *small, "data.path=a.txt", axis]
    cli(*command, "out=unbroken")
    stop = partial(signal_during_step, 7, signal.SIGINT)
    assert exit_code(spawn([*command, "out=sweep"], "log", stop)) == 130
    assert "ivme-train resume" in Path("log").read_text()
    if released_index:
        index = {"steps_requested": 40, "jobs": [job | {"config": None} for job in jobs()]}
        Path("sweep/sweep.json").write_text(json.dumps(index))
    monkeypatch.chdir("..")
    Path("project").rename("moved")
    before = snapshot("moved")
    assert "steps: 20 -> 30" in cli("resume", "moved/sweep", "steps=30", code=2).err
    cli("resume", "moved/sweep", "dry_run=true")
    assert snapshot("moved") == before
    cli("resume", "moved/sweep")
    assert results("moved/sweep") == results("moved/unbroken")


def test_text_added_during_a_sweep_reaches_no_job(cli, small, monkeypatch):
    Path("text").mkdir()
    Path("text/a.txt").write_text(prose(400), encoding="utf-8")
    command = ["-m", *small, "data.path=text"]
    cli(*command, "lr=0.01,0.02", "out=quiet")
    after_the_first_job(monkeypatch, lambda: Path("text/b.txt").write_text("the cat " * 99))
    cli(*command, "lr=0.01,0.02", "out=sweep")
    assert results() == results("quiet")
    assert "fingerprint" in cli(*command, "lr=0.04", "out=sweep", code=2).err


def test_a_parent_extended_during_a_sweep_reaches_no_job(cli, tiny_text, run, monkeypatch):
    command = ["-m", *tiny_text, "init_from=run"]
    cli(*command, "lr=0.01,0.02", "out=quiet")
    after_the_first_job(monkeypatch, lambda: cli("resume", run, "steps=30"))
    cli(*command, "lr=0.01,0.02", "out=sweep")
    assert results() == results("quiet")
    assert "init_from" in cli(*command, "lr=0.04", "out=sweep", code=2).err
    last = Path("sweep", jobs()[1]["dir"])
    shutil.rmtree(last / "checkpoints")
    cli("resume", "sweep")
    assert outcome(last) == outcome(Path("quiet", jobs()[1]["dir"]))


def test_the_folder_is_locked_before_the_data_is_prepared(cli, small, monkeypatch):
    real, messages = sources.prepare, []

    def prepare(*arguments):
        monkeypatch.setattr(sources, "prepare", real)
        messages.append(cli(*small, "out=sweep", code=2).err)
        return real(*arguments)

    monkeypatch.setattr(sources, "prepare", prepare)
    cli("-m", *small, "out=sweep")
    assert "in use" in messages[0]


def test_jobs_that_differ_in_plain_values_are_composed_once(cli, small, monkeypatch):
    real, calls = ConfigLoaderImpl.load_sweep_config, []
    counted = lambda *arguments: calls.append(1) or real(*arguments)  # noqa: E731
    monkeypatch.setattr(ConfigLoaderImpl, "load_sweep_config", counted)
    axes = ["optim=muon_hybrid,muon_tuned", "lr=0.01,0.02", "adamw_lr=${lr}", "seed=0,1"]
    cli("-m", *small, *axes, "dry_run=true")
    assert len(calls) == 2
    cli("-m", *small, *axes[1:3], "out=sweep")
    for job in jobs():
        saved = Path("sweep", job["dir"], "config.yaml").read_text()
        assert f"adamw_lr: {job['values']['lr']}\n" in saved


@pytest.fixture
def released():
    """The command of a released sweep, in which one job is done, one stopped and two pending."""
    shutil.copytree(ROOT / "tests/fixtures/52eb3b9", ".", dirs_exist_ok=True)
    common = [o for o in jobs()[0]["overrides"] if not o.startswith(("lr=", "decay_frac="))]
    return ["-m", *common, "lr=0.01,0.02", "decay_frac=0.2,0.5"]


@pytest.mark.parametrize("resuming", [False, True])
def test_a_released_sweep_ends_as_its_release_would_have_ended_it(cli, released, resuming):
    finished = summary(Path("sweep", jobs()[0]["dir"]))
    shown = cli(*(["resume", "sweep"] if resuming else released)).out
    expected = {
        name: job["val_bpb"] for name, job in read_json(Path("expected.json"))["sweep"].items()
    }
    assert {job["dir"]: job["val_bpb"] for job in jobs()} == pytest.approx(expected, rel=1e-4)
    assert summary(Path("sweep", jobs()[0]["dir"])) == finished
    assert "Validation text 2" not in shown and "  ivme-train " not in shown


def test_a_value_that_joins_a_released_sweep_gets_its_settings_and_its_split(cli, released):
    cli(*released[:-2], "lr=0.04", "decay_frac=0.2")
    old, new = (Path("sweep", jobs()[number]["dir"]) for number in (0, -1))
    changes = differences(RunFolder(old).spec(), RunFolder(new).spec(), *THE_RUN)
    assert changes == {"lr": (0.01, 0.04)}
    assert summary(new)["data"]["val_digest"] == summary(old)["data"]["val_digest"]
    assert "seed: 0 -> 1" in cli(*released, "seed=1", "optim=muon_hybrid", code=2).err


def test_a_config_may_name_the_sweeper_by_its_released_path(cli, small):
    sweeper = "hydra.sweeper._target_=ivme_train.cli.hydra_edge.TrunkSweeper"
    assert "11 saved" in cli("-m", *small, sweeper, "decay_frac=0.2,0.5", "dry_run=true").out


def test_a_job_is_resolved_once(cli, small, monkeypatch):
    real, calls = resolve.choose_spec, []
    monkeypatch.setattr(resolve, "choose_spec", lambda *a, **k: calls.append(1) or real(*a, **k))
    cli("-m", *small, "steps=4", "lr=0.01,0.02", "out=sweep")
    assert len(calls) == 2 and [job["status"] for job in jobs()] == ["done", "done"]

import itertools
import json
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from helpers import (
    EVERY_LEVER,
    checkpoint_steps,
    die_at_sync,
    exit_code,
    limit_file_size,
    logged_lines,
    outcome,
    prose,
    records,
    signal_during_step,
    spawn,
    summary,
    wait_for,
)

import ivme_train
from ivme_train.training.gradients import Gradients


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(EVERY_LEVER, marks=pytest.mark.integration),
        ["optim=muon_tuned", "decay_frac=0.2"],
        pytest.param(["optim=adamw", "precision=bf16"], marks=pytest.mark.integration),
    ],
)
def test_many_interruptions_equal_an_unbroken_run(cli, small, options):
    options = [
        *small,
        *options,
        "steps=40",
        "threads=2",
        "micro_batch_size=2",
        "eval_every=9",
        "save_every=4",
    ]
    cli(*options, "out=unbroken")
    assert summary("unbroken")["data"]["train_tokens"] < 40 * 4 * 32  # an epoch ends on the way
    stops = [
        (2, signal.SIGINT, 130),
        (11, signal.SIGKILL, -9),
        (18, signal.SIGTERM, 143),
        (35, signal.SIGUSR1, 143),
        (39, signal.SIGKILL, -9),
    ]
    for step, number, code in stops:
        assert (
            exit_code(
                spawn([*options, "out=run"], "log", partial(signal_during_step, step, number))
            )
            == code
        )
        if code > 0:
            assert (summary("run")["status"], checkpoint_steps("run")[-1]) == ("stopped", step)
    assert f"ivme-train resume {Path('run').resolve()}" in Path("log").read_text()
    cli("resume", "run")
    assert outcome("run") == outcome("unbroken")


def kill_at_every_sync(command, prepare):
    """Yields after each kill, until the command gets through all its syncs."""
    for count in itertools.count(1):
        shutil.rmtree("run", ignore_errors=True)
        prepare()
        code = exit_code(spawn(command, "log", partial(die_at_sync, count)))
        if code != -signal.SIGKILL:
            assert code == 0 and count > 1
            return
        yield


@pytest.mark.integration
def test_a_kill_inside_any_write_loses_nothing(cli, small):
    command = [*small, "steps=3", "warmup=1", "keep_checkpoints=1", "save_every=1", "decay_frac=0"]
    cli(*command, "out=unbroken")
    for _ in kill_at_every_sync([*command, "out=run"], lambda: None):
        cli(*command, "out=run")
        assert outcome("run") == outcome("unbroken") and not list(Path("run").rglob("*.partial"))


@pytest.mark.integration
def test_a_kill_while_extending_loses_nothing(cli, small):
    cli(*small, "steps=4", "warmup=1", "eval_every=9", "out=short")
    cli(*small, "steps=6", "warmup=1", "eval_every=9", "out=fresh")
    extend = ["resume", "run", "steps=6"]
    for _ in kill_at_every_sync(extend, lambda: shutil.copytree("short", "run")):
        cli(*extend)
        (earlier,) = Path("run/earlier").iterdir()
        assert outcome("run") == outcome("fresh") and outcome(earlier) == outcome("short")


def test_a_second_ctrl_c_exits_at_once(cli, small, trained):
    twice = partial(signal_during_step, 12, signal.SIGINT, signal.SIGINT)
    assert exit_code(spawn([*small, "save_every=5", "out=run"], "log", twice)) == 130
    assert checkpoint_steps("run") == [5, 8, 10]  # with the best so far
    cli("resume", "run")
    assert outcome("run") == outcome(trained)


@pytest.mark.parametrize(
    ("first", "then", "restart"),
    [
        ([], ["steps=40"], 16),
        ([], ["decay_frac=0.1"], 16),
        ([], ["schedule.decay_shape=sqrt"], 16),
        ([], ["decay_frac=0.5"], 0),
        (["decay_frac=0", "log_every=3", "eval_every=7"], ["steps=31"], 20),
        (["save_every=5", "keep_checkpoints=9"], ["steps=14"], 10),
    ],
)
def test_a_changed_schedule_equals_a_fresh_run(cli, small, first, then, restart):
    cli(*small, *first, "out=run")
    before = outcome("run")
    assert f"from step {restart}." in cli("resume", "run", *then, "dry_run=true").out
    assert f"from step {restart}." in cli("resume", "run", *then).out
    cli(*small, *first, *then, "out=fresh")
    (earlier,) = Path("run/earlier").iterdir()
    assert outcome("run") == outcome("fresh") and outcome(earlier) == before
    cli("sample", earlier, "--length", 3)


def test_shortening_an_unfinished_run_keeps_what_it_had_trained(cli, run, trained):
    (run / "summary.json").unlink()
    cli("resume", run, "steps=5")
    (earlier,) = (run / "earlier").iterdir()
    assert torch.equal(ivme_train.load(earlier)[0].head, ivme_train.load(trained)[0].head)


def test_extending_keeps_the_default_warmup(cli, small):
    cli(*small, "warmup=null", "out=run")
    cli("resume", "run", "steps=40")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["warmup"] == 4


def test_the_micro_batch_is_kept_until_a_resume_changes_it(cli, small):
    cli(*small, "micro_batch_size=2", "out=run")
    Path("run/summary.json").unlink()
    assert "bit-exact" not in cli(*small, "out=run").err
    assert (
        "micro_batch_size 2 -> None"
        in cli("resume", "run", "steps=30", "micro_batch_size=null").err
    )


def test_resume_after_moving_the_run_and_the_text_and_losing_the_cache(cli, small, monkeypatch):
    Path("a.txt").write_text(prose(400), encoding="utf-8")
    cli(*small, "data.path=a.txt", "out=run")
    cli(*small, "data.path=a.txt", "steps=40", "out=fresh")
    Path("elsewhere").mkdir()
    Path("run").rename("elsewhere/moved")
    monkeypatch.chdir("elsewhere")
    monkeypatch.setenv("IVME_CACHE", "empty")
    cli("resume", "moved", "steps=30")
    Path("../a.txt").rename("b.txt")
    cli("resume", "moved", "steps=40", "data.path=b.txt")
    assert outcome("moved") == outcome("../fresh")


def test_a_done_run_is_left_alone(cli, small, run):
    def stamps():
        return {p: p.stat().st_mtime_ns for p in run.rglob("*.*") if p.name != ".lock"}

    before = stamps()
    assert "done already" in cli(*small, "log_every=5", f"out={run}").out
    assert "done already" in cli("resume", run).out
    assert stamps() == before


def test_other_settings_are_refused_by_name(cli, small, run, trained):
    message = cli(*small, "lr=0.5", "seed=3", f"out={run}", code=2).err
    assert "lr: 0.02 -> 0.5" in message and "seed: 0 -> 3" in message
    assert "ivme-train resume" in cli(*small, "steps=30", f"out={run}", code=2).err
    assert "batch_size" in cli("resume", run, "batch_size=8", code=2).err
    assert "lr: 0.02" in cli("resume", run, "lr=0.5", "dry_run=true", code=2).err
    (run / "config.yaml").write_text(
        (run / "config.yaml").read_text().replace("lr: 0.02", "lr: 0.03")
    )
    assert "lr: 0.02 -> 0.03" in cli("resume", run, "steps=30", code=2).err
    assert outcome(run) == outcome(trained)


def test_changed_data_is_refused(cli, small):
    Path("a.txt").write_text(prose(400), encoding="utf-8")
    cli(*small, "data.path=a.txt", "out=run")
    Path("a.txt").write_text(prose(400, seed=1), encoding="utf-8")
    assert "fingerprint" in cli("resume", "run", "steps=30", code=2).err


def test_a_live_run_is_locked(cli, small):
    process = spawn([*small, "steps=100000", "out=run"], "log")
    try:
        wait_for(lambda: logged_lines("run") > 2)
        assert "in use" in cli("resume", "run", code=2).err
        assert "running" in cli("report", "run").out
    finally:
        process.terminate()
    assert exit_code(process) == 143


@pytest.mark.parametrize("name", ["notes.txt", "sweep.json", "config.yaml", "checkpoints/mine.pt"])
def test_a_users_own_folder_is_never_touched(cli, small, name):
    Path("mine", name).parent.mkdir(parents=True)
    Path("mine", name).write_text("precious")
    assert "other files" in cli(*small, "out=mine", code=2).err
    assert "other files" in cli("-m", *small, "lr=0.1,0.2", "out=mine", code=2).err
    assert [p.read_text() for p in Path("mine").rglob("*") if p.is_file()] == ["precious"]


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "state.json"])
@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(cli, run, trained, name, damage):
    path = run / "checkpoints/step-00000020" / name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink()
    if damage != "delete":
        path.write_bytes(content if damage == "flip" else content[:100])
    shown = cli("resume", run)
    assert "damaged" in shown.err and "from step 16" in shown.out
    assert outcome(run) == outcome(trained)


def test_weights_survive_a_resume_without_the_optimizers_state(cli, run, trained):
    for path in run.glob("checkpoints/*/optimizer.safetensors"):
        path.unlink()
    assert "from step 0" in cli("resume", run, "steps=30").out
    (earlier,) = (run / "earlier").iterdir()
    assert outcome(earlier) == outcome(trained)


def test_a_newer_format_is_refused_by_name(cli, run):
    state = run / "checkpoints/step-00000020/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 7}))
    with (run / "config.yaml").open("a") as config:
        config.write("invented_later: 1\n")
    assert "format version 7" in cli("resume", run, code=2).err


def test_a_strangers_config_stays_data(cli, run, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["data"]["path"] = ["${oc.env:SECRET}"]
    (run / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    assert "${oc.env:SECRET}" in cli("resume", run, "steps=30", code=2).err
    (run / "config.yaml").write_text("lr: !!python/object/apply:os.mkdir [executed]")
    cli("sample", run, "--length", 1)
    assert not Path("executed").exists()


def test_which_checkpoints_are_kept(cli, small):
    cli(*small, "save_minutes=1e-9", "keep_checkpoints=2", "decay_frac=0.5", "out=run")
    assert checkpoint_steps("run") == [10, 19, 20]


def poison(monkeypatch, steps):
    real, calls = Gradients.backward, iter(range(1, 10**6))

    def backward(self, *arguments):
        loss = real(self, *arguments)
        if next(calls) in steps:
            self.model.blocks[0].mlp.up.weight.grad[0, 0] = torch.inf
        return loss

    monkeypatch.setattr(Gradients, "backward", backward)


def test_a_bad_step_is_skipped_whole(cli, small, monkeypatch):
    poison(monkeypatch, {7})
    assert (
        "skipped"
        in cli(*small, "log_every=5", "save_every=1", "keep_checkpoints=99", "out=run").err
    )
    for name in ("model.safetensors", "optimizer.safetensors"):
        six, seven, eight = (
            Path(f"run/checkpoints/step-{s:08d}", name).read_bytes() for s in (6, 7, 8)
        )
        assert six == seven != eight
    (skipped,) = records("run", "skipped")
    assert (skipped["step"], skipped["grad_norm"], skipped["groups"]["mlp"]["update_rms"]) == (
        7,
        None,
        0,
    )
    assert summary("run")["skipped_steps"] == 1


def test_steady_failure_is_divergence(cli, small, monkeypatch):
    poison(monkeypatch, range(5, 999, 2))
    cli(*small, "steps=500", "out=run", code=1)
    # Each pair of steps from 5 on leaves half a strike, and the 39th bad step brings the 20th.
    result = summary("run")
    assert (result["status"], result["steps"], result["skipped_steps"]) == ("diverged", 81, 39)


@pytest.mark.parametrize("rate", ["100", "1e30"])
def test_divergence_names_the_group_whatever_is_logged(cli, small, rate):
    for every in (1, 1000):
        blown = [
            f"optim.groups.embedding.lr_scale={rate}",
            "adamw_lr=1",
            "optim.groups.norms.lr_scale=0",
        ]
        message = cli(
            *small, *blown, "steps=500", f"log_every={every}", f"out=run{every}", code=1
        ).err
        assert "'embedding'" in message and "adamw_lr" in message
    assert (
        summary("run1")["steps"]
        == summary("run1000")["steps"]
        == records("run1000")[-1]["step"]
        < 40
    )


def test_a_blow_up_in_the_last_step_is_divergence(cli, small):
    message = cli(*small, "steps=1", "warmup=0", "adamw_lr=100", "out=run", code=1).err
    assert "diverged by step 1" in message and summary("run")["status"] == "diverged"


def test_memorising_a_small_text_is_not_divergence(cli, small):
    Path("a.txt").write_text(prose(60), encoding="utf-8")
    Path("b.txt").write_text(prose(60, seed=1), encoding="utf-8")
    texts = ["data.path=a.txt", "data.val_path=b.txt"]
    assert "memorise" in cli(*small, *texts, "optim=muon_tuned", "steps=150", "out=run").err
    assert summary("run")["val_loss"] > 1.2 * records("run")[0]["loss"]


def test_a_full_disk_keeps_the_last_checkpoint(cli, small, run):
    assert (
        exit_code(spawn(["resume", run, "steps=30"], "log", partial(limit_file_size, 60_000))) == 1
    )
    message = Path("log").read_text()
    assert "disk space" in message and "step 16 is intact" in message and "Traceback" not in message
    cli("resume", run)
    cli(*small, "steps=30", "out=fresh")
    assert outcome(run) == outcome("fresh")


def test_an_unwritable_folder(cli, small):
    Path("file").touch()
    assert "Cannot write" in cli(*small, "out=file/run", code=2).err


def test_out_of_memory_suggests_a_micro_batch(cli, run, monkeypatch):
    monkeypatch.setattr(Gradients, "backward", lambda *_: torch.empty(2**55))
    assert "micro_batch_size=2" in cli("resume", run, "steps=30", code=1).err
    assert summary(run)["status"] == "failed" and checkpoint_steps(run) == [16]

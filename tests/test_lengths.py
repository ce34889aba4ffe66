"""Lengths in tokens, epochs and minutes, finishing early, and the best weights."""

import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from helpers import (
    checkpoint_steps,
    exit_code,
    outcome,
    prose,
    read_json,
    records,
    signal_during_step,
    snapshot,
    spawn,
    summary,
)
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import ivme_train
from ivme_train.config.run import RunSpec
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import schedule_of
from ivme_train.training.clock import CLOSING_SECONDS, fixed_if_due
from ivme_train.training.trainer import Trainer


def saved(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


@pytest.fixture
def endless(small):
    return [option for option in small if not option.startswith("steps=")]


@pytest.fixture
def a_second_a_step(monkeypatch):
    """Time passes only in steps, so that what a run chooses does not depend on the machine."""
    real, now = Trainer.train_step, [0.0]

    def step(*arguments):
        now[0] += 1
        return real(*arguments)

    monkeypatch.setattr(Trainer, "train_step", step)
    monkeypatch.setattr("ivme_train.planning.cost.step_seconds", lambda *_: 1.0)
    monkeypatch.setattr("ivme_train.planning.this_machine._remembered", lambda *_: 1e11)
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: now[0])
    return now


def test_tokens_and_epochs_end_as_steps(cli, endless, trained):
    cli(*endless, f"tokens={20 * 4 * 32}", "out=run")
    assert outcome("run") == outcome(trained) and saved("run")["tokens"] is None
    windows = (summary("run")["data"]["train_tokens"] - 1) // 32
    assert "repeat 4 steps" in cli("resume", "run", "epochs=2").out
    assert saved("run")["steps"] == summary("run")["steps"] == -(-2 * windows // 4)


@pytest.mark.parametrize("two", [["steps=500", "minutes=1"], ["tokens=9", "epochs=1"]])
def test_two_lengths_are_refused(cli, endless, run, two):
    assert "one of steps, tokens" in cli(*endless, *two, code=2).err
    assert "one of steps, tokens" in cli("resume", run, *two, code=2).err


@pytest.mark.parametrize("shape", ["decay_frac=0.7", "decay_frac=0", "schedule=cosine"])
def test_minutes_end_on_time_as_the_run_of_those_steps(cli, endless, a_second_a_step, shape):
    command = [*endless, shape, "minutes=0.8", "out=run"]
    shown, steps = cli(*command).out, summary("run")["steps"]
    assert 0.9 * 48 <= a_second_a_step[0] <= 48
    assert (f"steps={steps} " in shown) == (shape != "decay_frac=0")
    assert (saved("run")["steps"], saved("run")["minutes"]) == (steps, None)
    assert "done already" in cli(*command).out
    cli(*endless, shape, f"steps={steps}", "out=plain")
    assert outcome("run") == outcome("plain")


@pytest.mark.parametrize("recipe", [[], ["recipe=quick", "softmax_samples=16"]])
def test_minutes_leave_time_to_validate(cli, endless, a_second_a_step, monkeypatch, recipe):
    """Validation takes as long as its counted FLOPs would take in steps."""
    flops = {}

    def counted(function):
        def call(*arguments):
            if function is step and step in flops:  # every step has the same FLOPs
                return function(*arguments)
            with FlopCounterMode(display=False) as counter:
                result = function(*arguments)
            flops[function] = counter.get_total_flops()
            if function is validate:
                a_second_a_step[0] += flops[validate] / flops[step]
            return result

        return call

    step, validate = Trainer.train_step, Trainer.score
    monkeypatch.setattr(Trainer, "train_step", counted(step))
    monkeypatch.setattr(Trainer, "score", counted(validate))
    sizes = ["model.vocab_size=2048", "batch_size=16", "optim=adamw", "eval_every=null"]
    Path("val.txt").write_text(prose(6000, seed=1), encoding="utf-8")
    cli(*endless, *recipe, *sizes, "data.val_path=val.txt", "minutes=1", "out=run")
    assert 0.9 * 60 <= a_second_a_step[0] <= 60


@pytest.mark.parametrize("minutes", [0.7, 0.85, 1])
def test_at_a_constant_rate_minutes_end_within_3_percent(
    cli, endless, a_second_a_step, monkeypatch, minutes
):
    """The machine slows down, and a validation takes a tenth of the time."""
    step, score = Trainer.train_step, Trainer.score

    def slowing(self, number):
        a_second_a_step[0] -= 0.7 if number < 20 else 0.3
        return step(self, number)

    def slow_score(self):
        a_second_a_step[0] += 6
        return score(self)

    monkeypatch.setattr(Trainer, "train_step", slowing)
    monkeypatch.setattr(Trainer, "score", slow_score)
    cli(*endless, "decay_frac=0", "eval_every=20", f"minutes={minutes}", "out=run")
    assert a_second_a_step[0] + CLOSING_SECONDS == pytest.approx(60 * minutes, rel=0.03)


def test_finish_ends_an_averaged_run_at_once(cli, endless, steps_taken, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_step", Trainer.train_step)
        signal_during_step(9, signal.SIGINT)
        cli(*endless, "decay_frac=0", "weight_average=true", "minutes=600", "out=run", code=130)
    cli("resume", "run", "--finish")
    assert (summary("run")["status"], len(steps_taken)) == ("done", 10)


def test_minutes_count_over_all_resumes(cli, endless, a_second_a_step, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_step", Trainer.train_step)
        signal_during_step(10, signal.SIGINT)
        cli(*endless, "minutes=0.5", "out=run", code=130)
    before = snapshot("run")
    assert "took 10 s" in cli("resume", "run", "minutes=0.1", code=2).err
    assert snapshot("run") == before
    for minutes, command in ((0.5, []), (1, ["minutes=1"])):
        cli("resume", "run", *command)
        assert 60 * minutes - 4 <= a_second_a_step[0] <= 60 * minutes
    cli(*endless, f"steps={summary('run')['steps']}", "out=plain")
    assert outcome("run") == outcome("plain")


@pytest.mark.parametrize("warmup", [0, 4])
@pytest.mark.parametrize("shape", ["decay_frac=1", "schedule=cosine"])
def test_minutes_extend_a_run_with_no_stable_phase(cli, endless, a_second_a_step, shape, warmup):
    command = [*endless, shape, f"warmup={warmup}", "save_every=1", "keep_checkpoints=9"]
    cli(*command, "steps=8", "out=run")
    cli("resume", "run", "minutes=0.4")
    cli(*command, f"steps={summary('run')['steps']}", "out=plain")
    assert summary("run")["steps"] > 8 and outcome("run") == outcome("plain")


def test_more_epochs_reshape_a_run_that_finished_early(cli, endless):
    cli(*endless, "minutes=60", "most_epochs=0.5", "out=run")
    steps = summary("run")["steps"]
    assert "most_epochs" in cli(*endless, "minutes=60", "most_epochs=1", "out=run", code=2).err
    cli("resume", "run", "minutes=60", "most_epochs=1")
    assert summary("run")["steps"] in (2 * steps - 1, 2 * steps)


def test_each_job_of_a_sweep_gets_its_minutes(cli, endless, a_second_a_step):
    command = ["-m", *endless, "minutes=0.2", "out=sweep"]
    for _ in range(2):
        cli(*command, "decay_frac=0.2,0.5")
        assert 24 - 2 * 4 <= a_second_a_step[0] <= 24
    cli(*command, "decay_frac=0.1")
    assert read_json(Path("sweep/sweep.json"))["steps_requested"] == a_second_a_step[0]


def test_an_eager_run_that_is_short_of_time_is_not_told_to_stop_compiling(
    cli, endless, a_second_a_step
):
    shown = cli(*endless, "minutes=0.2", "warmup=20", "compile=false", "out=run").text
    assert "almost no time to train. Raise minutes." in shown


def test_a_budget_below_the_set_up_is_refused(cli, endless):
    assert "Set-up alone" in cli(*endless, "minutes=0.01", "out=run", code=2).err
    assert not Path("run").exists()


@given(st.floats(0, 1), st.integers(0, 9), st.lists(st.integers(1, 99), min_size=120, max_size=120))
def test_whatever_the_pace_no_step_has_the_wrong_rate(trained, decay_frac, warmup, estimates):
    open_end = {"steps": None, "minutes": 1, "decay_frac": decay_frac, "warmup": warmup}
    spec = RunSpec.of(RunFolder(trained).spec(), **open_end)
    step, fixed = next(
        (step, fixed)
        for step, estimate in enumerate(estimates, 1)
        if (fixed := fixed_if_due(spec, step, estimate))
    )
    assert fixed.steps > step and schedule_of(spec).shared_steps(schedule_of(fixed)) >= step


def test_finish_decays_from_the_newest_step(cli, endless, steps_taken):
    stop = partial(signal_during_step, 22, signal.SIGINT)
    assert exit_code(spawn([*endless, "minutes=600", "out=run"], "log", stop)) == 130
    cli("resume", "run", "--finish")
    assert [r["phase"] for r in records("run")][21:] == ["stable"] + ["decay"] * 6
    assert len(steps_taken) == 6 and not Path("run/earlier").exists()
    assert "done already" in cli("resume", "run", "--finish").out
    cli(*endless, "steps=28", f"decay_frac={saved('run')['decay_frac']}", "out=plain")
    assert outcome("run") == outcome("plain")


def test_short_runs_validate_early_unless_told_when(cli, small, trained):
    assert [r["step"] for r in records(trained, "val_loss")] == [4, 8, 12, 16, 20]
    cli(*small, "eval_every=250", "out=run")
    assert [r["step"] for r in records("run", "val_loss")] == [20]


@pytest.fixture
def overfitting(small):
    Path("a.txt").write_text(prose(60), encoding="utf-8")
    Path("b.txt").write_text(prose(60, seed=1), encoding="utf-8")
    texts = ["data.path=a.txt", "data.val_path=b.txt"]
    return [
        *small,
        *texts,
        "optim=muon_tuned",
        "model.qk_norm=true",
        "steps=70",
        "keep_checkpoints=1",
        "log_every=10",
    ]


def test_the_best_weights_are_kept_and_open_everywhere(cli, overfitting, tiny_text):
    shown = cli(*overfitting, "decay_frac=0.1", "save_every=9", "out=run").out
    best = min(records("run", "val_bpb"), key=lambda record: record["val_bpb"])
    step, result = best["step"], summary("run")
    assert (result["best_step"], result["best_val_bpb"]) == (step, best["val_bpb"])
    assert checkpoint_steps("run") == [step, 63, 70] and f"Overfitting since step {step}" in shown
    folder = f"run/checkpoints/step-{step:08d}"
    for named in (["run"], ["run", "--step", "best"], ["run", "--step", step], [folder]):
        scores = read_json(cli("eval", *named, "--json").out)
        assert scores["val_bpb"] == pytest.approx(best["val_bpb"], rel=1e-5)
    last = cli("eval", "run", "--step", "last", "--json")
    assert read_json(last.out)["val_bpb"] == pytest.approx(result["val_bpb"], rel=1e-5)
    assert result["val_bpb"] > best["val_bpb"] + 0.01 and "best weights" not in last.text
    shown = cli("export", "run", "--format", "hf", "--out", "hf").text
    assert f"best weights, from step {step} of 70" in shown and "--step last" in shown
    assert f"{best['val_bpb']:.4f}" in Path("hf/README.md").read_text(encoding="utf-8")
    cli(*tiny_text, "init_from=run", "steps=1", "warmup=1", "out=child")  # at a rate of 0
    stored = load_file(f"{folder}/model.safetensors")["embed.weight"]
    for name in ("run", "child"):
        assert torch.equal(ivme_train.load(name)[0].embed.weight, stored)
    assert f"{step}, 63, 70" in cli("sample", "run", "--step", 5, code=2).err
    cli("resume", "run", "steps=80")
    assert summary("run")["best_step"] == step


def test_a_branch_and_a_killed_run_keep_the_same_best(cli, overfitting):
    cli(*overfitting, "decay_frac=0.3", "out=alone")
    cli("-m", *overfitting, "decay_frac=0.1,0.3", "out=sweep")
    command = [*overfitting, "decay_frac=0.3", "out=killed"]
    assert exit_code(spawn(command, "log", partial(signal_during_step, 60, signal.SIGKILL))) == -9
    cli(*command)
    for other in ("killed", next(Path("sweep").glob("decay_frac_0.3*"))):
        assert summary(other)["best_step"] == summary("alone")["best_step"] < 49
        assert checkpoint_steps(other) == checkpoint_steps("alone")


def test_a_run_that_still_improves_says_how_to_go_on(cli, small):
    assert f"resume {Path('run').resolve()} steps=40" in cli(*small, "out=run").out
    assert summary("run")["best_step"] == 20

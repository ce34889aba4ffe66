import csv
import gc
import os
import re
import shlex
import signal
import subprocess
import sys
import weakref
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import (
    checkpoint_steps,
    exit_code,
    logged_lines,
    outcome,
    prose,
    read_json,
    schedules,
    signal_during_step,
    spawn,
    summary,
    wait_for,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from ivme_train.planning import resolve
from ivme_train.runs.entries import Entry
from ivme_train.runs.ranking import rank
from ivme_train.sweeps.task import own_slot
from ivme_train.sweeps.trunks import plan
from ivme_train.training.trainer import Trainer


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from("ab"), schedules), max_size=12))
def test_every_job_gets_its_own_rates_and_no_step_is_computed_twice(jobs):
    paths, computed = {}, Counter()
    for wave in plan(jobs):
        earlier = dict(paths)
        for job in wave:
            family, schedule = jobs[job.job]
            rates = [family, *map(schedule.multiplier, range(schedule.steps))]
            path = earlier[job.parent.job][: job.start + 1] if job.parent else [family]
            assert not job.parent or job.start in job.parent.branch_points
            for rate in rates[job.start + 1 :]:
                path = [*path, rate]
                computed[tuple(path)] += 1
            assert path == rates
            paths[job.job] = path
    assert len(paths) == len(jobs) and set(computed.values()) <= {1}


def index(sweep="sweep"):
    return read_json(Path(sweep, "sweep.json"))


def assert_jobs_equal_lone_runs(cli, *extra):
    for number, job in enumerate(index()["jobs"]):
        cli(*job["overrides"], *extra, f"out=alone{number}")
        assert outcome(Path("sweep", job["dir"])) == outcome(f"alone{number}")
        assert checkpoint_steps(Path("sweep", job["dir"])) == checkpoint_steps(f"alone{number}")


@pytest.mark.parametrize(
    "axes",
    [
        ["decay_frac=0,0.4", "steps=10,20"],
        ["schedule.decay_shape=choice(linear,sqrt)", "schedule.final_lr_ratio=0,1", "steps=10"],
        ["schedule=wsd,cosine", "optim=muon_tuned"],
    ],
)
def test_each_job_equals_the_same_run_alone(cli, small, steps_taken, axes):
    cli("-m", *small, "log_every=3", "eval_every=4", *axes, "out=sweep")
    assert len(steps_taken) == index()["steps_computed"] < index()["steps_requested"]
    assert_jobs_equal_lone_runs(cli)


def test_four_decays_cost_1_9_runs_and_are_ranked(cli, small, steps_taken):
    shown = cli(*small, "steps=50", "-m", "decay_frac=0.1,0.2,0.3,0.4", "out=sweep").out
    assert len(steps_taken) == 95 - 3  # a decay's first step still has the full rate
    with open("sweep/leaderboard.csv") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["val_bpb"]) for row in rows] == sorted(
        job["val_bpb"] for job in index()["jobs"]
    )
    progress = shown.partition("saved by sharing")[2].partition("rank")[0].strip().splitlines()
    assert [line[:5] for line in progress[1:]] == ["[1/4]", "[2/4]", "[3/4]", "[4/4]"]
    assert f"decay_frac={rows[0]['decay_frac']}  done: {float(rows[0]['val_bpb']):.4f}" in shown
    assert "lr" not in rows[0] and Path("sweep/report.html").exists()
    cli(*shlex.split(re.search(r"^  ivme-train (.*)", shown, re.MULTILINE)[1]), "out=again")
    assert outcome("again") == outcome(Path("sweep", rows[0]["dir"]))
    assert rows[0]["dir"] in cli("sample", "sweep", "--length", 2).err


def test_a_wider_sweep_reuses_finished_jobs_and_their_trunks(cli, small, steps_taken):
    cli("-m", *small, "decay_frac=0.2,0.5", "out=sweep")
    steps_taken.clear()
    cli("-m", *small, "decay_frac=0.1,0.2,0.5", "out=sweep")
    assert len(steps_taken) == 4
    assert_jobs_equal_lone_runs(cli)
    assert (
        "seed: 0 -> 1" in cli("-m", *small, "seed=1", "decay_frac=0.2,0.5", "out=sweep", code=2).err
    )


def test_an_extended_job_keeps_the_result_that_the_sweep_gave_it(cli, small, steps_taken):
    command = ["-m", *small, "lr=0.001,0.02", "out=sweep"]
    cli(*command)
    before = index()
    loser = Path("sweep", before["jobs"][0]["dir"])
    cli("resume", loser, "steps=100")
    assert f"{before['jobs'][0]['val_bpb']:.4f}" in cli("report", "sweep").out
    steps_taken.clear()
    for _ in range(2):
        cli(*command)
    assert [job["val_bpb"] for job in index()["jobs"]] == [job["val_bpb"] for job in before["jobs"]]
    assert not steps_taken and checkpoint_steps(loser) == [16, 80, 100]


def test_a_second_text_reuses_the_first_ones_job_and_stays(cli, small, steps_taken):
    Path("b.txt").write_text(prose(900, seed=1), encoding="utf-8")
    cli("-m", *small, "out=sweep")
    cli("-m", *small[:-1], f"{small[-1]},b.txt", "out=sweep")
    assert len(steps_taken) == 40
    assert "b.txt" in cli("-m", *small, "out=sweep").out and len(steps_taken) == 40


def test_seeds_are_ranked_by_their_mean_and_a_diverged_one_counts():
    scores = {"lucky": [1.0, 3.0], "steady": [1.5, 1.6], "fragile": [0.5, None]}
    entries = [
        Entry(None, {"k": k, "seed": seed}, "done" if bpb else "diverged", {"val_bpb": bpb})
        for k, both in scores.items()
        for seed, bpb in enumerate(both)
    ]
    assert [row.values["k"] for row in rank(entries)] == ["steady", "lucky", "fragile"]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_sweep_finishes_what_is_missing(cli, small, steps_taken, number, code):
    command = ["-m", *small, "decay_frac=0.1,0.3,0.5", "out=sweep"]
    assert exit_code(spawn(command, "log", partial(signal_during_step, 17, number))) == code
    cli(*command)
    assert len(steps_taken) == (3 if code > 0 else 5) + 5 + 9
    assert_jobs_equal_lone_runs(cli)


def test_divergence_is_a_result_and_failure_is_not(cli, small, monkeypatch):
    shown = cli("-m", *small, "adamw_lr=1e4,0.001", "steps=40,50", "out=sweep").out
    statuses = sorted((job["values"]["adamw_lr"], job["status"]) for job in index()["jobs"])
    assert statuses == [(0.001, "done")] * 2 + [(1e4, "diverged")] * 2
    assert shown.index("diverged") < shown.index("done")
    real = Trainer.train_step
    monkeypatch.setattr(
        Trainer, "train_step", lambda s, *a: 1 / 0 if s.spec.seed == 1 else real(s, *a)
    )
    cli("-m", *small, "seed=1,2", "out=other", code=1)
    assert [job["status"] for job in index("other")["jobs"]] == ["failed", "done"]


def test_seeds_are_averaged(cli, small):
    shown = cli(
        "-m", *small, "seed=range(2)", "optim=adamw,muon_hybrid", "adamw_lr=0.001", "out=sweep"
    )
    scores = [job["val_bpb"] for job in index()["jobs"] if job["values"]["optim"] == "adamw"]
    assert f"{sum(scores) / 2:.4f} ± {abs(scores[0] - scores[1]) / 2**0.5:.4f}" in shown.out
    assert shown.err.count("adamw_lr has no effect") == 1


@pytest.mark.parametrize(
    ("axes", "says"),
    [
        (["seed=range(1000000000000)"], "10,000"),
        (["seed=range(101)", "steps=range(20,120)"], "10,000"),
        (["lr=0.01,-1"], "lr=-1"),
        (["lr=interval(0.1,0.2)"], "list of values"),
        (["data.val_path=nowhere", "lr=0.1,0.2"], "nowhere"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_job(cli, small, axes, says):
    assert says in cli("-m", *small, *axes, "out=sweep", code=2).err
    assert not Path("sweep").exists()


def test_the_plan_points_out_the_default_warmup(cli, small):
    shown = cli("-m", *small, "warmup=null", "steps=50,100", "dry_run=true").out
    assert "starts from" in shown and "Set warmup=10" in shown and not Path("outputs").exists()


def test_a_sweep_in_a_config_file(cli, small):
    Path("grid.yaml").write_text(
        "defaults: [config, _self_]\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {decay_frac: '0.1,0.5'}}}"
    )
    shown = cli("-cd", ".", "-cn", "grid", *small, "out=sweep").out
    assert [job["values"] for job in index()["jobs"]] == [{"decay_frac": 0.1}, {"decay_frac": 0.5}]
    cli(*shlex.split(re.search(r"^  ivme-train (.*)", shown, re.MULTILINE)[1]), "out=again")
    assert summary("again")["val_bpb"] == min(job["val_bpb"] for job in index()["jobs"])


def test_the_stock_sweeper(cli, small):
    cli("-m", *small, "hydra/sweeper=basic", "decay_frac=0.1,0.5", "out=İ ${a}, b")
    assert index("İ ${a}, b")["steps_computed"] == 40


@pytest.mark.integration
def test_joblib_divides_the_threads_and_stops_as_one(cli, small, monkeypatch):
    options = [o for o in small if o != "threads=1"]
    command = [sys.executable, "-m", "ivme_train", "-m", *options]
    command += ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    command += ["steps=80", "lr=0.01,0.02", "decay_frac=0.1,0.5", "out=sweep"]
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    process = subprocess.Popen(command)
    wait_for(lambda: any(logged_lines(job) > 2 for job in Path("sweep").glob("*/")))
    process.terminate()
    assert process.wait(120) == 143 and "stopped" in {job["status"] for job in index()["jobs"]}
    subprocess.run(command, check=True)
    assert index()["steps_computed"] == 2 * (80 + 39)
    assert_jobs_equal_lone_runs(cli, f"threads={max(1, len(os.sched_getaffinity(0)) // 2)}")


@pytest.mark.integration
def test_submitit_shares_trunks_and_requeues(cli, small):
    command = ["-m", *small, "hydra/launcher=submitit_local"]
    command += ["steps=100", "decay_frac=0.1,0.2", "out=sweep"]
    process = spawn(command, "log")
    wait_for(lambda: any(logged_lines(job) > 2 for job in Path("sweep").glob("*/")))
    (log,) = Path("sweep/.submitit").rglob("*_log.out")
    pid, (job,) = int(re.search(r"pid (\d+)", log.read_text())[1]), Path("sweep").glob("decay*")
    os.kill(pid, signal.SIGTERM)  # as Slurm pre-empts
    wait_for(lambda: checkpoint_steps(job))
    assert checkpoint_steps(job)[0] < 80
    os.kill(pid, signal.SIGUSR2)
    assert exit_code(process) == 0
    assert "Resuming from step" in log.read_text() and index()["steps_computed"] == 119
    assert_jobs_equal_lone_runs(cli)


@pytest.mark.integration
def test_a_cluster_job_is_sized_for_its_worker(cli, tiny_text, monkeypatch):
    from ivme_train.planning import this_machine

    monkeypatch.delattr(this_machine, "this_machine")  # the worker is a process of its own
    machines, real = [], resolve.sized
    monkeypatch.setattr(resolve, "sized", lambda *a: machines.append(a[-1]) or real(*a))
    cli("-m", *tiny_text, "model=auto", "hydra/launcher=submitit_local", "seed=0", "out=sweep")
    (machine,), (job,) = machines, index()["jobs"]
    assert machine.name == summary(Path("sweep", job["dir"]))["hardware"]["name"]
    assert machine.memory_gb == pytest.approx(this_machine.total_bytes("cpu") / 1e9)


def test_the_slurm_config_composes(cli, small):
    assert (
        "2 jobs"
        in cli(
            "-m", *small, "hydra/launcher=slurm", "device=cuda", "lr=0.1,0.2", "dry_run=true"
        ).out
    )


def test_parallel_jobs_hold_different_slots(tmp_path):
    with own_slot(tmp_path, 2) as first:
        with own_slot(tmp_path, 2) as second:
            assert {first, second} == {0, 1}
        with own_slot(tmp_path, 2) as third:
            assert third == second


def test_a_finished_jobs_weights_are_freed_before_the_next_job(cli, small, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    weights, held, start = [], [], Trainer.__init__

    def watched(self, *arguments):
        held.append(sum(weight() is not None for weight in weights))
        start(self, *arguments)
        weights.extend(map(weakref.ref, self.model.parameters()))

    torch.optim.SGD([torch.zeros(1)])  # its first use imports modules, which keep their callers
    monkeypatch.setattr(Trainer, "__init__", watched)
    gc.disable()
    try:
        cli("-m", *small, "lr=0.01,0.02")
    finally:
        gc.enable()
    assert held == [0, 0]


def test_finished_jobs_with_another_precision_are_pointed_out(cli, small):
    sweep = ["-m", *small, "steps=5", "out=sweep"]
    cli(*sweep, "lr=0.01,0.02")
    assert (
        "kept as they were"
        not in cli(*sweep, "lr=0.01,0.02,0.04", "precision=auto", "dry_run=true").err
    )
    assert (
        "precision fp32 -> bf16"
        in cli(*sweep, "lr=0.01,0.02,0.04", "precision=bf16", "dry_run=true").err
    )

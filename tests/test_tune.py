import math
import re
import shlex
import shutil
import signal
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import (
    ROOT,
    checkpoint_steps,
    config_of,
    exit_code,
    outcome,
    prose,
    read_json,
    signal_during_step,
    snapshot,
    spawn,
    summary,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from ivme_train.cli.main import main
from ivme_train.runs.checkpoint import Checkpoint
from ivme_train.runs.folder import RunFolder
from ivme_train.sweeps import task
from ivme_train.tuning.search import search, trial_shares
from ivme_train.tuning.search_space import default_keys, search_space


@cache
def space_of(*overrides, steps=10_000):
    config = config_of("optim=muon_hybrid", *overrides)
    return search_space(config, default_keys(config, repeats_text=False), steps)


def searched(loss, *overrides, cost=3.8):
    """On a made-up landscape, with the real budget."""
    space, seen = space_of(*overrides), {}

    def trials(candidates, share):
        keys = [(share, *values.values()) for values in candidates]
        for key, values in zip(keys, candidates, strict=True):
            if key not in seen and sum(k[0] for k in seen) + share <= cost + 1e-9:
                seen[key] = loss(values, share)
        return list(map(seen.get, keys))

    return search(space, trial_shares(cost, len(space), 10_000), trials)


def parabolas(best, cliff=math.inf):
    """The exponents are not the tuner's. AdamW's is the fit of arXiv:2409.19913, and Muon's best
    rate did not move in the scans of docs/sweeps.md."""
    exponents = {"lr": 0, "adamw_lr": -0.32}

    def loss(values, share):
        if values["lr"] > cliff:
            return math.inf
        return 2 + sum(
            0.04 * math.log(values[key] / (value * share ** exponents[key])) ** 2
            for key, value in best.items()
        )

    return loss


@settings(max_examples=150)
@given(st.floats(0.004, 0.1), st.floats(1e-4, 0.03), st.sampled_from([3.8, 10]))
def test_the_search_finds_the_minimum_and_leaves_flat_keys_alone(lr, adamw_lr, cost):
    loss = parabolas({"lr": lr, "adamw_lr": adamw_lr})
    found = searched(loss, cost=cost)
    assert loss(found, 1) < 2.005
    assert (found["decay_frac"], found["optim.muon.momentum"]) == (0.2, 0.95)


def test_the_search_follows_the_valley_between_rate_and_momentum():
    def loss(values, share):
        forgetting = (1 - values["optim.muon.momentum"]) / (0.13 * share**-0.4)
        across = values["lr"] / 0.03 / forgetting**0.45
        return 2 + 0.1 * math.log(across) ** 2 + 0.02 * math.log(forgetting) ** 2

    assert loss(searched(loss), 1) < 2.005


def test_the_search_backs_away_from_divergence():
    assert 0.005 < searched(parabolas({"lr": 0.01}, cliff=0.05), "lr=2")["lr"] < 0.02


@pytest.mark.parametrize(
    ("key", "at_133", "at_400"),
    [("adamw_lr", 0.06, 0.02), ("lr", 0.03, 0.03), ("optim.muon.momentum", 0.8, 0.87)],
)
def test_a_trial_is_given_the_value_that_was_measured_best_at_its_length(key, at_133, at_400):
    (parameter,) = [each for each in space_of(f"{key}={at_400}", steps=400) if each.key == key]
    trial = parameter.value(0, 133 / 400)
    ratio = (1 - trial) / (1 - at_133) if parameter.is_momentum else trial / at_133
    assert parameter.value(0) == at_400 and ratio == pytest.approx(1, abs=0.15)


def test_each_optimizer_has_its_own_keys():
    keys = default_keys(config_of("optim=adamw", "schedule=cosine"), repeats_text=False)
    assert keys == ["lr", "optim.adamw.weight_decay"]


@pytest.fixture(scope="module")
def command(small):
    return ["tune", *small, "steps=40", "log_every=10", "--over", "adamw_lr,lr", "--cost", "3.5"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, command):
    path = tmp_path_factory.mktemp("tuned") / "search"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ivme_train.reporting.figures.figures", lambda entries: [])
        assert main([*command, f"out={path}"]) == 0
    return path


@pytest.fixture
def winner(finished):
    """In a copy of a finished search."""
    shutil.copytree(finished, "search")
    return Path("search", index()["best"]["dir"])


def index(search="search"):
    return read_json(Path(search, "sweep.json"))


def test_a_search_keeps_to_its_budget_and_its_disk(cli, small, command, steps_taken, monkeypatch):
    real, sizes = Checkpoint.save, []

    def save(*arguments):
        real(*arguments)
        sizes.append(sum(path.stat().st_size for path in Path("search").rglob("*")))

    monkeypatch.setattr(Checkpoint, "save", save)
    wide = ["model.ffn=1024", "save_every=10"]
    shown = cli(*command[:1], *wide, *command[1:], "out=search").out
    assert len(steps_taken) - 40 == round(40 * index()["cost"]) <= 3.5 * 40
    needed = re.search(r"needs up to ([\d.]+) MB of disk", shown)
    assert max(sizes) < 1e6 * float(needed[1]) < 2 * max(sizes)
    assert needed.start() < shown.index("done") and "edge" not in shown
    winner = Path("search", index()["best"]["dir"])
    kept = {path.parent.parent for path in Path("search").glob("*/checkpoints/*")}
    assert kept == {*Path("search").glob("winner-*"), *Path("search").glob("untuned-*")}
    cli(*shlex.split(re.search(r"^  ivme-train (.*)", shown, re.MULTILINE)[1]), "out=again")
    assert outcome("again") == outcome(winner)


def test_a_disk_that_is_too_small_is_pointed_out_first(cli, command, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    assert "only 1.0 MB is free" in cli(*command, "--cost=3", "out=search", "dry_run=true").err


def test_a_finished_search_stands_for_its_winner(cli, small, command, winner, steps_taken):
    best = index()["best"]["val_bpb"]
    assert summary(winner)["steps"] == 40 and summary(winner)["val_bpb"] == best
    assert winner.name in cli("sample", "search", "--length", 1).err
    assert Path("search/report.html").exists() and Path("search/leaderboard.csv").exists()
    cli(*command, "out=search")
    assert not steps_taken
    assert "--cost: 3.5 -> 4.0" in cli(*command[:-2], "out=search", code=2).err
    cli(*small, "steps=40", "log_every=10", "out=untuned")
    assert best < summary("untuned")["val_bpb"] - 0.1
    (own,) = Path("search").glob("untuned-*")
    assert outcome(own) == outcome("untuned")


def test_a_search_that_its_trials_mislead_ends_with_the_starting_settings(cli, small, monkeypatch):
    monkeypatch.setattr("ivme_train.tuning.tune.search", lambda *arguments: {"lr_scale": 1e-4})
    shown = cli("tune", *small, "--over=lr_scale", "out=search").out
    cli(*small, "out=plain")
    best = index()["best"]
    assert outcome(Path("search", best["dir"])) == outcome("plain")
    assert best["val_bpb"] == summary("plain")["val_bpb"] and "lr_scale=1.0" in best["overrides"]
    assert "the starting settings are the best" in shown
    assert best["dir"] in cli("sample", "search", "--length", 1).err


def test_a_killed_search_resumes_to_the_same_winner(cli, command, winner):
    kill = partial(signal_during_step, 9, signal.SIGKILL)
    assert exit_code(spawn([*command, "out=killed"], "log", kill)) == -9
    assert "no winner yet" in cli("sample", "killed", code=2).err
    cli("resume", "killed")
    assert outcome(Path("killed", winner.name)) == outcome(winner)


@pytest.mark.parametrize("content", [None, '{"over": ["lr"]}'])
def test_without_its_plan_a_search_is_still_a_search(
    cli, small, command, winner, steps_taken, content
):
    plan, expected = Path("search/search.json"), outcome(winner)
    plan.unlink()
    if content:
        plan.write_text(content)
    assert winner.name in cli("sample", "search", "--length", 1).err
    shutil.rmtree(winner)
    shutil.rmtree(*Path("search").glob("untuned-*"))
    before = snapshot("search")
    assert "no winner yet" in cli("export", "search", "--format=hf", "--out=hf", code=2).err
    assert "search.json is missing or damaged" in cli("resume", "search", code=2).err
    assert "holds a search" in cli("-m", *small, "lr=0.1,0.2", "out=search", code=2).err
    assert "other settings" in cli("tune", "seed=1", *command[1:], "out=search", code=2).err
    assert snapshot("search") == before
    cli(*command, "out=search")
    assert outcome(winner) == expected and len(steps_taken) == 2 * 40
    cli("resume", "search")


@pytest.mark.parametrize("index_is_lost", [False, True])
def test_an_extended_winner_is_left_as_it_is(cli, winner, steps_taken, index_is_lost):
    score = summary(winner)["val_bpb"]
    cli("resume", winner, "steps=50")
    before = snapshot(winner)
    steps_taken.clear()
    if index_is_lost:
        Path("search/sweep.json").unlink()
    cli("resume", "search")
    assert snapshot(winner) == before and not steps_taken
    kept = summary(Path("search", index()["best"]["dir"]))
    assert (kept["steps"], kept["val_bpb"], index()["best"]["val_bpb"]) == (40, score, score)


def test_a_winner_that_was_extended_before_it_ended_is_labelled_as_it_is(cli, winner, steps_taken):
    RunFolder(winner).prune([40])
    (winner / "summary.json").unlink()
    cli("resume", winner, "steps=50")
    shutil.rmtree(winner / "earlier", ignore_errors=True)
    steps_taken.clear()
    shown = cli("resume", "search").out
    assert not steps_taken and index()["jobs"][-2]["values"]["steps"] == 50
    assert "steps=50" in shown and "steps=50" in index()["best"]["overrides"]


def ending_badly(monkeypatch, is_bad):
    """As a run ends whose model has died. Its last score may still look good."""
    real = task.launch

    def execute(config, *rest):
        result = real(config, *rest)
        if is_bad(config):
            result |= {"status": "diverged", "val_bpb": 0.1, "error": "Lower lr."}
            RunFolder(Path(config.out)).write_summary(result)
        return result

    monkeypatch.setattr(task, "launch", execute)


def test_a_diverged_winner_is_a_failure(cli, winner, monkeypatch):
    shutil.rmtree(winner)
    shutil.rmtree(*Path("search").glob("untuned-*"))
    ending_badly(monkeypatch, lambda config: True)
    for _ in range(2):
        shown = cli("resume", "search", code=1)
        assert "winner diverged" in shown.err and "Lower lr." in shown.err
        assert "repeat the winner" not in shown.out and index()["best"]["val_bpb"] is None
    assert "diverged" in cli("export", "search", "--format=hf", "--out=hf", code=2).err
    assert "winner diverged" in Path("search/report.html").read_text(encoding="utf-8")


def test_a_trial_that_died_never_leads_the_search(cli, small, monkeypatch):
    ending_badly(monkeypatch, lambda config: config.lr > 0.03)
    cli("tune", *small, "steps=6", "warmup=1", "--over=lr", "--cost=4", "out=search")
    jobs = index()["jobs"]
    assert [job["val_bpb"] for job in jobs if job["status"] == "diverged"] == [None]
    assert jobs[-1]["status"] == "done"


def test_changed_text_is_refused_though_most_checkpoints_are_gone(cli, small, monkeypatch):
    for seed, name in enumerate(["a.txt", "b.txt"]):
        Path(name).write_text(prose(400, seed), encoding="utf-8")
    mixture = "+data.sources={a:{path:a.txt,weight:1},b:{path:b.txt,weight:1}}"
    real = task.launch

    def execute(config, *rest):
        if "winner" in config.out:
            raise OSError("No space left on device")
        return real(config, *rest)

    monkeypatch.setattr(task, "launch", execute)
    cli("tune", *small[:-1], mixture, "steps=4", "--over=lr", "--cost=4", "out=search", code=1)
    assert len(list(Path("search").glob("*/checkpoints/*"))) == 1
    Path("b.txt").write_text(prose(400, seed=7), encoding="utf-8")
    assert "fingerprint has changed" in cli("resume", "search", code=2).err


@pytest.mark.parametrize(("release", "repeating"), [("format-1-search", False), ("52eb3b9", True)])
def test_a_released_search_keeps_its_trials_and_goes_on(cli, steps_taken, release, repeating):
    """Each has two finished trials of 20 steps, and was stopped in its third."""
    shutil.copytree(ROOT / "tests/fixtures" / release, ".", dirs_exist_ok=True)
    before = index()["jobs"]
    stopped_at = summary(Path("search", before[2]["dir"]))["steps"]
    assert len(re.findall(r"^\d .* done", cli("report", "search").out, re.MULTILINE)) == 2
    overrides = read_json(Path("search/search.json"))["overrides"]
    cli(
        *(
            ["tune", *overrides, "--over=adamw_lr,lr", "--cost=6"]
            if repeating
            else ["resume", "search"]
        )
    )

    *trials, winner = index()["jobs"]
    assert [job["dir"] for job in trials[:3]] == [job["dir"] for job in before]
    assert [job["val_bpb"] for job in trials[:2]] == [job["val_bpb"] for job in before[:2]]
    assert len(steps_taken) == 20 * (len(trials) - 2) - stopped_at + 30
    assert index()["best"]["dir"] == winner["dir"] and index()["cost"] <= 6
    folders = [Path("search", job["dir"]) for job in index()["jobs"]]
    assert len({summary(folder)["data"]["fingerprint"] for folder in folders}) == 1
    assert all(map(checkpoint_steps, folders)) == (release == "format-1-search")


@pytest.mark.integration
def test_a_sized_run_in_minutes_is_tuned_on_another_launcher(cli, small):
    runtime = [o for o in small if o.startswith(("dev", "prec", "compile", "data", "threads"))]
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=1"]
    length = ["minutes=60", "most_epochs=4"]
    cli("tune", "model=auto", *runtime, *length, *launcher, "--over=lr", "--cost=2", "out=search")
    index = read_json(Path("search/sweep.json"))
    assert summary(Path("search", index["best"]["dir"]))["minutes"] == 60 and 0 < index["cost"] <= 2
    assert "minutes=60" in index["best"]["overrides"]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--over", "lrr"], "Did you mean lr?"),
        (["--over", "xyz"], "as in --over lr,warmup"),
        (["--over", "optim.muon.nesterov"], "cannot tune"),
        (["--over", "steps"], "cannot tune"),
        (["--over", "optim.muon.momentum", "optim=adamw"], "no group uses Muon"),
        (["--over", "batch_size"], "tokens= or minutes="),
        (["--cost", "0"], "--cost must be"),
        (["lr=0.1,0.2"], "-m"),
    ],
)
def test_a_bad_search_is_refused_and_leaves_nothing(cli, small, arguments, says):
    assert says in cli("tune", *small, *arguments, "out=search", code=2).err
    assert not Path("search").exists()

import math
import re
import shlex
import signal
from functools import cache, partial
from pathlib import Path

import pytest
from helpers import config_of, exit_code, outcome, read_json, signal_during_step, spawn, summary
from hypothesis import given
from hypothesis import strategies as st

from ivme_train.planning.dials import default_keys, dials
from ivme_train.planning.search import search, trial_shares

composed_once = cache(config_of)


def searched(loss, *overrides, cost=3.8):
    """On a made-up landscape, with the real budget."""
    config, seen = composed_once(*overrides), {}
    turned = dials(config, default_keys(config, repeats_text=False), 10_000)

    def trials(candidates, share):
        keys = [(share, *values.values()) for values in candidates]
        for key, values in zip(keys, candidates, strict=True):
            if key not in seen and sum(k[0] for k in seen) + share <= cost + 1e-9:
                seen[key] = loss(values, share)
        return list(map(seen.get, keys))

    return search(turned, trial_shares(cost, len(turned), 10_000), trials)


def bowls(best, cliff=math.inf):
    def loss(values, share):
        if values["lr"] > cliff:
            return math.inf
        return 2 + sum(
            0.04 * math.log(values[key] / (value * share**power)) ** 2
            for (key, value), power in zip(best.items(), (-0.1, -0.3), strict=False)
        )

    return loss


@given(st.floats(0.004, 0.1), st.floats(1e-4, 0.03), st.sampled_from([3.8, 10]))
def test_the_search_travels_to_the_bottom_for_the_full_length(lr, adamw_lr, cost):
    loss = bowls({"lr": lr, "adamw_lr": adamw_lr})
    found = searched(loss, cost=cost)
    assert loss(found, 1) < 2.01
    assert found["decay_frac"] == 0.2  # which is flat. Momentum is too, but it carries lr along.


def test_the_search_follows_the_valley_between_rate_and_momentum():
    def loss(values, share):
        forgetting = (1 - values["optim.muon.momentum"]) / (0.2 * share**-0.3)
        across = values["lr"] / (0.04 * share**-0.1) / forgetting**0.5
        return 2 + 0.1 * math.log(across) ** 2 + 0.02 * math.log(forgetting) ** 2

    assert loss(searched(loss), 1) < 2.002


def test_the_search_backs_away_from_divergence():
    assert 0.005 < searched(bowls({"lr": 0.01}, cliff=0.05), "lr=2")["lr"] < 0.02


@pytest.mark.parametrize(
    ("steps", "factor"), [(300, 4**0.9), (800, 4**0.3 * 2**0.6), (1600, 4**0.3)]
)
def test_a_very_short_trial_hurries_its_embedding(steps, factor):
    (dial,) = dials(config_of("adamw_lr=0.01"), ["adamw_lr"], steps)
    assert dial.value(0) == 0.01 and dial.value(0, 1 / 4) == pytest.approx(0.01 * factor, rel=0.02)


def test_each_optimizer_has_its_own_keys():
    keys = default_keys(config_of("optim=adamw", "schedule=cosine"), repeats_text=False)
    assert keys == ["lr", "optim.adamw.weight_decay"]


def test_a_search_keeps_its_budget_survives_a_kill_and_names_its_winner(cli, small, steps_taken):
    command = ["tune", *small, "steps=60", "log_every=10", "--over", "adamw_lr,lr", "--cost", "3"]
    shown = cli(*command, "out=search").out
    index = read_json(Path("search/sweep.json"))
    assert len(steps_taken) - 60 == round(60 * index["cost"]) <= 3 * 60
    winner = Path("search", index["best"]["dir"])
    assert summary(winner)["steps"] == 60 and summary(winner)["val_bpb"] == index["best"]["val_bpb"]
    assert winner.name in cli("sample", "search", "--length", 1).err and "edge" not in shown
    assert Path("search/report.html").exists() and Path("search/leaderboard.csv").exists()

    cli(*shlex.split(re.search(r"^  ivme-train (.*)", shown, re.MULTILINE)[1]), "out=again")
    cli(*small, "steps=60", "out=untuned")
    assert outcome("again") == outcome(winner)
    assert index["best"]["val_bpb"] < summary("untuned")["val_bpb"] - 0.1

    kill = partial(signal_during_step, 9, signal.SIGKILL)
    assert exit_code(spawn([*command, "out=killed"], "log", kill)) == -9
    assert "no winner yet" in cli("sample", "killed", code=2).err
    cli("resume", "killed")
    assert outcome(Path("killed", index["best"]["dir"])) == outcome(winner)
    steps_taken.clear()
    cli(*command, "out=search")
    assert not steps_taken
    assert "--cost: 3.0 -> 4.0" in cli(*command[:-2], "out=search", code=2).err
    assert "holds a search" in cli("-m", *small, "lr=0.1,0.2", "out=search", code=2).err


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

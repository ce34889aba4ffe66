"""Users' own optimizers, schedules and loops."""

import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import yaml
from helpers import outcome, read_json, records, summary, written
from safetensors.torch import load_file
from test_distributed import assert_follows, on_ranks

import ivme_train
from ivme_train import targets

MINE = """
import collections, pathlib, random, torch
pathlib.Path("imported").touch()

class Odd(torch.optim.Optimizer):
    def __init__(self, params, lr, hoard=None):
        super().__init__(params, {"lr": lr})
        self.count, self.hoard = 0, hoard

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state.setdefault("last", collections.deque(maxlen=2)).append(p.grad.double())
                state["mode"] = "down" if state.get("mode") == "up" else "up"
                state["kept"] = object() if self.hoard == "object" else None
                noise = random.random() if self.hoard == "random" else torch.rand(())
                size = group["lr"] * noise * len(state["mode"]) / self.count
                p -= size * sum(state["last"]).sign().float()

def drop(step, steps, at=10):
    return 1.0 if step < at else 0.25
"""


@pytest.fixture(autouse=True)
def own_file(monkeypatch):
    written("mine.py", MINE)
    monkeypatch.setattr(targets, "_allowed", set())
    yield
    sys.modules.pop("mine", None)


def using(call):
    return [f"+optim.custom.own={{_target_:{call}}}", "optim.groups.mlp.optimizer=own"]


@pytest.mark.parametrize(
    "call",
    [
        "torch.optim.SGD,lr:0.1,momentum:0.9",
        "torch.optim.NAdam,lr:0.01,betas:[0.8,0.9]",
        "torch.optim.Adafactor,lr:0.01",
        "lion_pytorch.Lion,lr:0.001",
        "prodigyopt.Prodigy,lr:1",
        "mine.Odd,lr:0.01",
    ],
)
def test_any_optimizer_gets_the_schedule_and_resumes_exactly(cli, small, call):
    cli(*small, *using(call), "steps=12", "out=unbroken")
    cli(*small, *using(call), "steps=8", "out=run")
    cli("resume", "run", "steps=12", *["--trust"] * ("torch.optim" not in call))
    assert outcome("run") == outcome("unbroken")
    logged = [record["groups"]["mlp"] for record in records("run")]
    assert logged[2]["lr"] == logged[6]["lr"] / 2 and logged[6]["update_rms"] > 0


@pytest.mark.integration
def test_torchs_adamw_as_a_custom_one_follows_ours_on_two_ranks(cli, small):
    on_ranks(
        2, *small, *using("torch.optim.AdamW,lr:3e-4,betas:[0.9,0.95],weight_decay:0.1"), "out=run"
    )
    cli(*small, "optim.groups.mlp.optimizer=adamw", "out=ours")
    assert_follows("run", "ours")


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (using("mine.Od,lr:1"), "Cannot import"),
        (using("mine.Odd,lr:1,beta:2"), "'beta'"),
        (using("mine.Odd"), "optim.custom.own.lr"),
        (using("torch.optim.LBFGS,lr:1"), "closure"),
        (using("builtins.dict,lr:1"), "optim.custom.own"),
        (using("mine.Odd,lr:1,hoard:object"), "cannot be saved: it holds a object"),
        (using("mine.Odd,lr:1,hoard:random"), "takes other steps"),
        (using("mine.Odd,lr:1")[:1], "no group uses it"),
        (["optim.groups.mlp.optimizer=adamww"], "Did you mean adamw?"),
        (["schedule.custom={_target_:mine.drop,when:3}"], "'when'"),
    ],
)
def test_a_wrong_one_is_refused_before_training(cli, small, arguments, says):
    assert says in cli(*small, *arguments, "out=run", code=2).err and not Path("run").exists()


def test_a_custom_schedule_shares_as_far_as_its_rates_agree(cli, small, steps_taken):
    cli(
        "-m", *small, "+schedule.custom._target_=mine.drop", "+schedule.custom.at=7,12", "out=sweep"
    )
    assert len(steps_taken) == 20 + 13
    job = read_json(Path("sweep/sweep.json"))["jobs"][0]
    cli(*job["overrides"], "out=alone")
    assert outcome("alone") == outcome(Path("sweep", job["dir"]))
    assert [r["groups"]["mlp"]["lr"] for r in records("alone")] == [0.02] * 7 + [0.005] * 13


def test_only_resume_with_trust_imports_what_a_folder_names(cli, small, monkeypatch):
    custom = [*using("mine.Odd,lr:0.01"), "schedule.custom={_target_:mine.drop}", "stats=layers"]
    cli("-m", *small, *custom, "steps=4,6", "out=sweep")
    cli("tune", *small, *custom, "steps=4", "--over=optim.custom.own.lr", "--cost=1", "out=search")
    run = next(Path("sweep").glob("steps_4*"))
    next(Path("sweep").glob("steps_6*/summary.json")).unlink()
    Path("imported").unlink()
    del sys.modules["mine"]
    monkeypatch.setattr(targets, "_allowed", set())
    for command in (
        ["sample", run],
        ["eval", run],
        ["report", "sweep"],
        ["export", run, "--format=hf", "--out=hf"],
    ):
        cli(*command)
    cli(*(o for o in small if not o.startswith("model.")), f"init_from={run}", "steps=4")
    for folder in (run, "sweep", "search"):
        assert "mine.Odd, mine.drop" in cli("resume", folder, "dry_run=true", code=2).err
    assert not Path("imported").exists()
    cli("resume", "sweep", "--trust")
    assert Path("imported").exists()


def test_layer_statistics_are_of_each_real_change(cli, small, trained):
    cli(*small, "stats=layers", "save_every=1", "out=run")
    before, after = (load_file(f"run/checkpoints/step-{s:08d}/model.safetensors") for s in (19, 20))
    last = records("run")[-1]
    assert last["layers"].keys() == after.keys() and outcome("run")[:3] == outcome(trained)[:3]
    for name, logged in last["layers"].items():
        change = (after[name] - before[name]).double().square().mean().sqrt().item()
        assert logged["update_rms"] == pytest.approx(change, rel=1e-5)
    norms = [layer["grad_norm"] for layer in last["layers"].values()]
    assert torch.tensor(norms).norm().item() == pytest.approx(last["grad_norm"], rel=1e-5)


def test_train_takes_a_dict_and_a_callback_off_the_main_thread(small, trained, capfd):
    settings = {key: yaml.safe_load(value) for key, value in (o.split("=") for o in small)}
    settings |= {"out": Path("a, b"), "optim": "muon_hybrid", "schedule": {"decay_shape": "linear"}}
    seen = []
    thread = threading.Thread(target=ivme_train.train, args=(settings, seen.append, True))
    thread.start()
    thread.join()
    assert seen == records("a, b", "step") and outcome("a, b") == outcome(trained)
    assert capfd.readouterr() == ("", "") and summary("a, b")["status"] == "done"


def test_rules_and_statistics_for_any_module():
    layers = {"inner": torch.nn.Linear(8, 8), "head": torch.nn.Linear(8, 3)}
    model = torch.nn.ModuleDict(layers)
    with pytest.warns(UserWarning, match="head.weight") as caught:
        assert len(ivme_train.build_optimizers(model)[0].param_groups[0]["params"]) == 2
    rules = yaml.safe_load(str(caught[0].message).partition("rules=")[2][:-1])
    optimizers = ivme_train.build_optimizers(model, rules=rules)
    stats, before = ivme_train.GroupStats(model, optimizers), model.head.weight.detach().clone()
    model.head(model.inner(torch.randn(5, 8))).square().mean().backward()
    with stats:
        for optimizer in optimizers:
            optimizer.step()
    change = (model.head.weight - before).square().mean().sqrt().item()
    assert stats.latest["head"]["update_rms"] == pytest.approx(change, rel=1e-4)
    assert re.search(r"body +muon", str(stats)) and stats.latest["body"]["orthogonality_error"] > 0


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["-sc", "install=bash"], "complete -o nospace"),
        (["--hydra-help"], "Hydra"),
        (["--info", "defaults", "recipe=quick"], "optim/quick"),
        (["--cfg", "hydra", "-p", "hydra.sweeper"], "TrunkSweeper"),
        (
            ["--cfg", "job", "--resolve", "-p", "optim.muon", "optim.muon.momentum=${decay_frac}"],
            "momentum: 0.7",
        ),
    ],
)
def test_hydras_own_flags(cli, flags, says):
    assert says in cli(*flags).out


def test_completion_answers_without_torch(monkeypatch):
    monkeypatch.setenv("COMP_LINE", "ivme-train tune recipe=f")
    command = [sys.executable, "-X", "importtime", "-m", "ivme_train", "-sc", "query=bash"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["recipe=finetune"]
    assert not re.search(r"\| +torch\b", result.stderr)


@pytest.mark.parametrize(
    ("typed", "says"),
    [
        ("data=my_text/", "data.path=my_text/"),
        ("data=tinystory", "mean tinystories"),
        ("optim.muon.size=1", "--cfg job"),
    ],
)
def test_suggestions_are_near_or_absent(cli, typed, says):
    assert says in cli(typed, code=2).err

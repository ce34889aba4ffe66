"""Muon's variants in a run: as settings, and as a user's subclass."""

import sys
from pathlib import Path

import pytest
import yaml
from helpers import outcome, records, written
from test_distributed import on_ranks

from ivme_train import targets

VARIANTS = [
    "optim.muon.coefficients=polar_express",
    "optim.muon.cautious_decay=true",
    "optim.muon.weight_decay=0.3",
    "optim.muon.momentum_warmup=7",
]
MINE = """
import torch, ivme_train

class Same(ivme_train.Muon):
    def step(self):
        return super().step()

class Exact(ivme_train.Muon):
    def orthogonalize(self, directions, group):
        u, _, v = torch.linalg.svd(directions, full_matrices=False)
        return u @ v

class Counting(ivme_train.Muon):
    calls = 0

    def update_scale(self, rows, cols, group):
        self.calls += 1
        return 1 / self.calls

class Broken(ivme_train.Muon):
    def orthogonalize(self, directions):
        return directions
"""


@pytest.fixture(autouse=True)
def own_file(monkeypatch):
    written("my_muon.py", MINE)
    monkeypatch.setattr(targets, "_allowed", set())
    yield
    sys.modules.pop("my_muon", None)


@pytest.mark.parametrize(
    "options", [VARIANTS, [*VARIANTS[1:], "optim.muon._target_=my_muon.Exact"]], ids=["set", "own"]
)
def test_a_variant_resumes_exactly(cli, small, options):
    common = [*small, *options, "warmup=1", "decay_frac=0"]
    cli(*common, "steps=4", "out=run")
    assert "from step 4" in cli("resume", "run", "steps=9", "--trust").out
    cli(*common, "steps=9", "out=unbroken")
    assert outcome("run") == outcome("unbroken")


def test_settings_that_spell_out_the_default_change_nothing(cli, small, trained):
    triples = ",".join(["[3.4445,-4.7750,2.0315]"] * 5)
    spelled = [f"optim.muon.coefficients=[{triples}]", "optim.muon._target_=my_muon.Same"]
    cli(*small, *spelled, "out=run")
    assert outcome("run") == outcome(trained)
    saved = yaml.safe_load(Path("run/config.yaml").read_text())["optim"]["muon"]
    assert saved["coefficients"][4] == [3.4445, -4.775, 2.0315]
    assert "--trust" in cli("resume", "run", "steps=21", code=2).err


def test_a_subclass_reaches_every_muon_group_and_keeps_rates_and_statistics(cli, small):
    options = ["model.pattern=ca", "lr=0.03", "steps=2", "warmup=0", "decay_frac=0"]
    cli(*small, *options, "optim.muon._target_=my_muon.Exact", "out=run")
    groups = records("run")[-1]["groups"]
    for name in ("attention", "mlp", "convolution"):
        assert groups[name]["orthogonality_error"] < 1e-4 and groups[name]["lr"] == 0.03


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["_target_=my_muon.Counting"], "would not resume exactly"),
        (["_target_=my_muon.Broken"], "fails to step"),
        (["_target_=torch.optim.SGD"], "not a subclass of ivme_train.Muon"),
        (["coefficients=polar"], "quintic, polar_express or a list of triples"),
        (["coefficients=[[1,2]]"], "quintic, polar_express or a list of triples"),
        (["coefficients=[[1.5,-0.5,0]]", "ns_steps=3"], "ns_steps has no effect"),
        (["cautious_decay=true"], "weight_decay"),
        (["momentum_warmup=-1"], "momentum_warmup must be"),
    ],
)
def test_a_bad_variant_is_refused_before_training(cli, small, options, cause):
    overrides = [f"optim.muon.{option}" for option in options]
    assert cause in cli(*small, *overrides, "out=run", code=2).err
    assert not Path("run").exists()


@pytest.mark.integration
def test_a_variant_is_sharded_and_resumes_on_other_ranks(cli, small):
    common = [*small, *VARIANTS, "optim.muon._target_=my_muon.Same", "warmup=1", "decay_frac=0"]
    on_ranks(2, *common, "steps=4", "out=run")
    cli("resume", "run", "steps=9", "--trust")
    cli(*common, "steps=9", "out=alone")
    losses = [[record["loss"] for record in records(run)] for run in ("run", "alone")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)

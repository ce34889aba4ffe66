"""A user's own module, through model._target_."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, config_of, data_of, outcome, read_json, records, summary, written

import ivme_train
from ivme_train import targets
from ivme_train.model.build import new_model

OWN = ["model._target_=lstm.LSTM", "model.arguments.hidden=24", "model.layers=1", "adamw_lr=0.01"]
TIED = """
import pathlib, torch, ivme_train
pathlib.Path("imported").touch()

class Tied(ivme_train.Model):
    def __init__(self, config):
        super().__init__(config)
        self.words = torch.nn.Embedding(config.vocab_size, 8)
        self.mix = torch.nn.Linear(8, 8)
        self.output = torch.nn.Linear(8, config.vocab_size, bias=False)
        self.output.weight = self.words.weight
        self.register_buffer("scale", torch.full([8], 0.1), persistent=False)

    head = property(lambda self: self.output.weight)

    def hidden_states(self, ids, positions=None):
        assert int(ids.max()) < self.config.vocab_size  # which the meta device cannot answer
        return self.mix(self.words(ids)) * self.scale
"""


@pytest.fixture(autouse=True)
def own_files(monkeypatch):
    shutil.copy(ROOT / "examples/lstm.py", ".")
    written("tied.py", TIED)
    monkeypatch.setattr(targets, "_allowed", set())
    yield
    for name in ("lstm", "tied"):
        sys.modules.pop(name, None)


def test_the_example_learns_and_resumes_exactly_with_its_own_dropout(cli, small):
    state, options = torch.get_rng_state(), [*small, *OWN, "model.dropout=0.2", "threads=2"]
    cli(*options, "out=unbroken")
    cli(*options, "steps=10", "out=run")
    cli("resume", "run", "steps=20", "--trust")
    assert outcome("run") == outcome("unbroken") and torch.equal(state, torch.get_rng_state())
    assert summary("run")["val_loss"] < records("run")[0]["loss"] - 1
    groups = {name: group["optimizer"] for name, group in records("run")[0]["groups"].items()}
    assert groups == {"rest": "adamw", "body": "muon", "embedding": "adamw", "norms": "adamw"}


def test_its_first_loss_is_torchs_cross_entropy(cli, small):
    from ivme_train.data.batch.windows import Batches

    cli(*small, *OWN, "steps=4", "out=run")
    config = config_of(*small, *OWN)
    batches = Batches(data_of(config).tokens("train"), 32, seed=0)
    windows = torch.tensor([batches.window(row).ids.tolist() for row in range(4)])
    logits = new_model(config.model, 0)(windows[:, :-1])
    expected = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).item()
    assert records("run")[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_saved_model_runs_only_when_trusted(cli, small, tiny_text, monkeypatch):
    cli(*small, "model._target_=tied.Tied", "steps=4", "out=run")
    Path("imported").unlink()
    del sys.modules["tied"]
    monkeypatch.setattr(targets, "_allowed", set())
    cli("report", "run")
    for command in (
        ["sample", "run"],
        ["eval", "run"],
        ["resume", "run", "steps=6"],
        ["export", "run", "--format=hf", "--out=hf"],
        [*tiny_text, "init_from=run"],
    ):
        assert "tied.Tied" in cli(*command, code=2).err
    with pytest.raises(ivme_train.InputError, match="trust=True"):
        ivme_train.load("run")
    assert not Path("imported").exists()
    model = ivme_train.load("run", trust=True)[0]
    assert model.head is model.words.weight and model(torch.tensor([[1, 2]])).shape == (1, 2, 320)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["model._target_=torch.nn.Linear"], "not a subclass of ivme_train.Model"),
        ([*OWN, "model.arguments.size=3"], "'size'"),
        (["model.arguments.size=3"], "model._target_ names no class"),
    ],
)
def test_a_wrong_one_is_refused_before_training(cli, small, options, says):
    assert says in cli(*small, *options, "out=run", code=2).err and not Path("run").exists()


@pytest.mark.parametrize("file", ["nets/tied.py", "nets/parts.py", "constants.py"])
def test_changed_code_is_refused_by_its_file(cli, small, tiny_text, monkeypatch, file):
    def forget_modules():
        for name in ("nets", "nets.tied", "nets.parts", "constants"):
            sys.modules.pop(name, None)

    written("nets/tied.py", "from . import parts\n" + TIED.replace("0.1", "parts.SCALE * 0.1"))
    written("nets/parts.py", "from constants import ONE\nSCALE = ONE * 0.1\n")
    written("constants.py", "ONE = 10 * 0.1\n")
    forget_modules()
    model = "model._target_=nets.tied.Tied"
    cli("-m", *small, model, "steps=4", "lr=0.01", "out=sweep")
    (run,) = Path("sweep").glob("*-*/")
    original = Path(file).read_text()
    written(file, f"# A remark.\n\n{original}")
    score = read_json(cli("eval", run, "--trust", "--json").out)["val_bpb"]

    written(file, original.replace("0.1", "0.25"))
    forget_modules()
    for command in (
        ["eval", run, "--trust"],
        ["resume", run, "--trust", "steps=5"],
        [*tiny_text, model, f"init_from={run}"],
        ["-m", *small, model, "steps=4", "lr=0.01,0.02", "out=sweep"],
    ):
        assert f"{file} has changed" in cli(*command, code=2).err

    forget_modules()
    monkeypatch.syspath_prepend((run / "code").resolve())  # as the message advises
    assert read_json(cli("eval", run, "--trust", "--json").out)["val_bpb"] == score
    forget_modules()

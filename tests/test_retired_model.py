"""Stored runs whose model or optimizer has options that the schema has dropped."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import ivme_train
from ivme_train.events import Listener
from ivme_train.hf.pretrained import open_pretrained
from ivme_train.migrations.retired_optimizer import RowwiseAdagrad
from ivme_train.model.build import model_from_weights

pytestmark = pytest.mark.filterwarnings("ignore:These weights are from step 8")
RELEASED = Path(__file__).parent / "fixtures" / "52eb3b9"
IDS = torch.arange(1, 17)[None]


# The release that wrote these runs gives these losses on IDS.
@pytest.mark.parametrize(("name", "loss"), [("fastest", 5.5815444), ("mlp-layer", 5.6006026)])
def test_the_model_and_its_export_compute_what_the_release_did(cli, name, loss):
    from transformers import AutoModelForCausalLM

    run = Path(shutil.copytree(RELEASED, "stored"), name)
    cli("export", run, "--format", "hf", "--out", "hf")
    exported = AutoModelForCausalLM.from_pretrained("hf", trust_remote_code=True)
    parent = open_pretrained("hf", Listener())
    imported = model_from_weights(parent.model, parent.weights())
    for logits in (ivme_train.load(run)[0](IDS), exported(IDS).logits, imported(IDS)):
        assert F.cross_entropy(logits[0, :-1], IDS[0, 1:]).item() == pytest.approx(loss, rel=1e-6)


def test_the_tables_resume_with_their_optimizers_state(cli):
    run = Path(shutil.copytree(RELEASED, "stored"), "fastest")
    state = "checkpoints/step-{:08d}/optimizer.safetensors"
    before = load_file(run / state.format(8))["ngrams.weight/row_squares"]
    cli("resume", run, "save_every=9", "keep_checkpoints=9")
    after = load_file(run / state.format(9))["optim.custom.rowwise/0"]
    assert (after >= 0.989 * before).all() and (after > before).any()


def test_rowwise_adagrad_follows_the_formula():
    generator = torch.Generator().manual_seed(0)
    table = torch.nn.Parameter(torch.randn(5, 3, generator=generator))
    expected, squares = table.detach().double(), [0.0] * 5
    optimizer = RowwiseAdagrad([{"params": [table], "weight_decay": 0.5}], lr=0.1, beta=0.9)
    for rows in ([0, 3], [3, 4], [3]):
        table.grad = torch.zeros_like(table)
        table.grad[rows] = torch.randn(len(rows), 3, generator=generator)
        optimizer.step()
        for row in rows:
            gradient = table.grad[row].double()
            squares[row] = 0.9 * squares[row] + gradient.square().mean()
            expected[row] = 0.95 * expected[row] - 0.1 * gradient / squares[row].sqrt()
    torch.testing.assert_close(table.detach().double(), expected, atol=1e-6, rtol=0)


def test_such_a_run_can_be_a_parent(cli, tiny_text):
    parent = Path(shutil.copytree(RELEASED / "fastest", "parent"))
    cli(*tiny_text, f"init_from={parent}", "steps=6", "out=run")
    before, after = (ivme_train.load(run)[0].ngrams.weight for run in (parent, "run"))
    assert not torch.equal(before, after)
    torch.testing.assert_close(after, before, atol=0.01, rtol=0)

"""Regularisation that follows the epochs, and resuming at a constant rate."""

import math
from pathlib import Path

import pytest
import torch
from helpers import (
    config_of,
    loud_model,
    outcome,
    prose,
    read_json,
    records,
    snapshot,
    summary,
    written,
)

from ivme_train.events import Listener
from ivme_train.optim.groups import split_parameters
from ivme_train.planning.resolve import Earlier, resolve
from ivme_train.planning.sources import Sources
from ivme_train.runs.folder import RunFolder
from ivme_train.runtime.machine import ANY_MACHINE
from ivme_train.training.batch import Batch
from ivme_train.training.losses.sampled_softmax import SampledSoftmax
from ivme_train.training.regularisation import RepeatDecay
from ivme_train.training.trainer import Trainer

REPEATS = ["repeats.dropout=0.2", "repeats.body_decay=0.01", "repeats.table_decay=0.03"]
CONSTANT = ["decay_frac=0", "weight_average=true", "data.shift_windows=true", "batch_size=16"]


def windows_of(run):
    return (summary(run)["data"]["train_tokens"] - 1) // 32


def test_a_short_run_resumed_is_the_long_run_and_repeats_no_step(cli, small, steps_taken):
    cli(*small, *CONSTANT, *REPEATS, "steps=5", "out=run")
    shown = cli("resume", "run", "steps=14").out
    assert len(steps_taken) == 14 and "repeat " not in shown and "repeats the last" not in shown
    cli(*small, *CONSTANT, *REPEATS, "steps=14", "out=fresh")
    assert outcome("run") == outcome("fresh") and 3 * windows_of("run") < 14 * 16


def test_the_first_epoch_has_none_and_later_ones_have_dropout(cli, small):
    cli(*small, *CONSTANT, "steps=9", "out=plain")
    cli(*small, *CONSTANT, REPEATS[0], "steps=9", "out=dropped")
    pairs = zip(records("plain"), records("dropped"), strict=True)
    same = [one["loss"] == other["loss"] for one, other in pairs]
    assert same == [16 * steps_done <= windows_of("plain") for steps_done in range(9)]


@pytest.mark.parametrize("done", [10, 36])  # about 3 and 10 epochs
def test_the_weights_shrink_by_the_documented_share(cli, small, monkeypatch, done):
    """With the optimizers held still, nothing else changes them."""
    real, kept = Trainer.train_step, {}

    def train_step(self, step):
        self.optimizer.step = lambda *_: None
        before = {name: weight.clone() for name, weight in self.model.named_parameters()}
        result = real(self, step)
        for name, weight in self.model.named_parameters():
            kept[name] = (weight.double().norm() / before[name].double().norm()).item()
        return result

    monkeypatch.setattr(Trainer, "train_step", train_step)
    cli(*small, *CONSTANT, *REPEATS, f"steps={done + 1}", "out=run")
    epoch_steps = windows_of("run") / 16
    epochs = done / epoch_steps
    strength = math.log(epochs) / math.log(8) if done == 10 else 8 / epochs
    for name, share in kept.items():
        decay = 0 if "norm" in name else 0.03 if name == "embed.weight" else 0.01
        assert 1 - share == pytest.approx(decay * strength / epoch_steps, abs=1e-6), name


def test_a_start_from_counts_keeps_the_channel_with_the_frequencies():
    model = loud_model("model.tie_embeddings=false", "model.pattern=ca")
    before = model.head.detach().clone()
    groups = split_parameters(model, config_of().optim.groups)
    decay = RepeatDecay(model, groups, has_bias_channel=True)
    decay.apply(torch.tensor([0.0, 0.25]), skip=torch.tensor(False))
    assert torch.equal(model.head[:, 0], before[:, 0])
    assert torch.equal(model.head[:, 1:], 0.75 * before[:, 1:])


def test_the_soft_targets_stop_fading_after_one_epoch():
    text = torch.arange(4000) % 300
    config = config_of("softmax_samples=16", "counts.neighbors=2", "batch_size=2", "seq_len=50")
    objective = SampledSoftmax(text, text >= 0, config, text_tokens=4000)
    batch = Batch({"ids": text[None, :50]}, {}, {})
    shares = [objective.prepare(batch, step).shared["neighbor_weight"] for step in (1, 11, 41, 99)]
    assert shares == pytest.approx([0.9, 0.45, 0.18, 0.18])


@pytest.fixture
def begun(cli, small):
    """A finished run on old.txt, and the arguments that began it."""
    written("text/old.txt", prose(3000, seed=1))
    written("new.txt", prose(3000, seed=2))
    command = [*small, *CONSTANT, "data.path=text", "steps=6", "out=run"]
    cli(*command)
    return command


@pytest.mark.parametrize("way", ["listed", "in the folder", "a source"])
def test_a_resume_takes_more_text_and_keeps_out_what_was_held_out(cli, begun, steps_taken, way):
    before = summary("run")["data"]
    # The new text holds a copy of all the old, and so of the held-out passages.
    written("new.txt", prose(3000, seed=2) + "\n" + prose(3000, seed=1))
    asked = {
        "listed": ["data.path=[text,new.txt]"],
        "a source": ["data.path=null", "data.sources={old:{path:text},new:{path:new.txt}}"],
    }.get(way, [])
    if not asked:
        Path("new.txt").rename("text/new.txt")
    steps_taken.clear()
    assert "has grown" in cli("resume", "run", *asked, "steps=9").out and len(steps_taken) == 3
    after = summary("run")["data"]
    assert after["train_tokens"] > 1.9 * before["train_tokens"]
    assert way == "a source" or after["val_digest"] == before["val_digest"]

    folder = RunFolder(Path("run").resolve())
    data = resolve(
        folder.spec(), Sources(), Listener(), Earlier.read(folder), machine=ANY_MACHINE
    ).data

    def text_of(source, split):
        return data.tokenizer.backend.decode(source.tokens(split)[:].tolist())

    trained = " ".join(text_of(source, "train") for source in data.sources.values())
    held_out = text_of(next(iter(data.sources.values())), "val").splitlines()[1:-1]
    assert held_out and not any(line in trained for line in held_out if len(line) > 30)
    assert "done already" in cli("resume", "run").out
    assert read_json(cli("eval", "run", "--json").out)["val_bpb"] > 0


def test_more_text_is_taken_only_when_asked_for(cli, begun):
    before = snapshot("run")
    assert "Add steps=12" in cli("resume", "run", "data.path=[text,new.txt]", code=2).err
    assert "keep all of the old" in cli("resume", "run", "data.path=new.txt", "steps=9", code=2).err
    assert "has changed" in cli(*begun, "data.path=[text,new.txt]", code=2).err
    assert snapshot("run") == before

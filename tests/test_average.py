"""weight_average, against the average of a plain run's checkpoints."""

import math
from pathlib import Path

import pytest
import torch
from helpers import config_of, outcome, read_json, records, summary
from safetensors.torch import load_file
from test_distributed import on_ranks

from ivme_train.training.average import share_of_step

CONSTANT = ["decay_frac=0", "warmup=2", "steps=6"]


def weights(run, step):
    return load_file(f"{run}/checkpoints/step-{step:08d}/model.safetensors")


def test_the_model_is_the_weighted_mean_of_the_steps_and_training_is_unchanged(cli, small):
    options = [*small, *CONSTANT, "optim.groups.norms.optimizer=frozen"]
    cli(*options, "save_every=1", "keep_checkpoints=9", "out=plain")
    cli(*options, "weight_average=true", "out=run")
    assert [r["loss"] for r in records("run")] == [r["loss"] for r in records("plain")]
    shares = {step: step * (step + 1) for step in range(1, 7)}  # the recurrence's closed form
    for name, found in weights("run", 6).items():
        total = sum(share * weights("plain", step)[name].double() for step, share in shares.items())
        torch.testing.assert_close(found, (total / sum(shares.values())).float())

    result = summary("run")
    assert result["val_bpb"] != pytest.approx(summary("plain")["val_bpb"], rel=1e-3)
    assert read_json(cli("eval", "run", "--json").out)["val_bpb"] == pytest.approx(
        result["val_bpb"]
    )
    blocks = result["val_blocks"]
    assert sum(blocks["bytes"]) == result["val_bytes"] and blocks == result["best_val_blocks"]
    bits = sum(blocks["nats"]) / math.log(2)
    assert bits / result["val_bytes"] == pytest.approx(result["val_bpb"], rel=1e-5)


def test_skipping_steps_keeps_the_averages_place_among_them():
    """With weights that equal the step, weighing by its square puts the mean at three quarters."""
    mean, counted = 0.0, 0
    for step in range(1, 2001):
        mean += (step - mean) * share_of_step(step)
        counted += share_of_step(step) > 0
        assert step < 40 or mean == pytest.approx(0.75 * step, rel=0.03)
    assert counted < 650


def test_the_optimizer_without_a_decay_brings_the_average():
    config = config_of("optim=quick")
    assert config.weight_average and config.decay_frac == 0


def test_a_longer_run_repeats_no_step_and_ends_in_the_same_bits(cli, small, steps_taken):
    options = [*small, *CONSTANT, "weight_average=true", "threads=2", "eval_every=2"]
    cli(*options, "steps=3", "out=run")
    cli("resume", "run", "steps=6")
    assert len(steps_taken) == 6
    cli(*options, "out=unbroken")
    assert outcome("run") == outcome("unbroken")


def test_the_best_checkpoint_holds_the_average_that_was_scored(cli, small):
    Path("val.txt").write_text("quite other words " * 30)  # on which training soon does harm
    options = [*small, *CONSTANT, "weight_average=true", "data.val_path=val.txt", "eval_every=1"]
    cli(*options, "adamw_lr=0.01", "out=run")
    found = read_json(cli("eval", "run", "--step=best", "--json").out)["val_bpb"]
    assert summary("run")["best_step"] < 6
    assert found == pytest.approx(summary("run")["best_val_bpb"])


@pytest.mark.integration
def test_ranks_average_as_one_process_does_and_resume_exactly(cli, small):
    options = [*small, *CONSTANT, "weight_average=true"]
    cli(*options, "out=one")
    on_ranks(2, *options, "out=two")
    torch.testing.assert_close(weights("two", 6), weights("one", 6), atol=1e-3, rtol=0)
    on_ranks(2, *options, "steps=3", "out=resumed")
    on_ranks(2, "resume", "resumed", "steps=6")
    assert outcome("resumed") == outcome("two")

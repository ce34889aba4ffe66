import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import EVERY_LEVER, config_of, data_of, outcome, prose, records, summary
from safetensors.torch import load_file
from tokenizers import Tokenizer

import ivme_train
from ivme_train.config.run import RunSpec
from ivme_train.data.batch.windows import Batches
from ivme_train.model.build import new_model
from ivme_train.runtime import devices
from ivme_train.runtime.kernels import HAS_THREADS
from ivme_train.training.replicas import divide_batch


def weights(run, step):
    return load_file(f"{run}/checkpoints/step-{step:08d}/model.safetensors")


def test_a_run_leaves_the_contracted_folder(cli, small):
    shown = cli(*small, "log_every=8", "eval_every=10", "adamw_lr=0.01").out
    (run,) = Path("outputs").iterdir()
    assert {"config.yaml", "tokenizer.json", "checkpoints"} < {path.name for path in run.iterdir()}
    assert Tokenizer.from_file(str(run / "tokenizer.json")).get_vocab_size() == 320
    log, result = records(run), summary(run)
    assert [(r["step"], r["phase"]) for r in log] == [
        (1, "warmup"),
        (8, "stable"),
        (16, "stable"),
        (20, "decay"),
    ]
    assert [r["step"] for r in records(run, "val_loss")] == [10, 20]
    assert list(log[1]["groups"]) == ["embedding", "attention", "mlp", "norms"]
    assert [r["groups"]["mlp"]["lr"] for r in log] == pytest.approx([0, 0.02, 0.02, 0.005])
    assert 0 < log[1]["groups"]["mlp"]["orthogonality_error"] < 1
    assert (result["status"], result["steps"], result["params"]) == ("done", 20, 30880)
    assert result["val_loss"] < log[0]["loss"] - 1
    assert "\x1b" not in shown and "Sample" in shown and str(run) in shown


def test_the_loop_equals_a_plain_loop_over_the_library(small):
    config = config_of(*small)
    ivme_train.train(
        [
            *small,
            "out=run",
            "grad_clip=0.5",
        ]
    )
    model = new_model(config.model, seed=0)
    muon, adamw = ivme_train.build_optimizers(model)
    muon.param_groups[0]["dtype"] = "float32"
    batches = Batches(data_of(config).tokens("train"), 32, seed=0)
    for step, record in enumerate(records("run")):
        windows = torch.tensor([batches.window(4 * step + row).ids.tolist() for row in range(4)])
        model.zero_grad()
        loss = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert (record["loss"], record["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), rel=1e-3
        )
        for optimizer, peak in ((muon, 0.02), (adamw, 3e-4)):
            optimizer.param_groups[0]["lr"] = peak * ivme_train.wsd_lr_multiplier(step, 20, 4)
            optimizer.step()
    torch.testing.assert_close(weights("run", 20), model.state_dict(), atol=2e-4, rtol=0)


def test_statistics_are_of_the_real_weight_change(cli, small):
    cli(*small, "steps=8", "save_every=1", "optim.muon.weight_decay=0.5", "out=run")
    before, after = weights("run", 7), weights("run", 8)
    for group, part in (("mlp", ".mlp."), ("embedding", "embed.")):
        old, new = (
            torch.cat([v.flatten() for k, v in w.items() if part in k]).double()
            for w in (before, after)
        )
        logged = records("run")[-1]["groups"][group]
        assert logged["weight_rms"] == pytest.approx(new.square().mean().sqrt().item(), rel=1e-5)
        assert logged["update_rms"] == pytest.approx(
            (new - old).square().mean().sqrt().item(), rel=1e-5
        )
        assert logged["update_ratio"] == pytest.approx(
            float((new - old).norm() / new.norm()), rel=1e-5
        )


def test_validation_scores_every_token_once(cli, small):
    text = prose(130, seed=5)
    Path("val.txt").write_text(text, encoding="utf-8")
    cli(*small, "data.val_path=val.txt", "out=run")
    model, tokenizer = ivme_train.load("run")
    end = tokenizer.token_to_id("<|endoftext|>")
    ids = torch.tensor([end, *tokenizer.encode(text).ids, end])
    pairs = zip(ids[:-1].split(32), ids[1:].split(32), strict=True)
    nats = sum(F.cross_entropy(model(x[None])[0], y, reduction="sum").item() for x, y in pairs)
    assert summary("run")["val_loss"] == pytest.approx(nats / (len(ids) - 1), rel=1e-5)
    assert summary("run")["val_bpb"] == pytest.approx(
        nats / math.log(2) / len(text.encode()), rel=1e-5
    )


@pytest.mark.parametrize(
    "division",
    [
        ["micro_batch_size=1"],
        ["micro_batch_size=3"],
        ["threads=2"],
        ["threads=2", "micro_batch_size=2"],
    ],
)
def test_dividing_the_batch_changes_no_mathematics(cli, small, trained, division):
    cli(*small, *division, "out=run")
    for key in ("loss", "grad_norm", "val_loss"):
        assert [r[key] for r in records("run", key)] == pytest.approx(
            [r[key] for r in records(trained, key)], rel=1e-3
        )


def test_dividing_the_batch_changes_no_sample_or_mask(cli, small):
    cli(*small, *EVERY_LEVER, "out=whole")
    for rows in (2, 4):  # With 4, each replica has one micro-batch, and sparse gradients.
        cli(*small, *EVERY_LEVER, "threads=2", f"micro_batch_size={rows}", f"out=by{rows}")
        found = weights(f"by{rows}", 20)
        torch.testing.assert_close(found, weights("whole", 20), atol=5e-3, rtol=0)
        norms = ([r["grad_norm"] for r in records(run)] for run in (f"by{rows}", "whole"))
        assert next(norms) == pytest.approx(next(norms), rel=1e-2)


def test_logging_and_saving_do_not_change_the_weights(cli, small, trained):
    cli(*small, "log_every=7", "eval_every=3", "save_every=2", "out=run")
    cli(*small, "seed=1", "out=other")
    assert summary("run")["weights_sha256"] == summary(trained)["weights_sha256"]
    assert summary("other")["weights_sha256"] != summary(trained)["weights_sha256"]


def test_the_last_matching_rule_wins(cli, small):
    first = '+optim.groups.first={match:"blocks.0.*",ndim:2,optimizer:muon,lr_scale:0.5}'
    cli(
        *small,
        first,
        "optim.groups.mlp.optimizer=adamw",
        "optim.groups.embedding.optimizer=frozen",
        "out=run",
    )
    groups = records("run")[9]["groups"]
    assert {name: (g["optimizer"], g["lr"]) for name, g in groups.items()} == {
        "embedding": ("frozen", 0),
        "attention": ("muon", 0.02),
        "mlp": ("adamw", 3e-4),
        "norms": ("adamw", 3e-4),
        "first": ("muon", 0.01),
    }
    assert torch.equal(
        weights("run", 20)["embed.weight"], new_model(config_of(*small).model, 0).embed.weight
    )


def test_adamw_alone_takes_lr(cli, small):
    cli(*small, "optim=adamw", "lr=0.004", "out=run")
    groups = records("run")[6]["groups"]
    assert {g["optimizer"] for g in groups.values()} == {"adamw"} and groups["mlp"]["lr"] == 0.004


@pytest.mark.integration
@pytest.mark.parametrize("loss", ["softmax_samples=16", "softmax_samples=null"])
def test_a_compiled_run_follows_an_eager_one_and_resumes_exactly(cli, small, loss):
    if devices.missing_compiler("cpu"):
        pytest.skip("needs a C++ compiler")
    options = [*small, "threads=2", "model.context=80", *EVERY_LEVER, loss]
    cli(*options, "out=eager")
    cli(*options, "compile=true", "out=alone")
    assert [r["loss"] for r in records("alone")] == pytest.approx(
        [r["loss"] for r in records("eager")], rel=1e-3
    )
    cli("-m", *options, "compile=true", "steps=20,30", "out=sweep")
    assert outcome(next(Path("sweep").glob("steps_20*"))) == outcome("alone")
    assert "no longer bit-exact" in cli("resume", "alone", "steps=24", "compile=false").err


def test_without_a_compiler_it_says_so_and_runs_eagerly(cli, small, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(devices.kernels, "library", devices.kernels.library.__wrapped__)
    monkeypatch.setattr(devices, "missing_compiler", devices.missing_compiler.__wrapped__)
    assert "eager mode" in cli(*small, "compile=auto", "out=run").out
    assert summary("run")["hardware"]["compile"] is False
    assert "compile=false" in cli(*small, "compile=true", code=2).err


def test_the_library_leaves_the_process_as_it_found_it(small):
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    first, second = ivme_train.train(small), ivme_train.train([*small, "deterministic=true"])
    assert first["weights_sha256"] == second["weights_sha256"] and first["out"] != second["out"]
    assert torch.get_num_threads() == threads and torch.equal(torch.get_rng_state(), state)
    assert not torch.are_deterministic_algorithms_enabled()
    with pytest.raises(ivme_train.InputError, match="lr"):
        ivme_train.train(["lr=-1"])


@pytest.mark.integration
def test_a_run_whose_compiler_fails_goes_on_eagerly_and_says_so(cli, small, trained, monkeypatch):
    def broken_backend(graph, inputs):
        raise OSError("no Triton today")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=broken_backend))
    monkeypatch.setattr(devices, "missing_compiler", lambda device: None)
    monkeypatch.setattr(RunSpec, "uses_torch_compile", property(lambda spec: spec.compile))
    monkeypatch.setattr(RunSpec, "uses_cpu_kernels", False)
    assert cli(*small, "compile=true", "out=run").err.count("goes on in eager mode") == 1
    assert outcome("run") == outcome(trained) and summary("run")["hardware"]["compile"] is False
    assert "eager mode" not in cli("resume", "run", "steps=22").err


@pytest.mark.parametrize(
    ("settings", "threads", "replicas"),
    [
        ({}, 8, 8),
        ({}, 11, 8),  # a prime number of cores
        ({"batch_size": 4, "seq_len": 512}, 10, 4),
        ({"batch_size": 256}, 32, 32),
        ({"batch_size": 256, "model.width": 1024}, 32, 8),  # whose operations threads can share
        ({"batch_size": 7}, 2, 1),
    ],
)
def test_many_cores_get_many_replicas(settings, threads, replicas):
    config = config_of("device=cpu", f"threads={threads}", "seq_len=256").changed(settings)
    eager, fused = (SimpleNamespace(**vars(config), uses_cpu_kernels=on) for on in (False, True))
    assert divide_batch(eager, config.batch_size, 1)[0] == replicas
    assert divide_batch(fused, config.batch_size, 1)[0] == (1 if HAS_THREADS else replicas)

"""The accelerator's path, on a device that is not the CPU.

Registering a device changes torch for good, so these tests run in a process of their own.
"""

import dataclasses
import functools
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
import yaml
from helpers import (
    EVERY_LEVER,
    ROOT,
    config_of,
    outcome,
    processes,
    read_json,
    records,
    summary,
    written,
)

import ivme_train
from ivme_train.events import Listener
from ivme_train.planning.resolve import resolve
from ivme_train.planning.sources import Sources

RECIPES = sorted({path.stem for path in (ROOT / "conf/recipe").glob("*.yaml")} - {"finetune"})


@pytest.fixture(scope="module")
def on_device(environment):
    with ProcessPoolExecutor(1, processes) as pool:
        yield lambda *call: pool.submit(in_folder, Path.cwd(), dict(os.environ), *call).result()


def in_folder(folder, variables, function, *arguments):
    os.chdir(folder)
    os.environ.update(variables)
    return function(*arguments)


def counted(options):
    from benchmarks.launches import counted_steps

    return counted_steps(options)


def sampled(run):
    from benchmarks.simulated_device import DEVICE, simulated_gpu

    from ivme_train.inference.sampling import Sampling, generate

    model, _ = ivme_train.load(run)
    allowed, greedy = torch.ones(model.config.vocab_size, dtype=torch.bool), Sampling(6, 0)
    on_host = list(generate(model, [5, 6], greedy, allowed))
    with simulated_gpu():
        return on_host, list(generate(model.to(DEVICE), [5, 6], greedy, allowed))


def losses(run):
    return [record["loss"] for record in records(run)] + [summary(run)["val_loss"]]


@pytest.mark.parametrize(
    "options", [[], EVERY_LEVER, *([f"recipe={name}"] for name in RECIPES)], ids=" ".join
)
def test_a_recipe_follows_the_cpu_without_waiting_and_resumes_exactly(on_device, small, options):
    options = [*small, *options, "steps=8", "warmup=2", "log_every=4", "eval_every=4"]
    ivme_train.train([*options, "out=cpu"], quiet=True)
    steps = on_device(counted, [*options, "save_every=4", "out=run"])
    assert losses("run") == pytest.approx(losses("cpu"), rel=2e-3)
    assert {step["host_reads"] for step in steps.values()} == {0}
    if options[len(small) :][0] == "steps=8":  # ids, targets, their count and the rate
        assert {steps[step]["copies_from_host"] for step in range(2, 9)} == {4}
    assert [steps[step]["new_shapes"] for step in range(5, 9)] == [0] * 4

    unbroken = outcome("run")
    for path in [Path("run/summary.json"), *Path("run").glob("checkpoints/step-*[5-8]/*")]:
        path.unlink()
    assert min(on_device(counted, [*options, "out=run"])) == 5
    assert outcome("run") == unbroken
    on_host, there = on_device(sampled, "run")
    assert there == on_host


def test_a_fine_tune_on_conversations_follows_the_cpu(on_device, tiny_text, trained):
    chats = (f'{{"instruction": "the cat {i}", "output": "sat on a mat"}}\n' for i in range(80))
    Path("chats.jsonl").write_text("".join(chats))
    options = [*tiny_text, "recipe=finetune", f"init_from={trained}", "data.path=chats.jsonl"]
    ivme_train.train([*options, "steps=4", "out=cpu"], quiet=True)
    assert on_device(counted, [*options, "steps=4", "out=run"])[3]["host_reads"] == 0
    assert losses("run") == pytest.approx(losses("cpu"), rel=2e-3)


def with_a_bad_third_step(options):
    from unittest import mock

    from ivme_train.training.gradients import Gradients

    real, calls = Gradients.backward, iter(range(1, 99))

    def backward(self, *arguments):
        loss = real(self, *arguments)
        if next(calls) == 3:
            for parameter in self.model.parameters():
                parameter.grad.fill_(torch.nan)
        return loss

    with mock.patch.object(Gradients, "backward", backward):
        return counted(options)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_device_skips_a_bad_step_whole(on_device, small, precision):
    options = [*small, *EVERY_LEVER, "optim=muon_tuned", "steps=4", "warmup=0", "log_every=4"]
    options += ["weight_average=true"]
    if precision == "fp32":
        variants = ["coefficients=polar_express", "cautious_decay=true", "momentum_warmup=9"]
        options += [f"optim.muon.{variant}" for variant in variants]
    options += [f"precision={precision}", "save_every=1", "keep_checkpoints=9", "out=run"]
    assert on_device(with_a_bad_third_step, options)[3]["host_reads"] == 0
    two, three, four = (Path(f"run/checkpoints/step-{step:08d}") for step in (2, 3, 4))
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert (
            (two / name).read_bytes() == (three / name).read_bytes() != (four / name).read_bytes()
        )
    assert [record["step"] for record in records("run", "skipped")] == [3]
    scales = [read_json(folder / "state.json")["progress"]["loss_scale"] for folder in (two, three)]
    assert scales[1] == (scales[0] / 2 if precision == "fp16" else scales[0])


def mixing_devices():
    from benchmarks.simulated_device import DEVICE, simulated_gpu

    with simulated_gpu() as counts:
        before, there = counts.reads, torch.ones(3, device=DEVICE)
        there.sum().item(), there.tolist(), bool(there[0])
        assert counts.reads == before + 3
        there + torch.ones(3)


def test_the_simulation_notices_reads_and_tensors_left_on_the_host(on_device):
    with pytest.raises(RuntimeError, match="left on the host"):
        on_device(mixing_devices)


def one_rank_of_eight(options):
    """With torch's fake process group, whose collectives return at once."""
    import torch.distributed as dist
    from benchmarks.simulated_device import DEVICE, simulated_gpu
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from ivme_train.model.build import new_model, weights_of
    from ivme_train.runs.checkpoint import Progress
    from ivme_train.runtime.world import World
    from ivme_train.training.clock import Clock
    from ivme_train.training.listener import RunListener
    from ivme_train.training.trainer import State, Trainer

    with simulated_gpu() as counts:
        run = resolve(config_of(*options), Sources(), Listener())
        dist.init_process_group("cpu:fake,simulated:fake", store=FakeStore(), rank=3, world_size=8)
        try:
            state = State(weights_of(new_model(run.spec.model, 0)), {}, Progress())
            trainer = Trainer(run, state, DEVICE, World(3, 8), RunListener(), Clock(0, 0, run))
            before = counts.reads
            values = [trainer.train_step(step).values for step in (1, 2)]
            return counts.reads - before, torch.cat(values).isfinite().all().item()
        finally:
            dist.destroy_process_group()


def test_a_rank_of_many_never_waits_either(on_device, small):
    assert on_device(one_rank_of_eight, [*small, *EVERY_LEVER, "batch_size=16"]) == (0, True)


def replayed(options, fault=None):
    """Train with a tape for a CUDA graph. Return the numbers of replays and of failed captures."""
    from unittest import mock

    from benchmarks.simulated_device import simulated_gpu
    from graph_tape import Tape, taped_graphs

    from ivme_train.reporting.display import Display
    from ivme_train.training.trainer import Trainer

    real = Trainer._update

    def update(self, step, multiplier, is_logged, batch):
        if fault == "the rate is a number":
            shared = {key: value for key, value in batch.shared.items() if key != "multiplier"}
            batch = dataclasses.replace(batch, shared=shared)
        metrics = real(self, step, multiplier, is_logged, batch)
        if fault == "a logged step reads" and is_logged:
            metrics.values[0].item()
        return metrics

    with (
        simulated_gpu(),
        taped_graphs(),
        mock.patch.object(Trainer, "_update", update),
        mock.patch.object(Display, "warning") as warning,
    ):
        ivme_train.train(options, quiet=True)
        return Tape.replays, str(warning.call_args_list).count("CUDA graph failed")


VARIANTS = ["optim.muon={momentum_warmup:5,cautious_decay:true,coefficients:polar_express}"]
TAPED = ["steps=7", "warmup=4", "log_every=3", "eval_every=4", "save_every=4"]


@pytest.mark.parametrize(
    "options",
    [
        ["optim=muon_tuned", "precision=fp16", *VARIANTS],
        ["recipe=quick", "softmax_samples=16", "chats"],
    ],
    ids=" ".join,
)
def test_a_replayed_step_equals_a_launched_one(on_device, small, options):
    if "chats" in options:
        chats = (f'{{"instruction": "the cat {i}", "output": "sat on {i}"}}\n' for i in range(40))
        path = written("chats.jsonl", "".join(chats))
        options = [*options[:-1], "model.dropout=0.1", f"data.path={path}"]
    else:
        variants = ["coefficients=polar_express", "cautious_decay=true", "momentum_warmup=5"]
        options = [*options, *(f"optim.muon.{variant}" for variant in variants)]
    options = [*small, *TAPED, *options]
    on_device(counted, [*options, "out=launched"])
    assert on_device(replayed, [*options, "out=run"]) == (6, 0)
    assert outcome("run") == outcome("launched")
    shutil.rmtree("run/checkpoints/step-00000007")
    Path("run/summary.json").unlink()
    assert on_device(replayed, [*options, "out=run"])[0] < 6
    assert outcome("run") == outcome("launched")


def test_a_rate_in_the_graph_is_noticed_and_a_failed_capture_costs_nothing(on_device, small):
    options = [*small, *TAPED]
    on_device(counted, [*options, "out=launched"])
    assert on_device(replayed, [*options, "out=baked"], "the rate is a number") == (6, 0)
    assert summary("baked")["weights_sha256"] != summary("launched")["weights_sha256"]
    assert on_device(replayed, [*options, "out=failed"], "a logged step reads") == (1, 1)
    assert outcome("failed") == outcome("launched")


def operators_of(options):
    """Return the device's operators in training, validation and sampling, as name.overload."""
    from benchmarks.simulated_device import observers

    used = set()
    observers.append(lambda op, *_: lambda _: used.add(op.__name__.removesuffix(".default")))
    try:
        counted([*options, "out=run"])
        sampled("run")
    finally:
        observers.pop()
    return used


@functools.cache
def torch_operators():
    import torchgen

    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {entry["func"].partition("(")[0]: entry for entry in entries}


def runs_on_mps(name):
    """A composite operator has no kernel of its own, and an entry without `dispatch` is one."""
    entry = torch_operators()[name]
    kernels = " ".join(entry.get("dispatch", ()))
    if "MPS" in kernels.replace(",", " ").split() or "Composite" in kernels:
        return True
    if "structured_delegate" in entry:
        return runs_on_mps(entry["structured_delegate"])
    return not kernels and "ufunc_inner_loop" not in entry


@pytest.mark.parametrize("recipe", ["null", *RECIPES, "finetune"])
def test_every_operator_of_a_recipe_has_a_kernel_on_a_mac(
    on_device, small, tiny_text, trained, recipe
):
    options = [
        *small,
        *EVERY_LEVER,
        "optim=muon_tuned",
        "model.kv_heads=1",
        "model.logit_softcap=9",
    ]
    if recipe == "finetune":
        chats = (f'{{"instruction": "the cat {i}", "output": "sat on {i}"}}\n' for i in range(40))
        path = written("chats.jsonl", "".join(chats))
        options = [*tiny_text, f"init_from={trained}", f"data.path={path}"]
    used = on_device(operators_of, [*options, f"recipe={recipe}", "steps=2", "warmup=0"])
    assert {"mm", "_fused_adamw_.tensor_lr"} < used and not runs_on_mps("take")
    assert [name for name in sorted(used) if not runs_on_mps(name)] == []
    assert not any(
        "unique" in name for name in used
    )  # Its counts are wrong there (pytorch#111173).

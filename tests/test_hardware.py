"""Hardware that the tests do not have, as far as a CPU can stand in for it."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from helpers import config_of, outcome, read_json, records, written

from ivme_train.config.run import RunSpec
from ivme_train.events import Listener
from ivme_train.inference import sampling
from ivme_train.planning import memory, this_machine
from ivme_train.runs.folder import RunFolder
from ivme_train.runtime import devices, launch
from ivme_train.text import command_line
from ivme_train.training.gradients import Gradients


def test_fp16_follows_fp32_and_its_scale_resumes(cli, small, trained, monkeypatch):
    monkeypatch.setattr("ivme_train.training.loss_scale.STEPS_TO_DOUBLE", 1)
    cli(*small, "precision=fp16", "out=unbroken")
    for key in ("loss", "grad_norm"):
        expected = [record[key] for record in records(trained, key)]
        assert [r[key] for r in records("unbroken", key)] == pytest.approx(expected, rel=0.02)
    state = read_json(Path("unbroken/checkpoints/step-00000020/state.json"))["progress"]
    assert 1 < state["loss_scale"] < 2**24 and not state["skipped_steps"]  # it met its limit
    cli(*small, "precision=fp16", "steps=10", "out=run")
    cli("resume", "run", "steps=20")
    assert outcome("run") == outcome("unbroken")


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(devices, "gpu_problem", devices.gpu_problem.__wrapped__)
    monkeypatch.setattr(devices, "fastest_dtype", devices.fastest_dtype.__wrapped__)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def pretend(capability, works=True):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: works)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
        monkeypatch.setattr(devices, "_nvidia_gpu", lambda: "Tesla T4 with driver 535.1")
        listener, warnings = Listener(), []
        listener.warning = warnings.append
        return devices.choose_runtime(config_of("compile=false"), listener), "".join(warnings)

    return pretend


def test_each_gpu_gets_its_precision_or_a_warning(gpu):
    assert [gpu(c)[0].precision for c in ((7, 5), (9, 0))] == ["fp16", "bf16"]
    for (runtime, warning), cause in (
        (gpu((6, 1)), "6.1"),
        (gpu((7, 5), works=False), "driver 535"),
    ):
        assert runtime.device != "cuda" and cause in warning and "older CUDA" in warning


def test_a_parent_is_not_trained_in_fp16_unless_that_is_asked_for(gpu):
    gpu((7, 5))
    for asked, expected in (("auto", "fp32"), ("fp16", "fp16")):
        config = config_of("compile=false", "init_from=google/gemma-3-270m", f"precision={asked}")
        assert devices.choose_runtime(config, Listener()).precision == expected


def test_a_card_that_is_too_new_or_has_no_triton_is_named(gpu, monkeypatch):
    assert "CUDA 12.8 or newer" in gpu((13, 0))[1]
    gpu((6, 1))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    assert "Triton" in devices.missing_compiler.__wrapped__("cuda")


def test_a_rank_asks_only_about_its_own_gpu(gpu, monkeypatch):
    gpu((9, 0))
    asked = []
    for name, value in {"RANK": "3", "LOCAL_RANK": "3", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda n: asked.append(n) or (9, 0))
    assert devices.gpu_problem() is None and asked == [3]


def test_tf32_is_on_only_inside_a_run_that_asks_for_it(trained):
    spec, matmul = RunFolder(trained).spec(), torch.backends.cuda.matmul
    for asked in (True, False):
        with devices.applied(RunSpec.of(spec, tf32=asked)):
            assert matmul.allow_tf32 is asked
        assert not matmul.allow_tf32


def test_a_loss_scale_that_collapses_gets_a_warning(cli, small, monkeypatch):
    real = Gradients.backward

    def overflowing(self, objective, batch, scale):
        loss = real(self, objective, batch, scale)
        self.model.head.grad[0, 0] = torch.inf if scale > 1 else 0
        return loss

    monkeypatch.setattr(Gradients, "backward", overflowing)
    assert cli(*small, "precision=fp16", "steps=4").err.count("fallen to 1") == 1


@pytest.mark.parametrize(
    ("word", "quoted"),
    [(r"C:\runs\a", r"C:\runs\a"), ("my run", '"my run"'), ("$it's", "'$it''s'"), ("a&b", '"a&b"')],
)
def test_commands_are_quoted_for_windows(monkeypatch, word, quoted):
    monkeypatch.setattr("ivme_train.text.sys", SimpleNamespace(platform="win32"))
    assert command_line(word) == quoted


def test_the_chosen_micro_batch_is_saved_and_kept(cli, small, trained, monkeypatch):
    three_rows = memory.peak_bytes(RunSpec.of(RunFolder(trained).spec(), batch_size=3), 1)
    free = (three_rows - memory.PROCESS_BYTES) / memory.USABLE_SHARE
    with monkeypatch.context() as patch:
        patch.setattr(this_machine, "available_bytes", lambda _: free)
        cli(*small, "steps=4", "out=run")
    assert "bit-exact" not in cli("resume", "run", "steps=6").err
    assert yaml.safe_load(Path("run/config.yaml").read_text())["micro_batch_size"] == 2


@pytest.mark.parametrize(
    ("environment", "threads"),
    [
        ({}, 64),
        ({"OMP_NUM_THREADS": "3"}, 3),
        ({"OMP_NUM_THREADS": "1"}, 1),
        ({"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "2"}, 32),  # which torchrun sets by itself
    ],
)
def test_threads_follow_the_cores_and_the_user(monkeypatch, environment, threads):
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert launch.default_threads() == threads


@pytest.mark.parametrize(
    "limits",
    [
        {"memory.max": "max", "job/memory.max": "5000000", "job/step/memory.max": "7000000"},
        {"memory/memory.limit_in_bytes": "5000000"},
    ],
)
def test_memory_follows_the_lowest_limit_of_a_container(monkeypatch, limits):
    monkeypatch.setattr(this_machine, "CGROUPS", Path("cgroup"))
    monkeypatch.setattr(this_machine, "OWN_CGROUP", Path(written("own", "0::/job/step\n")))
    for name, content in limits.items():
        written(f"cgroup/{name}", content + "\n")
    assert this_machine.total_bytes("cpu") == 5_000_000


def test_sampling_keeps_to_the_same_threads(cli, small, monkeypatch):
    before, seen = torch.get_num_threads(), []
    monkeypatch.setattr(sampling, "choose", lambda *_: seen.append(torch.get_num_threads()) or 65)
    cli(*small, "threads=3", "steps=4", "out=run")
    assert set(seen) == {3}
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    cli("sample", "run", "--length", 1)
    assert seen[-1] == 5 and torch.get_num_threads() == before


@pytest.mark.parametrize(("flag", "missing"), [("/help", None), ("--version", "C++ compiler")])
def test_msvc_is_asked_for_its_help_and_not_for_a_version(monkeypatch, flag, missing):
    Path(written("cl", f'#!/bin/sh\n[ "$1" = {flag} ]\n')).chmod(0o700)
    monkeypatch.setenv("CXX", str(Path("cl").absolute()))
    written("include/Python.h", "")
    monkeypatch.setattr("sysconfig.get_path", lambda _: "include")
    monkeypatch.setattr("importlib.util.find_spec", lambda _: True)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (9, 0))
    assert devices.missing_compiler.__wrapped__("cuda") == missing

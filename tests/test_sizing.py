import dataclasses
import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from helpers import config_of, outcome, prose, summary

from ivme_train.config.identity import differences
from ivme_train.config.roles import Role
from ivme_train.data.estimate import TextSize
from ivme_train.events import Listener
from ivme_train.model.build import new_model
from ivme_train.model.size import body_matrices
from ivme_train.planning import this_machine as probes
from ivme_train.planning.cost import EAGER_OVERHEAD, LOGIT_BYTES, step_seconds
from ivme_train.planning.sizing import sized
from ivme_train.planning.sources import Sources
from ivme_train.planning.this_machine import this_machine
from ivme_train.runs.folder import RunFolder
from ivme_train.runtime.machine import ANY_MACHINE, Machine, described_machine

RUNTIME = ["device=cpu", "precision=fp32", "compile=false", "threads=1"]


@pytest.fixture
def choose(monkeypatch):
    def choose(*overrides, megabytes=1e5, pace=1e11, machine=None):
        cpu = Machine(
            name="cpu",
            device="cpu",
            memory_gb=8,
            tflops=pace / 1e12,
            activation_gb_per_s=pace / 1e11,
            utilisation=(1, 1),
            step_overhead_ms=0,
        )
        size = TextSize(text_bytes=int(megabytes * 1e6), longest_bytes=1000)
        monkeypatch.setattr(Sources, "measure", lambda *_: {"": size})
        return sized(
            config_of("model=auto", *RUNTIME, *overrides), Sources(), Listener(), machine or cpu
        )

    return choose


def test_the_model_grows_with_the_time_the_pace_and_the_text(choose):
    for chosen in (
        [choose(f"minutes={minutes}") for minutes in (0.5, 20, 120)],
        [choose("minutes=10", pace=pace) for pace in (1e10, 2e11, 1e12)],
        [choose(f"epochs={epochs}", megabytes=0.7) for epochs in (8, 24, 60)],
        [choose("minutes=6000", megabytes=size) for size in (0.04, 0.4, 100)],
        [choose(f"tokens={tokens}") for tokens in (1e5, 4e6, 2e7)],
    ):
        small, middle, large = (body_matrices(config.model) for config in chosen)
        assert small < middle < large


def test_a_short_run_gets_the_settings_of_a_long_one_so_that_it_resumes_well(choose):
    short, long = (choose(f"steps={steps}", megabytes=1.6) for steps in (75, 600))
    assert differences(short, long, Role.DEFINES) == {} and short.repeats.dropout > 0


def test_little_text_gets_a_small_vocabulary_and_all_of_its_time(choose):
    plenty, little = (choose("minutes=10", megabytes=size) for size in (1000, 0.4))
    assert little.model.vocab_size < plenty.model.vocab_size and little.most_epochs is None


def test_endless_repeats_do_not_grow_the_model_for_ever(choose):
    long, longer = (choose(f"epochs={epochs}", megabytes=0.7) for epochs in (100, 10000))
    assert long.model == longer.model
    assert choose("epochs=100", megabytes=0.06).model.width < 128  # a wide one memorises it


def test_a_model_that_its_run_has_outgrown_is_named(cli, small):
    advice = "larger model would do clearly better"
    assert advice not in cli(*small, "steps=6", "out=run").text
    narrow = ["model.layers=1", "model.width=8", "model.ffn=8", "batch_size=16"]
    assert advice in " ".join(cli(*small, *narrow, "steps=12", "out=narrow").text.split())


def test_a_mixture_is_sized_for_the_text_that_its_weights_draw(choose, monkeypatch):
    def mixed(small, large):
        sources = f"data.sources={{a:{{path:small,{small}}},b:{{path:large,{large}}}}}"
        return sized(
            config_of("model=auto", *RUNTIME, "tokens=2e8", sources),
            Sources(),
            Listener(),
            ANY_MACHINE,
        )

    alone = choose("tokens=2e8", megabytes=1)
    sizes = {"a": TextSize(10**6, 1000), "b": TextSize(10**9, 1000)}
    monkeypatch.setattr(Sources, "measure", lambda *_: sizes)
    assert mixed("weight:1", "weight:0").model == alone.model
    mostly_small, by_size = mixed("weight:999", "weight:1"), mixed("weight:null", "weight:null")
    assert mostly_small.model.width < by_size.model.width


def test_a_gpu_gets_a_batch_that_fills_it_and_rates_to_match(choose):
    def on_gpu(*overrides):
        return choose("device=cuda", *overrides, machine=described_machine("h100"))

    gpu, cpu = on_gpu("tokens=1e8"), choose("tokens=1e8")
    assert gpu.step_tokens >= 65536 > cpu.step_tokens and gpu.model == cpu.model
    assert cpu.lr < gpu.lr <= 2 * cpu.lr and cpu.adamw_lr < gpu.adamw_lr
    assert on_gpu("minutes=10").step_tokens >= 65536
    assert 4e6 / on_gpu("tokens=4e6").step_tokens > 350  # a short run keeps its steps


def test_quick_keeps_its_soft_targets_for_as_long_as_they_teach(choose):
    short, repeated = (choose("recipe=quick", "minutes=10", megabytes=mb) for mb in (1e3, 0.1))
    assert short.counts.neighbors == repeated.counts.neighbors > 0
    assert repeated.model.vocab_size <= 1024 and repeated.softmax_samples
    assert short.model.head_dim >= 64 and short.model.ffn == 2 * short.model.width
    assert choose("recipe=quick", "tokens=2e8").counts.neighbors == 0
    assert choose("recipe=quick", "tokens=2e8", "device=cuda", "counts.neighbors=4").softmax_samples


@pytest.mark.parametrize(
    ("overrides", "compiles"),
    [
        (["minutes=2"], True),
        (["recipe=quick", "steps=9"], True),
        (["compile=false"], False),
    ],
)
def test_a_cpu_uses_its_kernels_however_short_the_run(monkeypatch, overrides, compiles):
    monkeypatch.setattr("ivme_train.runtime.devices.missing_compiler", lambda *_: None)
    assert this_machine(config_of("device=cpu", *overrides), Listener()).compile == compiles


def test_what_the_user_set_stays(choose):
    given = {"model.width": 96, "batch_size": 16, "lr": 0.014, "optim.muon.weight_decay": 0.3}
    chosen = choose("minutes=600", *(f"{key}={value}" for key, value in given.items()), megabytes=1)
    assert {key: chosen.flat[key] for key in given} == given and chosen.model.ffn == 192
    assert choose("minutes=10", "model.heads=32").model.width % 64 == 0


def test_auto_says_its_choice_in_one_line_and_ends_as_plain_values(cli):
    Path("a.txt").write_text(prose(200), encoding="utf-8")
    command = ["model=auto", "data.path=a.txt", "minutes=60", "most_epochs=9", *RUNTIME, "out=run"]
    (line,) = (line for line in cli(*command).out.splitlines() if "model=auto chose" in line)
    model = RunFolder(Path("run")).spec().model
    assert f"width {model.width}," in line and line.endswith("parameters.") and len(line) < 100
    assert "done already" in cli(*command).out
    text = Path("run/config.yaml").read_text()
    assert "auto" not in text.replace(str(Path.cwd()), "") and summary("run")["status"] == "done"
    assert yaml.safe_load(text)["steps"] == summary("run")["steps"]
    Path("plain.yaml").write_text(text)
    cli("-cd", ".", "-cn", "plain", "out=again")
    assert outcome("again") == outcome("run")


def test_a_starved_model_is_warned_of(cli, small):
    assert "starved" not in cli(*small, "model.width=16", "steps=100", "dry_run=true").text
    shown = cli(*small, "model.width=512", "steps=100", "dry_run=true").text
    assert all(word in shown for word in ("starved", "Estimated time", "GB", "per parameter"))


def test_a_cpus_step_takes_the_time_of_its_products_and_of_its_activations():
    """The products are counted by hand, and the activations in a real forward pass."""
    config = config_of("model=tiny", "optim=adamw", "batch_size=2", *RUNTIME)
    tokens, matrices = 2 * 256, 4 * (4 * 128**2 + 3 * 128 * 384) + 4096 * 128
    flops = tokens * (6 * matrices + 6 * 4 * 128 * 256)
    cpu = dataclasses.replace(ANY_MACHINE, utilisation=(0.5, 0.5), step_overhead_ms=0)
    slow_products = dataclasses.replace(cpu, tflops=0.01, activation_gb_per_s=1e9)
    assert step_seconds(config, slow_products) == pytest.approx(flops / 0.005e12, rel=1e-3)

    model = new_model(config.model, 0)
    with torch.profiler.profile(profile_memory=True) as profile:
        hidden = model.hidden_states(torch.zeros(2, 256, dtype=torch.int64))
    kept = sum(event.self_cpu_memory_usage for event in profile.events())
    moved = EAGER_OVERHEAD * (kept + LOGIT_BYTES * tokens * 4096)
    slow_memory = dataclasses.replace(cpu, tflops=1e9, activation_gb_per_s=2)
    assert hidden.requires_grad
    assert step_seconds(config, slow_memory) == pytest.approx(moved / 2e9, rel=0.15)


def test_this_machine_has_the_rates_that_were_measured(monkeypatch, tmp_path):
    monkeypatch.setenv("IVME_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(probes, "matmul_rate", lambda *_: 5e10)
    monkeypatch.setattr(probes, "activation_rate", lambda *_: 3e9)
    first = this_machine(config_of(*RUNTIME), Listener())
    assert (first.tflops, first.activation_gb_per_s) == pytest.approx((0.05, 3))
    monkeypatch.delattr(probes, "matmul_rate")
    assert this_machine(config_of(*RUNTIME), Listener()) == first


def test_a_cpus_step_waits_for_the_softmax_of_the_logits_that_it_scores():
    def seconds(*settings):
        config = config_of("recipe=quick", *RUNTIME, *settings)
        return step_seconds(config, dataclasses.replace(ANY_MACHINE, tflops=1e9))

    assert seconds("softmax_samples=4096") > 1.5 * seconds()
    assert seconds("model.vocab_size=32768") == pytest.approx(seconds())


def test_a_probe_leaves_out_its_slow_first_calls(monkeypatch):
    def rate(*first):
        seconds, clock = itertools.chain(first, itertools.repeat(0.1)), [0.0]
        monkeypatch.setattr(probes, "time", SimpleNamespace(perf_counter=lambda: clock[-1]))
        monkeypatch.setattr(
            probes, "map_on_cores", lambda *_: clock.append(clock[-1] + next(seconds))
        )
        return probes.activation_rate(1)

    assert rate(0.2, 0.15) == pytest.approx(rate())

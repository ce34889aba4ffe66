"""ivme-train plan, and the memory that planning counts."""

import dataclasses
import itertools
import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import config_of, prose, read_json, summary, written

from ivme_train.data.tokenize.loading import load_tokenizer
from ivme_train.events import Listener
from ivme_train.model.build import new_model
from ivme_train.model.size import forward_pass
from ivme_train.planning import memory, this_machine
from ivme_train.planning.resolve import choose_spec, resolve
from ivme_train.planning.sources import Sources
from ivme_train.runtime.cores import using_threads
from ivme_train.runtime.machine import ANY_MACHINE, described_machine, peak_flops
from ivme_train.training import scoring
from ivme_train.training.replicas import divide_batch
from ivme_train.training.scoring import Row, score_rows


@pytest.fixture
def plan(cli):
    written("a.txt", "a" * 3_000_000)
    written("b.txt", "b" * 1_000_000)
    return lambda *overrides: read_json(cli("plan", *overrides, "--json").out)


def test_a_plan_for_a_described_machine_is_plain_arithmetic(plan):
    written(
        "box.yaml", "{memory_gb: 40, tflops: 100, utilisation: [0.25, 0.5], step_overhead_ms: 0}"
    )
    sources = "data.sources={a:{path:a.txt,weight:1},b:{path:b.txt,weight:3}}"
    run = ["model=ivme_v3", sources, "tokens=1e10", "batch_size=256", "eval_every=null"]
    found = plan(*run, "machine=box.yaml", "devices=4", "price=2")
    matrices = 16 * (4 * 320**2 + 3 * 320 * 864) + 16000 * 320
    assert found["parameters"] == 24_956_480 and found["tokens"] == pytest.approx(1e10, rel=1e-4)
    assert found["flops"] == found["tokens"] * (6 * matrices + 12 * 16 * 320 * 1024)
    hours = 1e10 * (6 * matrices + 6 * 16 * 320 * 1024) / (4 * 100e12) / 3600
    assert found["hours"] == pytest.approx({"low": 2 * hours, "high": 4 * hours}, rel=0.01)
    assert found["cost"] == pytest.approx({end: 8 * h for end, h in found["hours"].items()})
    a, b = found["sources"].values()
    assert (a["share"], b["share"]) == pytest.approx((0.25, 0.75))
    assert b["epochs"] == pytest.approx(9 * a["epochs"], rel=1e-3)
    assert found["fits"] and found["download_bytes"] == 0 and not Path("outputs").exists()


def test_a_plan_for_this_machine_has_the_sizes_of_the_run(plan, cli, small, trained):
    found, result = plan(*small), summary(trained)
    assert (found["parameters"], found["steps"]) == (result["params"], result["steps"])
    assert found["machine"]["name"] == result["hardware"]["name"] and found["cost"] is None
    stored = sum(f.stat().st_size for f in trained.glob("checkpoints/step-00000020/*.safetensors"))
    assert found["disk"]["checkpoints"] / 5 == pytest.approx(stored, rel=0.05)
    assert "30,880" in cli("plan", *small).out


def planned_tokens(plan, *overrides):
    return plan("data.val_fraction=0.001", *overrides)["sources"]["data"]["tokens"]


@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
def test_token_files_are_counted_at_their_own_width(plan, dtype):
    written("tokens/a.bin", (np.arange(100_000) % 250 + 1).astype(dtype).tobytes())
    shards = ["data.path=tokens", "data.format=tokens", "tokenizer.name=bytes"]
    assert planned_tokens(plan, *shards) == 99_900


def test_files_that_training_skips_add_no_tokens(plan):
    written("papers/notes.txt", prose(2000))
    alone = planned_tokens(plan, "data.path=papers")
    written("papers/scan.pdf", b"%PDF-1.4\n" + random.Random(0).randbytes(900_000))
    assert planned_tokens(plan, "data.path=papers") == alone < 5000


def test_a_fine_tune_is_planned_without_reading_its_text_through(plan, cli, small):
    cli(*small, "model.context=1024", "batch_size=1", "steps=1", "warmup=0", "out=parent")
    turns = [{"role": role, "content": prose(10)} for role in ("user", "assistant")]
    written("chats.jsonl", (json.dumps({"messages": turns}) + "\n") * 4000 + "{broken\n")
    found = plan("recipe=finetune", "init_from=parent", "data.path=chats.jsonl")
    assert found["seq_len"] == 256 and found["steps"] == 500
    assert "line 4001" in cli("prepare", "data.path=chats.jsonl", code=2).err.replace(",", "")


def test_a_fine_tunes_seq_len_holds_what_the_template_adds(small):
    """The conversation with the most bytes is not the one with the most tokens."""
    template = "{% for m in messages %}" + "#" * 90 + "{{ m.role[0] }}{{ m.content }}{% endfor %}"
    tokenizer = load_tokenizer("bytes").with_settings(chat_template=template)
    pair = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    wordy = [[pair[0], {"role": "assistant", "content": "b" * (400 + n)}] for n in range(40)]
    lines = [json.dumps({"messages": turns}) for turns in [*wordy, pair * 6]]
    chats = f"data.path={written('chats.jsonl', chr(10).join(lines))}"
    model = config_of(*small, "model.context=8192").model
    sources = Sources()
    sources.parent = lambda *_: SimpleNamespace(model=model, tokenizer=tokenizer, context=8192)
    config = config_of("recipe=finetune", "init_from=parent", chats, "steps=4", "eval_every=null")
    assert sources.longest_conversation(config.data, tokenizer) == 12 * 92
    sources.token_counts = None  # The choice must not need the whole text's tokens.
    assert choose_spec(config, sources, Listener(), ANY_MACHINE)[0].seq_len == 2048


@pytest.mark.parametrize(
    ("name", "tflops"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA A100-SXM4-80GB", 312)],
)
def test_a_gpu_is_known_by_the_longest_name_that_matches(name, tflops):
    assert peak_flops(name) == tflops * 1e12 and peak_flops("Tesla T4") is None


def test_auto_fills_a_gpu_that_is_not_here(plan):
    run = ["model=auto", "data.path=a.txt", "minutes=30"]
    here, there = plan(*run, "device=cpu", "compile=false"), plan(*run, "machine=h100")
    assert there["batch_size"] * there["seq_len"] > here["batch_size"] * here["seq_len"]


def test_what_cannot_fit_is_refused_with_a_length_that_would(plan, cli, small, monkeypatch):
    large = ["model=xl", "data.path=a.txt", "model.context=65536"]
    found = plan(*large, "machine=rtx4090")
    fix = found["advice"][0].split()[-3]
    assert not found["fits"] and plan(*large, "machine=rtx4090", fix)["fits"]
    monkeypatch.setattr(this_machine, "total_bytes", lambda _: 8e9)
    monkeypatch.delattr(Sources, "dataset")  # before any work
    assert "seq_len=" in cli(*large, "device=cpu", "compile=false", "out=run", code=2).err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("typed", "says"),
    [
        ("machine=h10", "Did you mean h100?"),
        ("devices=0", "above 0"),
        ("price=free", "must be a number"),
        ("machine=bad.yaml", "machine.tflops is missing"),
    ],
)
def test_a_wrong_machine_is_named(cli, small, typed, says):
    written("bad.yaml", "memory_gb: 8")
    assert says in cli("plan", *small, typed, code=2).err


def test_the_activations_are_those_that_a_real_forward_pass_keeps():
    config = config_of("model.vocab_size=300").model
    model, ids = new_model(config, 0), torch.zeros(4, 256, dtype=torch.int64)
    with torch.profiler.profile(profile_memory=True) as profile:
        hidden = model.hidden_states(ids)
    kept = sum(event.self_cpu_memory_usage for event in profile.events())
    assert hidden.requires_grad
    assert forward_pass(config).saved_bytes * ids.numel() == pytest.approx(kept, rel=0.2)


def spec_for(machine, small, *overrides):
    config = config_of(*small, *overrides)
    return resolve(config, Sources(), Listener(), machine=machine).spec


def test_the_micro_batch_is_the_largest_halving_that_fits(small):
    machine = described_machine("rtx4090")
    spec = spec_for(machine, small, "model.context=1024", "batch_size=16384")
    rows = memory.largest_micro_batch(spec, machine)
    sizes = (dataclasses.replace(spec, micro_batch_size=n) for n in (rows, 2 * rows))
    assert [memory.peak_bytes(size, 1) <= 0.9 * 24e9 for size in sizes] == [True, False]


def test_validation_needs_the_memory_that_the_plan_gives_it(small):
    spec = spec_for(ANY_MACHINE, small, "model.context=128")
    spec = dataclasses.replace(spec, model=dataclasses.replace(spec.model, vocab_size=8192))
    model, rows = new_model(spec.model, 0), [(n, Row.of(range(129), True)) for n in range(4)]
    with using_threads(1), torch.profiler.profile(profile_memory=True) as profile:
        assert len(list(score_rows(model, rows))) == 4
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
    assert memory.validation_bytes(spec, 512) == pytest.approx(peak, rel=0.1)


def test_a_cuda_graph_and_validation_share_no_memory(plan):
    run = ["model=ivme_v3", "data.path=a.txt", "micro_batch_size=16", "machine=rtx4090"]
    graph, eager = (plan(*run, f"cuda_graph={on}")["peak_memory_bytes"] for on in ("true", "false"))
    logits = scoring.GPU_CHUNK_LOGITS * (2 + 4 + 4)
    assert logits < graph - eager < 3 * logits


def test_on_mps_no_product_sums_over_32767_tokens(small):
    spec = spec_for(described_machine("m3_max"), small, "model.context=1024", "batch_size=64")
    assert divide_batch(spec, 64, 1) == (1, 31)

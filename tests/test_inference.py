import json
import math
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import loud_model, prose, read_json, summary, written

import ivme_train
from ivme_train.data.tokenize.loading import load_tokenizer
from ivme_train.events import Listener
from ivme_train.inference import sampling
from ivme_train.inference.sampling import Sampling, choose, generate, stream_text
from ivme_train.runs.trained import open_trained


@pytest.mark.parametrize("prompt_length", [1, 20, 90])
def test_cached_and_uncached_greedy_output_agree(prompt_length):
    model, allowed = (
        loud_model("model.xsa=true", "model.kv_heads=2"),
        torch.ones(320, dtype=torch.bool),
    )
    prompt = list(range(prompt_length))
    cached, uncached = (
        list(generate(model, prompt, Sampling(50, 0), allowed, c)) for c in (True, False)
    )
    assert cached == uncached and len(set(cached)) > 5
    assert cached[0] == model(torch.tensor([prompt[-32:]]))[0, -1].argmax()


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 1, "top_p": 1}, [0.5, 0.3, 0.2]),
        ({"temperature": 0.5, "top_p": 1}, [25 / 38, 9 / 38, 4 / 38]),
        ({"temperature": 1, "top_k": 2}, [5 / 8, 3 / 8, 0]),
        ({"temperature": 1, "top_p": 0.6}, [5 / 8, 3 / 8, 0]),
        ({"temperature": 1e-300}, [1, 0, 0]),
    ],
)
def test_sampling_frequencies(options, shares):
    logits, generator = torch.tensor([0.5, 0.3, 0.2]).log(), torch.Generator().manual_seed(0)
    counts = Counter(choose(logits, Sampling(1, **options), generator) for _ in range(2000))
    assert [counts[token] / 2000 for token in range(3)] == pytest.approx(shares, abs=0.035)


def test_characters_that_span_tokens_arrive_whole(monkeypatch):
    tokenizer = load_tokenizer("bytes")
    monkeypatch.setattr(sampling, "generate", lambda *_: iter(tokenizer.plain_ids("İ🙂a")))
    assert list(stream_text(loud_model(), tokenizer, "界界", Sampling(9))) == ["İ", "🙂", "a"]


def test_the_sample_command(cli, trained, monkeypatch):
    first, again, other = (cli("sample", trained, "the cat", "--seed", s).out for s in (1, 1, 2))
    assert first == again != other and first.startswith("the cat")
    assert "--top-p" in cli("sample", trained, "--top-p", 0, code=2).err
    ids = ivme_train.load(trained)[1].encode("\x1b[2J\r\x9b").ids
    monkeypatch.setattr(sampling, "generate", lambda *_: iter(ids))
    assert cli("sample", trained).out == "\\x1b[2J\\r\\x9b\n"


def test_eval_repeats_the_runs_validation(cli, small):
    Path("val.txt").write_text(prose(200, seed=4), encoding="utf-8")
    cli(*small, "data.val_path=val.txt", "out=run")
    for arguments in ([], ["--data", "val.txt"]):
        scores = read_json(cli("eval", "run", *arguments, "--json").out)
        assert scores["val_bpb"] == pytest.approx(summary("run")["val_bpb"], rel=1e-5)
        assert scores["perplexity"] == pytest.approx(math.exp(summary("run")["val_loss"]), rel=1e-5)
    shown = cli("eval", "run")
    assert "bits per byte" in shown.out and "warning" not in shown.text


def test_lm_eval_agrees_with_direct_log_probabilities(cli, small, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    cli(*small, "model.xsa=true", "adamw_lr=0.01", "out=run")
    pairs = [
        {"good": prose(10, seed)[:25], "bad": prose(10, seed + 99)[:25], "long": prose(40, seed)}
        for seed in range(40)
    ]
    Path("tasks").mkdir()
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "pairs.jsonl"}},
        "test_split": "test",
        "doc_to_text": "",
    }
    tasks = {
        "pairs": {
            "output_type": "multiple_choice",
            "doc_to_target": 0,
            "doc_to_choice": "{{[good, bad]}}",
            "target_delimiter": "",
        },
        "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{long}}"},
    }
    for name, task in tasks.items():
        Path(f"tasks/{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    few = common | tasks["pairs"] | {"task": "few", "doc_to_target": 1}
    written("few.jsonl", "\n".join(map(json.dumps, pairs[:10])))
    few["dataset_kwargs"] = {"data_files": {"test": "few.jsonl"}}
    written("tasks/few.yaml", json.dumps(few))
    for name, by_size in (("weighted", True), ("even", False)):  # The two groups share their tasks.
        metrics = [{"metric": "acc", "weight_by_size": by_size}]
        group = {"group": name, "task": ["pairs", "few"], "aggregate_metric_list": metrics}
        written(f"tasks/_{name}.yaml", json.dumps(group))
    results = read_json(cli("eval", "run", "--tasks", "tasks", "--json").out)["tasks"]
    on_forty, on_ten = results["pairs"]["acc"], results["few"]["acc"]
    assert results["weighted"]["acc"] == pytest.approx((4 * on_forty + on_ten) / 5)
    assert results["even"]["acc"] == pytest.approx((on_forty + on_ten) / 2)

    from lm_eval.utils import get_rolling_token_windows

    model, tokenizer = ivme_train.load("run")

    def score(text):
        total = 0
        for inputs, targets in get_rolling_token_windows(tokenizer.encode(text).ids, 0, 32, 1):
            scores = model(torch.tensor([inputs]))[0, -len(targets) :].log_softmax(-1)
            total += scores[range(len(targets)), targets].sum().item()
        return total

    assert results["pairs"]["acc"] == sum(score(p["good"]) > score(p["bad"]) for p in pairs) / 40
    bits = -sum(score(p["long"]) for p in pairs) / math.log(2)
    assert results["rolling"]["bits_per_byte"] == pytest.approx(
        bits / sum(len(p["long"].encode()) for p in pairs), rel=1e-5
    )


def test_a_continuation_that_merges_into_its_context_is_scored(trained):
    from ivme_train.inference.harness import HarnessModel

    opened = open_trained(trained, Listener())
    ids = opened.tokenizer.plain_ids
    assert len(ids(" under")) == 1
    pairs = [("the cat u", "nder"), ("the cat un", "der"), ("the cat", " under"), ("the ", "cat")]
    results = HarnessModel(opened).loglikelihood([SimpleNamespace(args=pair) for pair in pairs])
    for (context, continuation), (score, _) in zip(pairs, results, strict=True):
        *before, last = ids(context + continuation)
        expected = opened.model(torch.tensor([before]))[0, -1].log_softmax(-1)[last].item()
        assert score == pytest.approx(expected, rel=1e-5)


def test_init_from_a_run_starts_at_its_weights(cli, small, trained):
    own = [option for option in small if not option.startswith("model.")]
    shutil.copytree(trained, "source")
    cli(*own, "init_from=source", "steps=1", "warmup=1", "out=run")  # its one step has rate 0
    assert summary("run")["weights_sha256"] == summary(trained)["weights_sha256"]
    shutil.rmtree("source")
    cli("resume", "run", "steps=1")
    assert "init_from decides the model" in cli(*small, f"init_from={trained}", code=2).err


def test_the_context_is_the_length_that_was_trained(cli, small):
    cli(*small, "seq_len=8", "out=run")
    assert ivme_train.load("run")[0].config.context == 8


def test_eval_splits_at_a_typed_line_end(cli, trained):
    Path("a.txt").write_text("the cat\n\nthe dog")
    shown = cli("eval", trained, "--data", "a.txt", "--separator", r"\n\n", "--json").out
    assert json.loads(shown)["bytes"] == len("the catthe dog")


def test_a_cache_that_cannot_be_written_gives_no_traceback(cli, trained, monkeypatch):
    Path("a.txt").write_text("the cat")
    monkeypatch.setenv("IVME_CACHE", "a.txt/cache")
    assert "a.txt/cache" in cli("eval", trained, "--data", "a.txt", code=1).err

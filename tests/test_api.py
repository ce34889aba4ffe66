"""The commands as Python functions, and text that is passed in memory."""

import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL, outcome, prose, read_json, snapshot, summary, written

import ivme_train
from ivme_train.config.overrides import from_mapping
from ivme_train.text import printable

SHORT = [*SMALL, "steps=6", "warmup=2"]
TEXTS = [prose(60, seed) for seed in range(30)]
CHATS = [
    [{"role": "user", "content": prose(10, seed)[:9]}, {"role": "assistant", "content": f"{seed}"}]
    for seed in range(60)
]


def stop_at_step_3(record):
    if record["step"] == 3 and "loss" in record:
        signal.raise_signal(signal.SIGINT)


def as_dataset(records):
    import datasets

    return datasets.Dataset.from_list(records).with_format("numpy")


@pytest.mark.parametrize("kind", ["strings", "conversations", "dataset"])
def test_text_in_memory_trains_as_its_file_does_and_resumes_elsewhere(kind, monkeypatch):
    records = [{"text": text, "number": number} for number, text in enumerate(TEXTS)]
    if kind == "conversations":
        records = [{"messages": chat} for chat in CHATS]
    written("same.jsonl", "\n".join(map(json.dumps, records)))
    ivme_train.train([*SHORT, "data.path=same.jsonl", "out=file"], quiet=True)

    data = {"strings": iter(TEXTS), "conversations": CHATS}.get(kind) or as_dataset(records)
    assert ivme_train.train([*SHORT, "out=run"], stop_at_step_3, data=data)["status"] == "stopped"
    shutil.move("run", "moved")
    Path("same.jsonl").unlink()
    monkeypatch.setenv("IVME_CACHE", "another cache")
    assert ivme_train.resume("moved", quiet=True)["status"] == "done"
    assert outcome("moved") == outcome("file")


def test_the_same_text_continues_a_run_and_other_text_changes_nothing(steps_taken):
    for _ in range(2):
        result = ivme_train.train([*SHORT, "out=run"], data=TEXTS[1:], val_data=TEXTS[:1])
    assert len(steps_taken) == 6 and abs(result["val_bytes"] - len(TEXTS[0].encode())) < 9
    before = snapshot("run")
    with pytest.raises(ivme_train.InputError, match="has changed"):
        ivme_train.train([*SHORT, "out=run"], data=TEXTS[2:], val_data=TEXTS[:1])
    assert snapshot("run") == before


def test_a_resume_adds_text_and_keeps_the_held_out_text():
    first = ivme_train.train([*SHORT, "out=run"], data=TEXTS[:20], quiet=True)["data"]
    for steps in (8, 9):  # Running the same cell again adds nothing.
        grown = ivme_train.resume("run", {"steps": steps}, data=TEXTS[20:], quiet=True)["data"]
        assert 1.3 < grown["train_tokens"] / first["train_tokens"] < 1.7
        assert grown["val_digest"] == first["val_digest"]
    assert ivme_train.resume("run", {"steps": 10}, quiet=True)["data"] == grown


@pytest.mark.parametrize(
    ("data", "override", "says"),
    [
        ("a.txt", "seed=0", "list of documents"),
        ([], "seed=0", "is empty"),
        (["a", None], "seed=0", r"data\[1\] is of type NoneType"),
        ({"train": TEXTS}, "seed=0", r"data\['train'\]"),
        (7, "seed=0", "not int"),
        ([{"body": "a"}], "seed=0", "text_field=body"),
        (TEXTS, "data.path=a.txt", "only one"),
        (TEXTS, "seq_len=99", "context"),
    ],
)
def test_bad_text_is_refused_and_leaves_no_trace(data, override, says):
    with pytest.raises(ivme_train.InputError, match=says):
        ivme_train.train([*SHORT, override], data=data)
    assert not snapshot(".")


def test_a_class_from_a_notebooks_cell_is_a_target(monkeypatch):
    calls = []

    def update_scale(self, rows, cols, group):
        calls.append((rows, cols))
        return 0.5

    members = {"update_scale": update_scale, "__module__": "__main__"}
    halved = type("Halved", (ivme_train.Muon,), members)
    monkeypatch.setattr(sys.modules["__main__"], "Halved", halved, raising=False)
    named = from_mapping({"optim.muon._target_": halved, "out": "run"})
    assert ivme_train.train([*SHORT, *named], data=TEXTS, quiet=True)["status"] == "done"
    assert (64, 32) in calls
    assert ivme_train.resume("run", {"steps": 7}, quiet=True, trust=True)["steps"] == 7


def test_a_list_is_swept_unless_its_key_takes_a_list():
    settings = {"lr": np.array([0.1, 0.2]), "seed": range(2), "optim": ["adamw", "quick"]}
    settings |= {"data": {"path": ["a", "b"], "val_path": [["a"], ["b"]]}}
    assert list(from_mapping(settings, sweeping=True)) == [
        "lr=0.1,0.2",
        "seed=0,1",
        "optim=adamw,quick",
        "data.path=['a','b']",
        "data.val_path=['a'],['b']",
    ]


def test_a_sweep_on_text_in_memory_is_quiet_and_is_reported(capfd):
    result = ivme_train.sweep([*SHORT, "lr=0.01,0.02", "out=sweep"], quiet=True, data=TEXTS)
    assert result["status"] == "done"
    assert [job["values"] for job in result["jobs"]] == [{"lr": 0.01}, {"lr": 0.02}]
    assert all(job["val_bpb"] == summary(job["out"])["val_bpb"] for job in result["jobs"])
    assert ivme_train.resume("sweep", quiet=True) == result
    report = ivme_train.report("sweep", quiet=True)
    assert capfd.readouterr() == ("", "")
    assert f"{result['jobs'][0]['val_bpb']:.4f}" in report._repr_html_()
    job = shutil.move("sweep", "moved") / Path(result["jobs"][0]["out"]).relative_to(result["out"])
    assert ivme_train.resume(job, {"steps": 8}, quiet=True)["steps"] == 8


def test_the_functions_give_what_the_commands_print(cli, trained):
    flags = ["--length", 9, "--seed", 1, "--min-p", 0.2, "--repetition-penalty", 1.5]
    text = ivme_train.generate(trained, "the", length=9, seed=1, min_p=0.2, repetition_penalty=1.5)
    assert cli("sample", trained, "the", *flags).out == printable(text) + "\n" and len(text) > 3

    printed = read_json(cli("eval", trained, "--data", written("a.txt", TEXTS[0]), "--json").out)
    results = [ivme_train.evaluate(trained, "a.txt"), ivme_train.evaluate(trained, texts=TEXTS[:1])]
    results += ivme_train.evaluate([trained], [Path("a.txt")])
    assert all(result.keys() == printed.keys() for result in results)
    assert [result["val_bpb"] for result in results] == [printed["val_bpb"]] * 3

    assert ivme_train.export(trained, "model.gguf")[0].read_bytes()[:4] == b"GGUF"


def test_a_conversation_gets_the_reply_that_chat_prints(cli):
    ivme_train.train([*SHORT, "out=run"], data=CHATS, quiet=True)
    turns = [{"role": "system", "content": "a"}, {"role": "user", "content": "cat"}]
    reply = ivme_train.generate("run", turns, length=5, seed=0)
    printed = cli("chat", "run", "cat", "--system", "a", "--length", 5, "--seed", 0).out
    assert reply and printed == printable(reply) + "\n"


@pytest.mark.parametrize(
    ("function", "arguments", "keywords", "says"),
    [
        ("train", [[7]], {}, "KEY=VALUE"),
        ("train", [[], TEXTS], {}, "data=texts"),
        ("train", [{"lr": object()}], {}, "lr"),
        ("sweep", [{"lr": []}], {}, "no values"),
        ("resume", [{"out": "run"}], {}, r"summary\['out'\]"),
        ("resume", ["nowhere"], {}, "not a run"),
        ("load", [None], {}, "Expected a path"),
        ("generate", ["run", 7], {}, "prompt"),
        ("generate", ["run", [{"role": "assistant", "content": "a"}]], {}, "user"),
        ("generate", ["run"], {"min_p": 2}, "from 0 to 1"),
        ("generate", ["run"], {"repetition_penalty": 0}, "above 0"),
        ("generate", ["run"], {"device": "tpu"}, "tpu"),
        ("evaluate", [[]], {}, "Expected a path"),
        ("evaluate", ["run"], {"window": 0}, "above 0"),
        ("evaluate", ["run", "a.txt"], {"format": "docx"}, "format"),
        ("evaluate", ["run", "a.txt"], {"texts": TEXTS}, "only one"),
        ("export", ["run", "out", "onnx"], {}, "hf or gguf"),
        ("export", ["run", "out.gguf"], {"dtype": "q2"}, "f16 or q8_0"),
        ("report", [[]], {}, "Expected a path"),
    ],
)
def test_bad_input_raises_input_error(run, function, arguments, keywords, says):
    with pytest.raises(ivme_train.InputError, match=says):
        getattr(ivme_train, function)(*arguments, **keywords)

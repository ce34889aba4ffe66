import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import outcome, prose, read_json, records, written

from ivme_train import InputError, targets
from ivme_train.config.watch import WatchConfig
from ivme_train.events import Listener
from ivme_train.inference.watch import Watcher
from ivme_train.reporting.trackers import TensorBoard
from ivme_train.runs.trained import open_trained
from ivme_train.text import printable


class Heard(Listener):
    def __init__(self):
        self.warnings = []

    def warning(self, message):
        self.warnings.append(message)


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    written("rows.jsonl", "\n".join(json.dumps({"text": prose(10, seed)}) for seed in range(9)))
    task = {"task": "words", "dataset_path": "json", "test_split": "test"}
    task |= {"dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "doc_to_text": ""}
    task |= {"output_type": "loglikelihood_rolling", "doc_to_target": "{{text}}"}
    written("tasks/words.yaml", json.dumps(task))
    return str(tmp_path / "tasks")


def random_state():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def test_watching_gives_what_the_commands_give_and_changes_nothing(cli, trained, tasks):
    config = WatchConfig(tasks=(tasks,), prompts=("the cat",), limit=4, length=9)
    with pytest.raises(InputError, match="--trust"):
        Watcher(config, Listener())
    targets.allow([tasks])
    run = open_trained(trained, Listener())
    watcher, before = Watcher(config, Listener()), random_state()
    seen = watcher(run.model.train(), run.tokenizer, run.window)
    assert random_state() == before and run.model.training
    (sample,) = seen["samples"]
    expected = cli("sample", trained, "the cat", "--seed", 0, "--length", 9).out
    assert expected == printable(f"{sample['prompt']}{sample['text']}\n")
    shown = cli("eval", trained, "--tasks", tasks, "--limit", 4, "--json").out
    assert seen["tasks"] == read_json(shown)["tasks"]

    run.model.head.data[:] = torch.nan
    failed = Watcher(config, heard := Heard())(run.model, run.tokenizer, run.window)
    assert failed == {"samples": [], "tasks": {}} and len(heard.warnings) == 2


def test_a_watched_run_is_the_same_run_and_needs_trust_to_resume(cli, small, tasks, monkeypatch):
    options = [*small, "model.dropout=0.1", "steps=10"]
    watch = ["watch.prompts=[cat]", "watch.length=3", "watch.every=5"]
    cli(*options, "out=plain")
    cli(*options, *watch, "watch.tasks=tasks", "watch.limit=2", "out=run")
    watched = records("run", "samples")
    assert [record["step"] for record in watched] == [5, 10]
    assert all(record["tasks"]["words"]["bits_per_byte"] > 0 for record in watched)
    assert outcome("run")[:3] == outcome("plain")[:3]

    cli(*options, *watch, "watch.tasks=tasks", "watch.limit=2", "steps=7", "out=extended")
    monkeypatch.setattr(targets, "_allowed", set())
    assert "--trust" in cli("resume", "extended", "steps=10", code=2).err
    cli("resume", "extended", "steps=10", "--trust")
    assert outcome("extended") == outcome("run")


def test_a_wrong_task_is_refused_before_training(cli, small):
    Path("empty").mkdir()
    assert "defines no task" in cli(*small, "watch.tasks=empty", "out=run", code=2).err
    assert not Path("run/config.yaml").exists()


def test_tensorboard_shows_samples_as_text_and_tasks_as_numbers(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tracker = TensorBoard(SimpleNamespace(folder=SimpleNamespace(path=tmp_path)))
    sample = {"prompt": "<b>", "text": "a\n# b"}
    tracker.log({"step": 3, "samples": [sample], "tasks": {"blimp": {"acc": 0.5}}})
    tracker.close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("tasks/blimp/acc")] == [(3, 0.5)]
    (text,) = events.Tensors("samples/1/text_summary")
    assert text.tensor_proto.string_val == [b"    <b>a\n    # b"]

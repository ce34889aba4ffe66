"""That a run's score and its verdict can be trusted."""

import json
import math
import os
import statistics
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from helpers import WORDS, config_of, exit_code, outcome, prose, spawn, summary, written

import ivme_train
from ivme_train.data.read.corpus import Piece
from ivme_train.data.tokenize.encode import write_tokens
from ivme_train.events import Listener
from ivme_train.model.build import new_model
from ivme_train.planning.sources import Sources
from ivme_train.runs.trained import open_trained
from ivme_train.training.validation import score_source, validation_record


def test_the_standard_error_is_the_spread_over_texts_of_that_kind(trained):
    run, found = open_trained(trained, Listener()), []
    for seed in range(12):
        folder = Path(str(seed))
        folder.mkdir()
        source = write_tokens([(Piece(prose(600, 100 + seed), True), True)], run.tokenizer, folder)
        found.append(validation_record({"": score_source(run.model, run.tokenizer, source, 32)}))
    spread = statistics.stdev(result["val_bpb"] for result in found)
    stated = statistics.fmean(result["val_bpb_stderr"] for result in found)
    assert 0.6 < stated / spread < 1.7


def test_the_standard_error_follows_its_formula(cli, small):
    text = "the cat sat on a mat and ran " * 60 + "zq" * 100  # ASCII, so tokens have whole bytes
    shown = cli(*small, f"data.val_path={written('val.txt', text)}", "out=run").out
    model, tokenizer = ivme_train.load("run")
    end = tokenizer.token_to_id("<|endoftext|>")
    ids = torch.tensor([end, *tokenizer.encode(text).ids, end])
    windows = zip(ids[:-1].split(32), ids[1:].split(32), strict=True)
    nats = torch.cat([F.cross_entropy(model(x[None])[0], y, reduction="none") for x, y in windows])
    sizes = torch.tensor([len(tokenizer.decode([i])) for i in ids[1:].tolist()]).double()
    block = ((sizes.cumsum(0) - sizes) * 50 // len(text)).long().clamp(max=49)
    nats, sizes = (torch.bincount(block, part.detach().double()) for part in (nats, sizes))
    residuals = nats - sizes * nats.sum() / sizes.sum()
    expected = residuals.std() / math.sqrt(50) / sizes.mean() / math.log(2)
    assert summary("run")["val_bpb_stderr"] == pytest.approx(expected.item(), rel=1e-4)
    assert summary("run")["val_bytes"] == len(text)
    assert f"± {expected:.4f} bits per byte" in shown


def test_blocks_hold_the_same_bytes_for_any_tokenizer_and_window(small):
    text = prose(900, seed=3) + " 日本語のテキスト" * 40
    blocks = []
    for options in ([], ["model.vocab_size=262", "seq_len=7"]):
        config = config_of(*small, f"data.val_path={written('val.txt', text)}", *options)
        data = Sources().dataset(config, None, Listener())
        model, window = new_model(config.model, 0), config.sequence_length
        blocks.append(score_source(model, data.tokenizer, data.sources[""], window).block_bytes)
    assert blocks[0].sum() == blocks[1].sum() == len(text.encode())
    longest_token = max(len(word.encode()) + 1 for word in WORDS)
    assert (
        len(blocks[0]) == 50 and abs(blocks[0].cumsum() - blocks[1].cumsum()).max() < longest_token
    )


@pytest.mark.parametrize(
    ("blown", "group", "key"),
    [
        (["lr=30"], ("attention", "mlp"), "lr (now 30)"),
        (["optim.groups.norms.lr_scale=1e5"], ("norms",), "optim.groups.norms.lr_scale"),
        (["optim.groups.mlp.lr_scale=1e30"], ("mlp",), "optim.groups.mlp.lr_scale"),
    ],
)
def test_a_short_run_that_died_is_diverged_and_blames_its_group(cli, small, blown, group, key):
    options = [*small, "optim=muon_tuned", "steps=10", "warmup=0"]
    shown = cli(*options, *blown, "out=run", code=1)
    assert summary("run")["diverged_group"] in group and key in shown.err
    assert summary("run")["status"] == "diverged" and "Still improving" not in shown.text


def test_a_run_that_learns_nothing_is_not_still_improving(cli, small):
    assert "Still improving" not in cli(*small, "lr_scale=1e-9").out


def test_a_fine_tune_gives_its_parents_score_and_says_if_it_is_worse(
    cli, small, tiny_text, trained
):
    options = [*tiny_text, "recipe=finetune", f"init_from={trained}", "steps=6", "warmup=0"]
    good = cli(*options, "out=good")
    assert summary("good")["parent_val_bpb"] == pytest.approx(summary(trained)["val_bpb"])
    assert "Before training" in good.out and "worse than its parent" not in good.err
    cli("resume", "good", "steps=8")
    assert summary("good")["parent_val_bpb"] == pytest.approx(summary(trained)["val_bpb"])
    written("other.txt", "zq " * 999), written("val.txt", prose(300, seed=7))
    cli(*small, "adamw_lr=0.02", "out=fluent")  # which has something to forget
    other = ["init_from=fluent", "data.path=other.txt", "data.val_path=val.txt", "adamw_lr=0.03"]
    bad = cli(*options, *other, "out=bad")
    assert summary("bad")["val_bpb"] > summary("bad")["parent_val_bpb"]
    assert "worse than its parent" in bad.err and "Still improving" not in bad.out


def test_a_fine_tune_takes_its_length_and_context_from_the_data(cli, small):
    cli(*small, "model.context=1024", "batch_size=1", "steps=1", "warmup=0", "out=parent")
    chats = ({"instruction": prose(10, seed), "output": "the cat"} for seed in range(60))
    written("chats.jsonl", "\n".join(map(json.dumps, chats)))
    command = ["recipe=finetune", "init_from=parent", "data.path=chats.jsonl", "compile=false"]
    cli(*command, "batch_size=2", "out=run")
    saved, tokens = yaml.safe_load(Path("run/config.yaml").read_text()), summary("run")["data"]
    assert saved["seq_len"] == 256
    assert saved["steps"] * 2 * 256 / tokens["train_tokens"] == pytest.approx(4, abs=0.3)
    assert "done already" in cli(*command, "batch_size=2", "out=run").out


@pytest.mark.parametrize("decay_weight", [1, 6])
def test_the_cap_on_epochs_holds_for_each_source_and_after_resumes(cli, small, decay_weight):
    written("large.txt", prose(4000)), written("little.txt", prose(600, seed=1))
    options = [o for o in small if not o.startswith(("steps=", "data.path="))]
    little = f"little:{{path:little.txt,weight:1,decay_weight:{decay_weight}}}"
    options += [f"data.sources={{large:{{path:large.txt,weight:2}},{little}}}", "decay_frac=0.5"]
    cli(*options, "minutes=60", "most_epochs=2", "out=run")
    first = summary("run")
    assert first["sources"]["little"]["epochs"] == pytest.approx(2, abs=0.2)
    for minutes in (70, 80):
        cli("resume", "run", f"minutes={minutes}")
    assert summary("run")["steps"] == first["steps"]
    cli("resume", "run", "minutes=80", "most_epochs=1")
    assert summary("run")["sources"]["little"]["epochs"] == pytest.approx(1, abs=0.2)


def close_the_standard_streams():
    """As a shell's `<&- >&- 2>&-` leaves them, and with a library that prints from C."""
    from ivme_train.runs.log import Log

    real = Log.append

    def append(log, record):
        with log.path.open("ab"):
            for descriptor in (1, 2):
                os.write(descriptor, b"noise")
        real(log, record)

    Log.append, sys.stdin, sys.stdout, sys.stderr = append, None, None, None
    os.closerange(0, 3)


def test_closed_streams_cost_neither_the_run_nor_its_files(small, trained):
    assert exit_code(spawn([*small, "out=run"], "log", close_the_standard_streams)) == 0
    assert outcome("run") == outcome(trained)

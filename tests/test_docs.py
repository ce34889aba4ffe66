"""Runs the `bash` and `python` blocks of the README and the docs, 50 times shorter."""

import csv
import json
import math
import os
import re
import shlex
import shutil
import signal
from pathlib import Path
from statistics import fmean

import gguf
import pytest
import yaml
from helpers import (
    ROOT,
    config_of,
    exit_code,
    logged_lines,
    prose,
    read_json,
    spawn,
    summary,
    wait_for,
    written,
)

import ivme_train
from ivme_train.cli.arguments import COMMANDS
from ivme_train.config.ignored import key_of
from ivme_train.config.overrides import from_mapping
from ivme_train.runs.folder import RunFolder

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def shortened(word):
    if word.startswith("minutes="):
        return "epochs=2"
    if word.startswith(("tokens=", "batch_size=", "watch.every=")):
        return {"tokens": "tokens=2560", "batch_size": "batch_size=4"}.get(
            key_of(word), "watch.every=10"
        )
    if word.startswith(("lr=", "seed=")) and word.count(",") > 1:  # a large sweep keeps one value
        return word.partition(",")[0]
    if word.startswith("model=ivme_v3"):  # whose tokenizer's setting is kept
        return "tokenizer.digits=true"
    if not word.startswith(("steps=", "warmup=")):
        return word
    return re.sub(r"\d+", lambda number: str(max(1, int(number[0]) // 50)), word)


def in_miniature(words, small):
    command = words[:1] if words and words[0] in COMMANDS else []
    if command not in ([], ["tune"], ["plan"], ["prepare"]):
        return words
    line, dropped, added = " ".join(words), ["optim="], []
    if "init_from=" in line or "model=auto" in line:
        dropped += ["model."]
    if "epochs=" in line or "tokens=" in line:
        dropped += ["steps=", "warmup="]
    if "machine=" in line:
        dropped += ["device=", "precision="]
    if "tokenizer.name=" in line or re.search(r"data\.path=\S*(data|prepared)\b", line):
        dropped += ["model.vocab_size="]
    if "sources" in line or "data=ivme_v3" in line:
        dropped += ["data.path="]
    if "data=ivme_v3" in line:
        for seed, name in enumerate(config_of("data=ivme_v3").data.sources):
            added += [f"data.sources.{name}.path={written(f'{name}.txt', prose(900, seed))}"]
    if command == ["tune"]:
        added += ["--cost=1"]
    kept = [option for option in small if not option.startswith(tuple(dropped))]
    return [*command, *kept, *words[len(command) :], *added]


def assert_has_the_typed_numbers(run, words):
    saved = RunFolder(run).spec().flat
    for key, _, value in (word.partition("=") for word in words):
        if type(saved.get(key)) in (int, float) and not re.search(r"[a-df-z]", value):
            assert saved[key] in map(float, value.split(",")), key


def job_count(words):
    values = [word.partition("=")[2] for word in words]
    ranges = (re.fullmatch(r"range\((\d+)\)", value) for value in values)
    return math.prod(
        int(r[1]) if r else v.count(",") + 1 for r, v in zip(ranges, values, strict=True)
    )


def assert_did_its_job(words, shown, new_summaries):
    def after(flag):
        return words[words.index(flag) + 1]

    command = words[0] if words and words[0] in COMMANDS else "train"
    if "--cfg" in words:
        asked = config_of(*(word for word in words if "=" in word))
        assert {key: yaml.safe_load(shown)[key] for key in ("lr", "decay_frac")} == {
            "lr": asked.lr,
            "decay_frac": asked.decay_frac,
        }
    elif "dry_run=true" in words:
        assert re.search(r"total +\d+ +[\d,]+", shown) and not new_summaries
    elif command in ("train", "tune"):
        if command == "train":
            assert len(new_summaries) == (job_count(words) if "-m" in words else 1)
        assert {read_json(path)["status"] for path in new_summaries} == {"done"}
        for path in new_summaries if command == "train" else ():
            assert_has_the_typed_numbers(path.parent, words)
    elif command == "resume":
        assert {read_json(p)["status"] for p in Path(words[1]).rglob("summary.json")} == {"done"}
        assert all(f"steps={summary(words[1])['steps']}" == w for w in words if "steps=" in w)
    elif command == "plan":
        assert "2,560 in 20 steps" in shown and "Cost" in shown and not new_summaries
    elif command == "sample":
        assert shown.startswith(words[2]) and "<|" not in shown
    elif command == "chat":
        assert shown.endswith("\n") and "<|im_end|>" not in shown
    elif command == "eval":
        assert_scores_as_validation(words, shown)
    elif command == "score":
        lines = Path(after("--out")).read_text().splitlines()
        assert lines and all(0 < json.loads(line)["bpb"] < 8 for line in lines)
    elif command == "export":
        assert_holds_the_weights(Path(after("--out")), words[1])
    elif command == "report":
        page = Path(shown.split("Report: ")[1].strip()).read_text(encoding="utf-8")
        scores = [read_json(path)["val_bpb"] for path in Path(words[1]).rglob("summary.json")]
        if (board := Path(words[1], "leaderboard.csv")).exists():  # It shows the seeds' mean.
            lines = csv.DictReader(board.read_text(encoding="utf-8").splitlines())
            scores = [fmean(float(line["val_bpb"]) for line in lines if line["rank"] == "1")]
        assert any(f"{score:.4f}" in page for score in scores)
    else:
        assert re.search(r"Tokens: [\d,]{3,} for training", shown)


def assert_scores_as_validation(words, shown):
    if "--data" in words:
        assert 0 < read_json(shown)["val_bpb"] < 8
    else:
        assert read_json(shown)["val_bpb"] == pytest.approx(summary(words[1])["val_bpb"], rel=1e-4)


def assert_holds_the_weights(out, run):
    embedding = ivme_train.load(run)[0].embed.weight.detach()
    if out.is_dir():
        assert embedding.numpy().tobytes() in (out / "model.safetensors").read_bytes()
        assert str(Path.cwd()) not in (out / "README.md").read_text(encoding="utf-8")
    else:
        (stored,) = (t for t in gguf.GGUFReader(out).tensors if t.name == "token_embd.weight")
        assert (
            abs(gguf.dequantize(stored.data, stored.tensor_type) - embedding.numpy()).max() < 0.01
        )


@pytest.mark.parametrize(
    "page",
    [
        # The page on sweeps trains dozens of runs, one of them through joblib.
        pytest.param(page, marks=[pytest.mark.integration] if page.name == "sweeps.md" else [])
        for page in PAGES
        if blocks(page, "bash") + blocks(page, "python")
    ],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, cli, small, trained, monkeypatch):
    for seed, folder in enumerate(["my_text", "books", "src"]):
        written(f"{folder}/a.txt", prose(900, seed))
    chats = ({"instruction": prose(10, seed)[:9], "output": "the cat"} for seed in range(40))
    written("chats.jsonl", "\n".join(map(json.dumps, chats)))
    if page.name not in ("README.md", "quickstart.md"):
        shutil.copytree(trained, "outputs/first")
    code = blocks(page, "python")
    for block in blocks(page, "yaml") + [block for block in code if block.startswith("# ")]:
        written(re.search(r"^# (\S+)$", block, re.M)[1], block)
    for line in "".join(blocks(page, "bash")).replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True) or [""]
        if program in ("ivme-train", "scripts/run"):
            words = [shortened(word) for word in words]
            before = set(Path().rglob("summary.json"))
            shown = cli(*in_miniature(words, small)).out
            assert_did_its_job(words, shown, set(Path().rglob("summary.json")) - before)
        elif program.startswith("scripts/"):
            assert (ROOT / program).stat().st_mode & 0o100
    real = ivme_train.train

    def train(settings, **options):
        return real([*small, *from_mapping(settings)], **options)

    monkeypatch.setattr(ivme_train, "train", train)
    for block in code:
        exec(block, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_begins_with_commands_that_run_as_written(cli):
    """The first takes ten minutes, so it is stopped as the README says that it may be."""
    train, sample = map(shlex.split, blocks(ROOT / "README.md", "bash")[0].splitlines())
    written("my_text/a.txt", prose(3000))
    process = spawn(train[1:], "output")
    wait_for(lambda: logged_lines("outputs/first") > 1 or not process.is_alive())
    os.kill(process.pid, signal.SIGINT)
    assert exit_code(process) == 130, Path("output").read_text()
    assert RunFolder(Path("outputs/first")).spec().counts.init  # which is recipe=quick's
    assert len(cli(*sample[1:]).out) > len(sample[-1]) + 10

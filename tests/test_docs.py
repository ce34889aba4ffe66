"""Runs the `bash` and `python` blocks of the README and the docs, 50 times shorter."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, prose, read_json, summary, written

import ivme_train
from ivme_train.cli.arguments import COMMANDS
from ivme_train.composing.overrides import from_mapping

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def shortened(word):
    if word.startswith("minutes="):
        return "epochs=2"
    if not word.startswith(("steps=", "warmup=")):
        return word
    return re.sub(r"\d+", lambda number: str(max(1, int(number[0]) // 50)), word)


def in_miniature(words, small):
    command = words[:1] if words and words[0] in COMMANDS else []
    if command not in ([], ["tune"]):
        return words
    line, dropped = " ".join(words), ()
    dropped += ("model.",) * ("init_from=" in line or "model=auto" in line)
    dropped += ("steps=", "warmup=") * ("epochs=" in line) + ("data.path=",) * ("sources" in line)
    kept = [option for option in small if not option.startswith(dropped)]
    return [*command, *kept, *words[len(command) :], *["--cost=1"] * bool(command)]


def assert_did_its_job(words, shown, new_summaries):
    def after(flag):
        return words[words.index(flag) + 1]

    command = words[0] if words and words[0] in COMMANDS else "train"
    if "--cfg" in words:
        assert yaml.safe_load(shown)["lr"] > 0
    elif "dry_run=true" in words:
        assert "parameters" in shown and not new_summaries
    elif command in ("train", "tune"):
        assert {read_json(path)["status"] for path in new_summaries} == {"done"}
    elif command == "resume":
        assert all(read_json(p)["status"] == "done" for p in Path(words[1]).rglob("summary.json"))
        assert all(f"steps={summary(words[1])['steps']}" == w for w in words if "steps=" in w)
    elif command == "sample":
        assert shown.startswith(words[2])
    elif command == "chat":
        assert shown.endswith("\n") and "<|im_end|>" not in shown
    elif command == "eval":
        assert read_json(shown)["val_bpb"] > 0
    elif command == "score":
        lines = Path(after("--out")).read_text().splitlines()
        assert lines and all(0 < json.loads(line)["bpb"] < 8 for line in lines)
    elif command == "export":
        out = Path(after("--out"))
        assert (out / "model.safetensors" if after("--format") == "hf" else out).stat().st_size
    elif command == "report":
        assert "<table>" in Path(shown.split("Report: ")[1].strip()).read_text(encoding="utf-8")
    else:
        assert Path(shown.split("Cache: ")[1].strip(), "train.bin").stat().st_size


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if blocks(p, "bash") + blocks(p, "python")],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, cli, small, trained, monkeypatch):
    for seed, folder in enumerate(["my_text", "books", "src"]):
        written(f"{folder}/a.txt", prose(900, seed))
    chats = ({"instruction": prose(10, seed)[:9], "output": "the cat"} for seed in range(40))
    written("chats.jsonl", "\n".join(map(json.dumps, chats)))
    if page.name != "README.md":
        shutil.copytree(trained, "outputs/first")
    code = blocks(page, "python")
    for block in blocks(page, "yaml") + [block for block in code if block.startswith("# ")]:
        written(re.search(r"^# (\S+)$", block, re.M)[1], block)
    for line in "".join(blocks(page, "bash")).splitlines():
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

"""`ivme-train score` beside a plain transformers loop, and its memory at ten times the size.

The documents are cut from data.path: short ones of a sentence each, and long ones of about 4 kB.
Each of --models is a preset, which is trained for a few steps and exported, or a Hugging Face name.
--size is the text's size in kB.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import re
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F

from benchmarks.common import COMMAND, Row, configured, run_command
from ivme_train.config.composer import Composer
from ivme_train.config.data import DataConfig
from ivme_train.data.read.corpus import Corpus
from ivme_train.data.split.validation import listings
from ivme_train.events import Listener
from ivme_train.inference.documents import score_documents
from ivme_train.inference.models import open_model
from ivme_train.runtime.cores import using_threads

ROUNDS = 2
LONG_CHARS = 4000
PUBLIC_MODELS_SHARE = 20  # They are far slower, and get this much less text.


def measure(arguments: Namespace) -> list[Row]:
    spec, rows = configured(*arguments.overrides), []
    for name in (arguments.models or "tiny").split(","):
        with tempfile.TemporaryDirectory() as scratch, using_threads(spec.threads):
            size, ours, theirs = 1000 * (arguments.size or 100), name, name
            if "/" in name:
                size //= PUBLIC_MODELS_SHARE
            else:
                ours, theirs = f"{scratch}/run", f"{scratch}/hf"
                brief = [f"model={name}", "steps=5", "compile=false", f"out={ours}"]
                run_command(*arguments.overrides, *brief)
                run_command("export", ours, "--format", "hf", "--out", theirs)
            for kind in ("short", "long"):
                file = _documents(spec.data, kind, size, Path(scratch, "a.jsonl"))
                rows.append({"model": f"{name}, {kind}"} | _speeds(ours, theirs, file, spec.device))
            # Memory levels off once the rows that are sorted together have filled up.
            for key, factor in (("peak_megabytes", 2), ("peak_megabytes_at_10x", 20)):
                file = _documents(spec.data, "short", factor * size, Path(scratch, "a.jsonl"))
                rows[-2][key], rows[-1][key] = _peak(ours, file), "-"
    return rows


def _documents(data: DataConfig, kind: str, size: int, path: Path) -> Path:
    pieces = Corpus(listings(data, Listener(), ())[0], data).pieces(LONG_CHARS, lambda _: None)
    split = re.compile(r"(?<=[.!?])\s+|\n\n").split if kind == "short" else lambda text: [text]
    texts = (part.strip() for piece in pieces for part in split(piece.text))
    with path.open("w", encoding="utf-8") as file:
        for text in itertools.takewhile(lambda _: file.tell() < size, filter(None, texts)):
            file.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
    return path


def _speeds(run: str, folder: str, file: Path, device: str) -> Row:
    """Loading is left out of both. They take turns, and each keeps its best time."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    opened, data = (
        open_model(run, Listener(), device),
        Composer().config([f"data.path={file}"]).data,
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def ours() -> list[float]:
        corpus = Corpus(listings(data, Listener(), ())[0], data)
        return [line["bpb"] for line in score_documents(opened, corpus)]

    @torch.inference_mode()
    def plain_loop() -> list[float]:
        scores = []
        for line in file.read_text("utf-8").split("\n")[:-1]:
            text, nats = json.loads(line)["text"], 0.0
            ids = torch.tensor(
                [[tokenizer.eos_token_id, *tokenizer.encode(text, verbose=False)]], device=device
            )
            for start in range(0, ids.size(1) - 1, opened.window):
                row = ids[:, start : start + opened.window + 1]
                logits = model(row[:, :-1], use_cache=False).logits[0]
                nats += F.cross_entropy(logits, row[0, 1:], reduction="sum").item()
            scores.append(nats / math.log(2) / len(text.encode()))
        return scores

    seconds, results = {ours: math.inf, plain_loop: math.inf}, {}
    for work in [*seconds] * ROUNDS:
        started = time.perf_counter()
        results[work] = work()
        seconds[work] = min(seconds[work], time.perf_counter() - started)
    kilobytes = file.stat().st_size / 1000
    return {
        "documents": len(results[ours]),
        "kilobytes": kilobytes,
        "ours_kb_per_s": kilobytes / seconds[ours],
        "transformers_kb_per_s": kilobytes / seconds[plain_loop],
        "speedup": seconds[plain_loop] / seconds[ours],
        "largest_bpb_difference": max(abs(a - b) for a, b in zip(*results.values(), strict=True)),
    }


def _peak(model: str, file: Path) -> int:
    """Of the whole command. It is polled, since a child inherits its parent's recorded peak."""
    command = [*COMMAND, "score", model, str(file), "--out", f"{file}.scores"]
    peak = 0
    with psutil.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return round(peak / 1e6)

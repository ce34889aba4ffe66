"""`ivme-train score` beside a plain transformers loop, and its memory at ten times the size.

The documents are the paragraphs of data.path. Each of --models is a preset, which is trained for
a few steps and exported, or a Hugging Face name. --size is the text's size in kB.
"""

from __future__ import annotations

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.common import COMMAND, Row, configured, megabytes, run_command
from ivme_train.config.data import DataConfig
from ivme_train.data.read.corpus import PIECE_CHARS, Corpus
from ivme_train.data.split.validation import listings
from ivme_train.events import Listener
from ivme_train.inference.documents import score_documents
from ivme_train.inference.models import open_model
from ivme_train.runtime.cores import using_threads

ROUNDS = 3
PUBLIC_MODELS_SHARE = 50  # They are about this much slower, and get that much less text.


def measure(arguments: Namespace) -> list[Row]:
    spec, rows = configured(*arguments.overrides), []
    for name in (arguments.models or "tiny,distilbert/distilgpt2").split(","):
        with tempfile.TemporaryDirectory() as scratch, using_threads(spec.threads):
            size, ours, theirs = 1000 * (arguments.size or 300), name, name
            if "/" in name:
                size //= PUBLIC_MODELS_SHARE
            else:
                ours, theirs = f"{scratch}/run", f"{scratch}/hf"
                brief = [f"model={name}", "steps=5", "compile=false", f"out={ours}"]
                run_command(*arguments.overrides, *brief)
                run_command("export", ours, "--format", "hf", "--out", theirs)
            file = _paragraphs(spec.data, size, Path(scratch, "a.jsonl"))
            row = {"model": name} | _speeds(ours, theirs, file, spec.device)
            row["peak_megabytes"] = _peak(ours, file)
            tenfold = _paragraphs(spec.data, 10 * size, Path(scratch, "b.jsonl"))
            rows.append(row | {"peak_megabytes_at_10x": _peak(ours, tenfold)})
    return rows


def _paragraphs(data: DataConfig, size: int, path: Path) -> Path:
    pieces = Corpus(listings(data, Listener(), ())[0], data).pieces(PIECE_CHARS, lambda _: None)
    paragraphs = (part.strip() for piece in pieces for part in piece.text.split("\n\n"))
    with path.open("w", encoding="utf-8") as file:
        for text in itertools.takewhile(lambda _: file.tell() < size, filter(None, paragraphs)):
            file.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
    return path


def _speeds(run: str, folder: str, file: Path, device: str) -> Row:
    """Loading is left out of both. They take turns, and each keeps its best time."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    opened, data = open_model(run, Listener(), device), configured(f"data.path={file}").data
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
            ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text)]], device=device)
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
    """Of the whole command."""
    command = [*COMMAND, "score", model, str(file), "--out", f"{file}.scores"]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return round(megabytes(usage.ru_maxrss))

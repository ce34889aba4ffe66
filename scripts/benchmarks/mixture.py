"""What mixtures, chat masks and stats=layers add to a step, and how large shards start."""

from __future__ import annotations

import json
import os
import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks.common import Row, configured
from benchmarks.peer import data_of
from benchmarks.turns import Entrant, take_turns, train_ours
from ivme_train.data.split.validation import SplitText
from ivme_train.events import Listener


def measure(arguments: Namespace) -> list[Row]:
    text = SplitText(configured(*arguments.overrides).data, Listener())
    pieces = [piece.text for piece, _ in text.pieces(lambda _: None)][:160]
    common = ["steps=1e6", "eval_every=null"]
    with tempfile.TemporaryDirectory() as folder:
        for index in range(8):
            Path(folder, f"{index}.txt").write_text("".join(pieces[index::8]), "utf-8")
        parts = (piece[at : at + 300] for piece in pieces for at in range(0, len(piece) - 300, 300))
        chats = (json.dumps({"instruction": part[:150], "output": part[150:]}) for part in parts)
        Path(folder, "chats.jsonl").write_text("\n".join(chats))
        with Path(folder, "tokens.bin").open("wb") as file:
            file.write(bytes(range(16)) * 2**16)
            os.ftruncate(file.fileno(), 10**10)  # sparse, so it takes no disk
        sources = ",".join(f"s{i}:{{path:'{folder}/{i}.txt',weight:{i + 1}}}" for i in range(8))
        plain = f"data.path={folder}/*.txt"
        Path(folder, "tokenizer.json").write_text(
            data_of(configured(plain)).tokenizer.json, "utf-8"
        )
        shards = [f"data.path={folder}/tokens.bin", f"tokenizer.name={folder}/tokenizer.json"]
        cases = {
            "one source": [plain],
            "eight sources": [f"data.sources={{{sources}}}"],
            "conversations": [f"data.path={folder}/chats.jsonl"],
            "stats=layers": [plain, "stats=layers"],
            "10 GB of shards": [*shards, "data.format=tokens"],
        }
        entrants = [Entrant(train_ours, configured(*common, *own), True) for own in cases.values()]
        timings = take_turns(entrants, 10, arguments.size or 8)
    return [
        {
            "case": name,
            "step_seconds": timing.step_seconds,
            "against_one_source": timing.step_seconds / timings[0].step_seconds,
            "set_up_seconds": timing.set_up_seconds,
            "peak_mb": timing.peak_mb,
        }
        for name, timing in zip(cases, timings, strict=True)
    ]

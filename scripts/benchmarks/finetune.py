"""recipe=finetune at several rates, with Muon and AdamW: what it learns, and what it forgets.

Give it init_from, and a text in data.path and data.val_path. A program makes the conversations:
the user quotes a sentence, and the assistant gives the next.
"""

from __future__ import annotations

import itertools
import json
import re
import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks.common import Row, configured
from ivme_train import train
from ivme_train.data.split.validation import SplitText
from ivme_train.events import Listener
from ivme_train.inference.evaluation import score_files
from ivme_train.runs.trained import open_trained

TRAINING, HELD_OUT, PLAIN_CHARS = 2000, 40, 8000


def measure(arguments: Namespace) -> list[Row]:
    pieces = list(
        SplitText(configured(*arguments.overrides).data, Listener()).pieces(lambda _: None)
    )
    training, held_out = ([p.text for p, for_val in pieces if for_val == v] for v in (False, True))
    with tempfile.TemporaryDirectory() as name:
        (plain := Path(name, "plain.txt")).write_text(held_out[-1][:PLAIN_CHARS], "utf-8")
        plain_text = configured(f"data.path={plain}").data
        data = [
            f"data.path={_conversations(training, TRAINING, Path(name, 'train.jsonl'))}",
            f"data.val_path={_conversations(held_out, HELD_OUT, Path(name, 'val.jsonl'))}",
        ]

        def row(label: str, *settings: str) -> Row:
            common = ["recipe=finetune", *arguments.overrides, *data, "eval_every=null"]
            with tempfile.TemporaryDirectory() as out:
                summary = train([*common, *settings, f"out={out}"])
                text = score_files([open_trained(out, Listener())], plain_text, Listener())[0]
            return {
                "run": label,
                "assistant_loss": summary["val_loss"],
                "text_loss": text["val_loss"],
            }

        steps, rates = (
            f"steps={arguments.size or 100}",
            (arguments.models or "1e-4,5e-4,2e-3").split(","),
        )
        return [
            row("the parent", "steps=1", "warmup=1"),  # whose one step has a rate of 0
            *(row(f"Muon {lr}", steps, f"lr={lr}", f"adamw_lr={lr}") for lr in rates),
            *(row(f"AdamW {lr}", steps, "optim=adamw", f"lr={lr}") for lr in rates),
        ]


def _conversations(texts: list[str], count: int, path: Path) -> Path:
    sentences = (s for text in texts for s in re.split(r"(?<=[.!?]) ", " ".join(text.split())))
    pairs = (
        pair
        for pair in zip(sentences, sentences, strict=False)
        if all(30 < len(s) < 120 for s in pair)
    )
    records = ({"instruction": f"What comes next? {a}", "output": b} for a, b in pairs)
    path.write_text("\n".join(map(json.dumps, itertools.islice(records, count))))
    return path

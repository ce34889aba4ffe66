"""Tuned AdamW and muon_hybrid at full length, beside recipe=fast at shorter ones.

Every point is a finished run with its own decay. out=FOLDER keeps the runs for reuse, with a plot.
"""

from __future__ import annotations

import tempfile
from argparse import Namespace
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.common import Row, configured, run_command, without_out
from ivme_train.reporting.drawing import COLOURS, STYLE
from ivme_train.runs.entries import read_entries

# Each recipe's overrides, and its runs as shares of the full length.
RECIPES = {
    "adamw": (["optim=adamw", "decay_frac=0.6", "warmup=100"], [0.5, 1.0]),
    "muon_hybrid": (["optim=muon_hybrid", "warmup=100"], [0.5, 1.0]),
    "fast": (["recipe=fast", "warmup=10"], [0.4, 0.5, 2 / 3]),
}


def measure(arguments: Namespace) -> list[Row]:
    full = arguments.size or 1500
    overrides, kept = without_out(arguments.overrides)
    overrides += [f"model={arguments.models}"] if arguments.models else []
    config = configured(*overrides)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, (recipe, shares) in RECIPES.items():
            out = Path(kept or scratch, name).absolute()
            lengths = ",".join(str(round(full * share)) for share in shares)
            run_command(
                "-m", *recipe, *overrides, f"steps={lengths}", "eval_every=null", f"out={out}"
            )
            for entry in read_entries([out]):
                steps = entry.summary["steps"]
                rows.append(
                    {
                        "run": f"{name} {steps}",
                        "tokens": steps * config.batch_size * config.seq_len,
                        "seconds": entry.summary["train_seconds"],
                        "val_bpb": entry.val_bpb,
                    }
                )
    if kept:
        _plot(rows, Path(kept, "quality.svg"))
    return rows


def _plot(rows: list[Row], path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure((9, 3.4))
        by_tokens, by_seconds = figure.subplots(1, 2, sharey=True)
        for name, colour in zip(RECIPES, COLOURS, strict=False):
            own = [row for row in rows if row["run"].split()[0] == name]
            scores = [row["val_bpb"] for row in own]
            by_tokens.plot([row["tokens"] / 1e6 for row in own], scores, "o-", color=colour)
            by_seconds.plot([row["seconds"] for row in own], scores, "o-", color=colour, label=name)
        by_tokens.set(xlabel="million tokens", ylabel="validation bits per byte")
        by_seconds.set(xlabel="seconds of training")
        by_seconds.legend()
        figure.savefig(path, metadata={"Date": None})

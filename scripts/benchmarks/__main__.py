"""scripts/bench: run it on an otherwise idle machine."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
import sys

from ivme_train.cli.main import OPENMP_SETTINGS
from ivme_train.errors import IvmeError
from ivme_train.reporting.terminal import Terminal, literal, plain_table

BENCHMARKS = {
    "race": "the usual stack's training seconds, over ours to reach its loss",
    "counting": "the time and memory of recipe=quick's counting, at 20 MB and 200 MB",
    "ablation": "recipe=quick with each of its parts taken back",
    "auto": "model=auto beside fixed widths, each given the same minutes",
    "tune": "ivme-train tune beside a grid, random search and Optuna",
    "finetune": "recipe=finetune at several rates, which --models lists",
    "muon": "the Muon step and its error, beside torch.optim.Muon",
    "step": "whole training steps and memory, beside a compiled transformers Llama",
    "overhead": "the cost of starting, logging, saving and sharing a core, and memory over time",
    "recipes": "the recipes and the optimizer presets, on equal tokens",
    "data": "preparation, beside datatrove",
    "score": "ivme-train score beside a plain transformers loop, and its memory",
    "sweep": "a sweep with shared trunks, beside Hydra's stock sweeper",
    "report": "a report on many long runs",
    "shards": "the busiest rank's Muon time and state, as a share of one process's",
    "gpu": "steps, launches and memory on a GPU, beside a compiled transformers Llama",
    "launches": "a steady step's launches, host reads and new shapes, on a simulated GPU",
    "memory": "the memory and time that plan gives, beside those of the run",
    "mixture": "what eight sources, chat masks and stats=layers add to a step",
    "kills": "random kills, each checked against an unbroken run",
}


def main() -> int:
    listing = "\n".join(f"  {name:8} {text}" for name, text in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "scripts/bench", description=listing, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for ivme-train")
    parser.add_argument("--models", help="presets, such as tiny,base")
    parser.add_argument("--size", type=int, help="steps, rounds, MB, tokens, runs or kills")
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    arguments = parser.parse_intermixed_args()
    if arguments.benchmark not in (
        "muon",
        "step",
        "race",
        "gpu",
    ):  # where a peer keeps OpenMP's defaults
        os.environ.update(OPENMP_SETTINGS | os.environ)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            rows = importlib.import_module(f"benchmarks.{arguments.benchmark}").measure(arguments)
    except IvmeError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    if arguments.json:
        print(json.dumps(rows, indent=2))
        return 0
    table = plain_table([""], [str(next(iter(row.values()))) for row in rows])
    for key in list(rows[0])[1:]:
        cells = (format(row[key], ",.5g" if isinstance(row[key], float) else "") for row in rows)
        table.add_row(key, *map(literal, cells))
    Terminal().console.print(table)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())

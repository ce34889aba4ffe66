"""ivme-train tune beside a 48-job grid, random search and Optuna, on a small model.

The peers get a tenth of the grid's work too: 19 trials of a fifth of the length, and then a
whole run of their best. They search a box that holds the grid.
"""

from __future__ import annotations

import itertools
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import optuna

from benchmarks.common import Row, trained, without_out
from ivme_train.cli.main import main
from ivme_train.files import read_json

MODEL = ["model.layers=2", "model.width=32", "model.heads=2", "model.ffn=96"]
MODEL += ["model.vocab_size=512", "model.context=64", "optim=muon_hybrid"]
GRID = {
    "lr": (0.01, 0.02, 0.04, 0.08),
    "adamw_lr": (0.001, 0.003, 0.01, 0.03),
    "optim.muon.momentum": (0.8, 0.9, 0.95),
}
TRIALS, SHARE = 19, 0.2


def measure(arguments: Namespace) -> list[Row]:
    (overrides, kept), steps = without_out(arguments.overrides), arguments.size or 300
    seed = int(next((o[5:] for o in overrides if o.startswith("seed=")), 0))
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    def score(values: dict[str, Any], share: float = 1) -> float:
        settings = [f"{key}={value}" for key, value in values.items()]
        summary = trained([*MODEL, *overrides, *settings, f"steps={round(share * steps)}"], kept)
        return float(summary["val_bpb"] or 99)

    def grid() -> tuple[float, float]:
        jobs = [dict(zip(GRID, row, strict=True)) for row in itertools.product(*GRID.values())]
        return min(map(score, jobs)), len(jobs)

    def ours() -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as out:
            main(["tune", *MODEL, *overrides, f"steps={steps}", "eval_every=null", f"out={out}"])
            index = read_json(Path(out, "sweep.json"))
        return index["best"]["val_bpb"], index["cost"] + 1

    def peer(sampler: optuna.samplers.BaseSampler) -> tuple[float, float]:
        study = optuna.create_study(sampler=sampler)
        study.optimize(lambda trial: score(_suggested(trial), SHARE), TRIALS)
        return score(_suggested(study.best_trial)), TRIALS * SHARE + 1

    methods = {
        "grid": grid,
        "tune": ours,
        "random": lambda: peer(optuna.samplers.RandomSampler(seed)),
        "optuna": lambda: peer(optuna.samplers.TPESampler(seed=seed)),
    }
    return [
        dict(zip(("method", "val_bpb", "runs"), (name, *methods[name]()), strict=True))
        for name in (arguments.models.split(",") if arguments.models else methods)
    ]


def _suggested(trial: Any) -> dict[str, float]:
    return {
        "lr": trial.suggest_float("lr", 0.005, 0.16, log=True),
        "adamw_lr": trial.suggest_float("adamw_lr", 3e-4, 0.1, log=True),
        "optim.muon.momentum": 1 - trial.suggest_float("forgetting", 0.025, 0.4, log=True),
        "decay_frac": trial.suggest_float("decay_frac", 0.1, 0.8),
        "optim.muon.weight_decay": trial.suggest_float("weight_decay", 0, 0.2),
    }

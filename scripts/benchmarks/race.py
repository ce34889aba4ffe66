"""The usual stack's training seconds, over ours to reach its bits per byte.

Every side first trains to its end, to learn how many steps it needs. Then all take turns, to learn
what a step costs, because a machine's speed drifts over whole runs. With out=FOLDER the trained
models are kept, and a race on the same training text, in any precision, scores them again instead
of training.

The peer's rate is tuned for the text with peer.lr=A,B,C. peer.bpb=SCORE gives a score that was
measured before, and spares training the peer. With seed=A,B,C, scores and steps are their means.
"""

from __future__ import annotations

import functools
import math
import os
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_model, save_model

from benchmarks.common import COMMAND, Row, configured, run_command, seconds, without_out
from benchmarks.counting import counting_seconds
from benchmarks.peer import PEER_COMMAND, data_of, new_llama, score_llama, train_llama
from benchmarks.turns import Entrant, take_turns, train_ours
from ivme_train.config.identity import digest
from ivme_train.config.run import RunSpec
from ivme_train.errors import IvmeError
from ivme_train.events import Listener
from ivme_train.files import checksum
from ivme_train.inference.evaluation import score_data
from ivme_train.planning.cost import muon_flops, step_flops
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.trained import open_trained
from ivme_train.runtime.cores import map_on_cores
from ivme_train.runtime.devices import DTYPES, applied

TUNED_ADAMW = ["model=tiny", "optim=adamw", "decay_frac=0.6", "warmup=100"]
FIRST_LENGTH = 0.4  # of the usual stack's steps
RUNG = 1.5  # the ratio between two lengths that are tried
SEED_RUNG = 1.15  # a later seed begins at the length that the one before it needed
MOST_RUNGS = 6
TURN, ROUNDS, REPEATS = 10, 6, 50


class Side(NamedTuple):
    settings: list[str]
    is_ours: bool
    steps: list[float]  # that each seed needs


def measure(arguments: Namespace) -> list[Row]:
    overrides, out = without_out(arguments.overrides)
    own = dict(o.split("=", 1) for o in overrides if o.startswith(("peer.", "seed=")))
    overrides = [override for override in overrides if override.split("=")[0] not in own]
    seeds = [f"seed={seed}" for seed in own.get("seed", "0").split(",")]
    steps = arguments.size or 1500
    with tempfile.TemporaryDirectory() as scratch:
        kept, usual = Path(out or scratch).absolute(), [*TUNED_ADAMW, *overrides]
        target = float(
            own.get("peer.bpb")
            or _tuned_score([*usual, f"steps={steps}"], own.get("peer.lr"), seeds, kept)
        )
        quick = Side(["recipe=quick", "eval_every=null", *overrides], True, [])
        score = functools.partial(_our_score, kept=kept)
        needed, rung = FIRST_LENGTH * steps, RUNG
        for seed in seeds:
            needed = _steps_to_reach(target, score, [*quick.settings, seed], round(needed), rung)
            quick.steps.append(needed)
            rung = SEED_RUNG
        sides = {"usual": Side(usual, False, [steps]), "quick": quick}
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/kernels"  # all compile from nothing
        return _timed(sides, target)


def _timed(sides: dict[str, Side], target: float) -> list[Row]:
    """The first side is the usual stack."""
    length = f"steps={sides['usual'].steps[0]}"
    entrants = [
        Entrant(train_ours if is_ours else train_llama, configured(*settings, length), is_ours)
        for settings, is_ours, _ in sides.values()
    ]
    cold, warm = take_turns(entrants, TURN, 1), take_turns(entrants, TURN, ROUNDS)
    rows: list[Row] = []
    for (name, side), entrant, first, timing in zip(
        sides.items(), entrants, cold, warm, strict=True
    ):
        needed, counting = mean(side.steps), counting_seconds(entrant.spec)
        training = needed * timing.step_seconds + counting
        command = _short_command_seconds(side) + (needed - TURN) * timing.step_seconds
        usual = rows[0] if rows else {"train_seconds": training, "command_seconds": command}
        rows.append(
            {
                "side": name,
                "precision": entrant.spec.precision,
                "val_bpb": target,
                "steps": round(needed),
                "steps_by_seed": ", ".join(f"{steps:.0f}" for steps in side.steps),
                "tokens": round(needed * entrant.spec.step_tokens),
                "counting_seconds": counting,
                "train_seconds": training,
                "speedup": usual["train_seconds"] / training,
                "set_up_seconds": first.set_up_seconds,
                "command_seconds": command,
                "command_speedup": usual["command_seconds"] / command,
                "share_of_matmul_rate": matmul_seconds(entrant.spec) / timing.step_seconds,
                "peak_mb": timing.peak_mb,
            }
        )
    return rows


def _short_command_seconds(side: Side) -> float:
    """From the text to a score, with one turn's steps. Only the compiler's cache is warm."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = [*side.settings, f"steps={TURN}", "warmup=0", f"out={scratch}/run"]
        command = COMMAND if side.is_ours else PEER_COMMAND
        return run_command(*settings, command=command, IVME_CACHE=scratch)


def matmul_seconds(spec: RunSpec) -> float:
    """A step's FLOPs at the rate of a bare product in its MLP's shape, on every thread."""
    parts, model = spec.threads if spec.device == "cpu" else 1, spec.model
    with applied(spec) as device:
        rows, weight = (
            torch.randn(size, model.width, device=device, dtype=DTYPES[spec.precision])
            for size in (spec.step_tokens // parts, 2 * model.ffn)
        )

        def multiply(_: int) -> None:
            for _ in range(REPEATS):
                torch.mm(rows, weight.T)

        best = min(
            seconds(lambda: map_on_cores(multiply, range(parts), parts), spec.device)
            for _ in range(5)
        )
    return (
        (step_flops(spec) + muon_flops(spec))
        * best
        / (2 * REPEATS * spec.step_tokens * weight.numel())
    )


def _kept_name(spec: RunSpec) -> str:
    data = data_of(spec)
    return f"{digest(spec)}-{checksum([data.facts.train_tokens, data.tokenizer.json])[:8]}"


def _peer_score(settings: list[str], kept: Path) -> float:
    spec = configured(*settings)
    if not (path := kept / f"peer-{_kept_name(spec)}.safetensors").exists():
        kept.mkdir(parents=True, exist_ok=True)
        save_model(train_llama(spec, lambda: None), str(path))
    load_model(model := new_llama(spec), path)
    return score_llama(model, spec)


def _our_score(settings: list[str], kept: Path) -> float:
    spec = configured(*settings)
    if not RunFolder(path := kept / f"run-{_kept_name(spec)}").is_finished():
        run_command(*settings, f"out={path}")
    data, trained = data_of(spec), open_trained(path, Listener(), spec.device)
    return float(score_data(trained, data, Listener())["val_bpb"])


def _tuned_score(settings: list[str], rates: str | None, seeds: list[str], kept: Path) -> float:
    """The peer's, at the rate that does best with the first seed."""
    if rates:
        ladder, scores = sorted(map(float, rates.split(","))), {}
        for rate in ladder:
            scores[rate] = _peer_score([*settings, f"lr={rate}", seeds[0]], kept)
            print(f"the usual stack, lr={rate}: {scores[rate]:.4f}")
        if (best := min(ladder, key=scores.__getitem__)) in (ladder[0], ladder[-1]):
            print(f"warning: its best rate, {best}, is at an end of peer.lr. Add one beyond it.")
        settings = [*settings, f"lr={best}"]
    return mean(_peer_score([*settings, seed], kept) for seed in seeds)


def _steps_to_reach(
    target: float, score_of: Callable[[list[str]], float], run: list[str], steps: int, rung: float
) -> float:
    """Between two finished runs, one on each side of the target, linear in the steps' logarithm."""
    tried: dict[float, float] = {}
    for _ in range(MOST_RUNGS):
        score = score_of([*run, f"steps={steps}"])
        print(f"{run[0]} {run[-1]}, {steps} steps: {score:.4f} against {target:.4f}")
        tried[score] = math.log(steps)
        if min(tried) <= target <= max(tried):
            return math.exp(np.interp(target, sorted(tried), [tried[s] for s in sorted(tried)]))
        steps = round(steps * rung if score > target else steps / rung)
    raise IvmeError(f"{run[0]} does not cross {target:.4f} bits per byte near {steps} steps.")

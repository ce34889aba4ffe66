"""The usual stack's training seconds, over ours to reach its bits per byte.

First each side finds how many steps it needs. The peer's curves are stored in peer_curves.json, so
it is trained only for a text or a rate that is new. Then the sides take turns to time a step,
because a machine's speed drifts over whole runs.

peer.lr=A,B,C takes the peer at the best of these rates. With seed=A,B,C, our steps are their mean.
"""

from __future__ import annotations

import contextlib
import math
import shutil
import tempfile
from argparse import Namespace
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.common import COMMAND, Row, configured, run_command, seconds
from benchmarks.counting import counting_seconds
from benchmarks.peer import PEER_COMMAND, train_llama
from benchmarks.peer_curves import peer_score
from benchmarks.turns import Entrant, take_turns, train_ours
from ivme_train import train
from ivme_train.cache import cache_folder
from ivme_train.config.ignored import key_of
from ivme_train.config.run import RunSpec
from ivme_train.errors import IvmeError
from ivme_train.planning.cost import muon_flops, step_flops
from ivme_train.runs.records import Record, is_validation
from ivme_train.runtime.cores import map_on_cores
from ivme_train.runtime.devices import DTYPES, applied

TUNED_ADAMW = ["model=tiny", "optim=adamw", "decay_frac=0.6", "warmup=100"]
SHARED_KEYS = ("data.", "device=", "precision=", "threads=")  # Other overrides are for us alone.
EVAL_EVERY = 100
MOST_LENGTH = 4  # times the peer's steps, after which we give up
TURN, ROUNDS, REPEATS = 10, 6, 50


class Side(NamedTuple):
    settings: list[str]
    is_ours: bool
    steps: list[float]  # that each seed needs


def measure(arguments: Namespace) -> list[Row]:
    own = dict(o.split("=", 1) for o in arguments.overrides if o.startswith(("peer.", "seed=")))
    overrides = [override for override in arguments.overrides if key_of(override) not in own]
    steps = arguments.size or 1500
    usual = [*TUNED_ADAMW, *(o for o in overrides if o.startswith(SHARED_KEYS))]
    target = _tuned_score([*usual, f"steps={steps}"], own.get("peer.lr", "2e-3"))
    quick = ["recipe=quick", *overrides]
    needed = [
        _steps_to_reach(target, [*quick, f"seed={seed}", f"steps={MOST_LENGTH * steps}"])
        for seed in own.get("seed", "0").split(",")
    ]
    sides = {
        "usual": Side(usual, False, [steps]),
        "quick": Side([*quick, "eval_every=null"], True, needed),
    }
    return _timed(sides, target)


def _timed(sides: dict[str, Side], target: float) -> list[Row]:
    """The first side is the usual stack."""
    length = f"steps={sides['usual'].steps[0]}"
    entrants = [
        Entrant(train_ours if is_ours else train_llama, configured(*settings, length), is_ours)
        for settings, is_ours, _ in sides.values()
    ]
    timings = take_turns(entrants, TURN, ROUNDS)
    rows: list[Row] = []
    for (name, side), entrant, timing in zip(sides.items(), entrants, timings, strict=True):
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
                "step_ms": 1e3 * timing.step_seconds,
                "command_seconds": command,
                "command_speedup": usual["command_seconds"] / command,
                "share_of_matmul_rate": matmul_seconds(entrant.spec) / timing.step_seconds,
                "peak_mb": timing.peak_mb,
            }
        )
    return rows


def _short_command_seconds(side: Side) -> float:
    """From the text to a score, with one turn's steps. Only the compilers' caches are warm."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = [*side.settings, f"steps={TURN}", "warmup=0", f"out={scratch}/run"]
        if (cache_folder() / "kernels").is_dir():
            shutil.copytree(cache_folder() / "kernels", f"{scratch}/kernels")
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


def _tuned_score(settings: list[str], rates: str) -> float:
    """Return the peer's score at the best of these rates."""
    ladder = sorted(map(float, rates.split(",")))
    scores = {rate: peer_score([*settings, f"lr={rate}"]) for rate in ladder}
    for rate, score in scores.items():
        print(f"the usual stack, lr={rate}: {score:.4f}")
    best = min(ladder, key=scores.__getitem__)
    if best in (ladder[0], ladder[-1]):
        print(f"warning: its best rate, {best}, is at an end of peer.lr. Add one beyond it.")
    return scores[best]


class _Reached(Exception):
    """Ends our run once it has the peer's score."""


def _steps_to_reach(target: float, settings: list[str]) -> float:
    """Return the step at which our run first has the target score.

    The rate is constant, so each validation is the result of a run that ends there.
    """
    curve: dict[int, float] = {}

    def note(record: Record) -> None:
        if is_validation(record):
            curve[record["step"]] = record["val_bpb"]
            print(f"step {record['step']}: {record['val_bpb']:.4f} against {target:.4f}")
            if record["val_bpb"] <= target:
                raise _Reached

    with tempfile.TemporaryDirectory() as out, contextlib.suppress(_Reached):
        train([*settings, f"eval_every={EVAL_EVERY}", f"out={out}"], note, quiet=True)
    return crossing(curve, target)


def crossing(curve: dict[int, float], target: float) -> float:
    """Return where a curve falls to the target between its last two points, by the steps' log."""
    steps = sorted(curve)[-2:]
    if curve[steps[-1]] > target:
        raise IvmeError(f"recipe=quick does not reach {target:.4f} in {steps[-1]} steps.")
    steps.reverse()
    return math.exp(np.interp(target, [curve[step] for step in steps], np.log(steps)))

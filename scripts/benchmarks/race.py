"""The usual stack's training seconds, over ours to reach its bits per byte.

Every side first trains to its end, to learn how many steps it needs. Then all take turns, to learn
what a step costs, because a machine's speed drifts over whole runs. With out=FOLDER the trained
models are kept, and a race on the same training text, in any precision, scores them again instead
of training.

The peer's rate is tuned for the text with peer.lr=A,B,C. peer.bpb=SCORE gives a score that was
measured before, and spares training the peer.
"""

from __future__ import annotations

import math
import os
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_model, save_model

from benchmarks.common import Row, configured, run_command, seconds, without_out
from benchmarks.counting import counting_seconds
from benchmarks.peer import data_of, new_llama, score_llama, train_llama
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
RESHAPED = [*TUNED_ADAMW, "model.layers=2", "batch_size=8"]  # the usual stack, in our shape
# Each side's first length, as a multiple of the usual stack's steps, and the ratio to its next.
RUNGS = {
    "quick": (0.4, 1.5),
    "reshaped": (2, 2),
    "fastest": (0.8, 1.3),
    "portable": (1.5, 1.3),
    "fast": (0.6, 1.3),
}
MOST_RUNGS = 6
TURN, ROUNDS, REPEATS = 10, 6, 50


def measure(arguments: Namespace) -> list[Row]:
    overrides, out = without_out(arguments.overrides)
    peer = dict(o.removeprefix("peer.").split("=", 1) for o in overrides if o.startswith("peer."))
    overrides = [override for override in overrides if not override.startswith("peer.")]
    steps = arguments.size or 1500
    with tempfile.TemporaryDirectory() as scratch:
        kept, usual = Path(out or scratch).absolute(), [*TUNED_ADAMW, *overrides, f"steps={steps}"]
        rates = [[f"lr={rate}"] for rate in peer["lr"].split(",")] if "lr" in peer else [[]]
        target = float(peer.get("bpb") or min(_peer_score([*usual, *lr], kept) for lr in rates))
        sides = {"usual": (Entrant(train_llama, configured(*usual), False), float(steps))}
        for name in (arguments.models or "quick,fastest,portable").split(","):
            is_ours = name != "reshaped"
            own = [f"recipe={name}", "eval_every=null"] if is_ours else RESHAPED
            needed = _steps_to_reach(target, name, [*own, *overrides], steps, kept)
            spec = configured(*own, *overrides, f"steps={steps}")
            sides[name] = Entrant(train_ours if is_ours else train_llama, spec, is_ours), needed
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/kernels"  # all compile from nothing
        entrants = [entrant for entrant, _ in sides.values()]
        cold, warm = take_turns(entrants, TURN, 1), take_turns(entrants, TURN, ROUNDS)
    usual_seconds, rows = steps * warm[0].step_seconds, []
    for (name, (entrant, needed)), first, timing in zip(sides.items(), cold, warm, strict=True):
        stepping, counting = needed * timing.step_seconds, counting_seconds(entrant.spec)
        rows.append(
            {
                "side": name,
                "precision": entrant.spec.precision,
                "val_bpb": target,
                "steps": round(needed),
                "tokens": round(needed * entrant.spec.step_tokens),
                "counting_seconds": counting,
                "train_seconds": stepping + counting,
                "speedup": usual_seconds / (stepping + counting),
                "set_up_seconds": first.set_up_seconds,
                "warm_set_up_seconds": timing.set_up_seconds,  # which includes counting
                "speedup_with_warm_set_up": (usual_seconds + warm[0].set_up_seconds)
                / (stepping + timing.set_up_seconds),
                "share_of_matmul_rate": matmul_seconds(entrant.spec) / timing.step_seconds,
                "peak_mb": timing.peak_mb,
            }
        )
    return rows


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
    return f"{digest(spec)}-{checksum([data.facts['train_tokens'], data.tokenizer.json])[:8]}"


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


def _steps_to_reach(target: float, name: str, settings: list[str], usual: int, kept: Path) -> float:
    """Between two finished runs, one on each side of the target, linear in the steps' logarithm."""
    (share, rung), score_of = RUNGS[name], _peer_score if name == "reshaped" else _our_score
    steps, tried = round(share * usual), dict[float, float]()
    for _ in range(MOST_RUNGS):
        score = score_of([*settings, f"steps={steps}"], kept)
        print(f"{name}, {steps} steps: {score:.4f} against {target:.4f}")
        tried[score] = math.log(steps)
        if min(tried) <= target <= max(tried):
            return math.exp(np.interp(target, sorted(tried), [tried[s] for s in sorted(tried)]))
        steps = round(steps * rung if score > target else steps / rung)
    raise IvmeError(f"{name} does not cross {target:.4f} bits per byte near {steps} steps.")

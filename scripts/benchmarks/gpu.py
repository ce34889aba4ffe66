"""For anyone with an NVIDIA GPU: the CUDA tests and measurements, as a table to send back."""

from __future__ import annotations

import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import muon, step
from benchmarks.common import Row
from ivme_train.runtime.devices import choose_device, hardware_name, versions

SCRIPTS = Path(__file__).parent.parent


def measure(arguments: Namespace) -> list[Row]:
    choose_device("cuda")
    machine = {
        "GPU": f"{torch.cuda.device_count()} x {hardware_name('cuda')}",
        "CUDA": torch.version.cuda,
    }
    tests = subprocess.run(
        [SCRIPTS / "test", "-q", "-k", "cuda"], stdout=subprocess.PIPE, text=True
    )
    print(tests.stdout, file=sys.stderr)
    table = machine | versions() | {"tests": tests.stdout.strip().rpartition("\n")[2]}
    benchmarks: dict[str, Callable[[Namespace], list[Row]]] = {
        "step": step.measure,
        "muon": muon.measure,
    }
    for model in (arguments.models or "tiny,base,xl").split(","):
        own = vars(arguments) | {
            "models": model,
            "overrides": ["device=cuda", *arguments.overrides],
        }
        for name, benchmark in benchmarks.items():
            try:
                row = benchmark(Namespace(**own))[0]
            except Exception as error:  # the other figures are still worth having
                row = {"error": repr(error)[:200]}
            table |= {
                f"{model} {name}: {key}": value for key, value in row.items() if key != "model"
            }
    return [{"": "result"} | table]

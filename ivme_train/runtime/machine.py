"""A machine as a value. Planning takes one, so it plans alike for this host and for any other."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import yaml

from ivme_train.config.checks import Count, Flag, NonNegative, Positive, Section, Share, Text, check
from ivme_train.config.run import Device, Precision
from ivme_train.errors import InputError, suggest
from ivme_train.files import user_path

BUILT_IN = Path(__file__).with_name("machines.yaml")


@dataclass(frozen=True, kw_only=True)
class Machine(Section):
    name: Text
    device: Device = "cuda"
    devices: Count = 1  # each with a process of its own
    memory_gb: Positive  # of one device
    free_memory_gb: Positive | None = None  # if it was measured
    precision: Precision = "bf16"
    tflops: Positive  # one device's peak rate for matrix products in that precision
    # The least and the most that a training step is expected to reach of that rate.
    utilisation: Annotated[tuple[Share, Share], "two shares, such as [0.15, 0.35]"] = (0.15, 0.35)
    activation_gb_per_s: Positive = 1.0  # that a CPU takes through an eager step
    step_overhead_ms: NonNegative = 1.0  # that a step takes however small it is
    compile: Flag = True
    threads: Count = 1

    @property
    def usual_utilisation(self) -> float:
        return math.sqrt(self.utilisation[0] * self.utilisation[1])


# For work whose plan does not depend on the machine, such as tokenizing for a given model.
ANY_MACHINE = Machine(
    name="any", device="cpu", memory_gb=1e9, precision="fp32", tflops=1, compile=False
)


def described_machine(name: str) -> Machine:
    """One of machines.yaml, or a YAML file with the same fields."""
    known, path = yaml.safe_load(BUILT_IN.read_bytes()), user_path(name)
    if name not in known and not path.is_file():
        raise InputError(
            f"machine={name} is neither a known machine nor a YAML file. {suggest(name, known)}"
        )
    try:
        fields = known.get(name) or yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML. Fix it: {error}") from error
    named = {"name": path.stem} | fields if isinstance(fields, dict) else fields
    machine: Machine = check(Machine, named, "machine")
    return machine

"""A machine as a value. Planning takes one, so it plans alike for this host and for any other."""

from __future__ import annotations

import functools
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
    """The size and the speed of the devices that a run trains on, and how it uses them."""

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
        """The share of the peak rate that estimates assume: the middle of the range."""
        return math.sqrt(self.utilisation[0] * self.utilisation[1])


# For work whose plan does not depend on the machine, such as tokenizing for a given model.
ANY_MACHINE = Machine(
    name="any", device="cpu", memory_gb=1e9, precision="fp32", tflops=1, compile=False
)


def described_machine(name: str) -> Machine:
    """Return the machine with this key in machines.yaml, or the one that a YAML file describes."""
    known = _known_machines()
    if name in known:
        return known[name]
    path = user_path(name)
    if not path.is_file():
        raise InputError(
            f"machine={name} is neither a known machine nor a YAML file. {suggest(name, known)}"
        )
    try:
        fields = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML. Fix it: {error}") from error
    if isinstance(fields, dict):
        fields.setdefault("name", path.stem)
    machine: Machine = check(Machine, fields, "machine")
    return machine


def peak_flops(hardware_name: str) -> float | None:
    """Return the published peak rate of the GPU that the driver calls so, if it is a known one."""
    matches = [known for known in _known_machines().values() if known.name in hardware_name]
    if not matches:
        return None
    return 1e12 * max(matches, key=lambda machine: len(machine.name)).tflops


@functools.cache
def _known_machines() -> dict[str, Machine]:
    table = yaml.safe_load(BUILT_IN.read_bytes())
    return {key: check(Machine, fields, "machine") for key, fields in table.items()}

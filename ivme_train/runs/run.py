"""A resolved run: the one value that planning hands to the trainer, to sweeps and to listeners."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ivme_train.config.run import RunSpec
from ivme_train.data.dataset import Dataset, Source
from ivme_train.runs.checkpoint import Inputs
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.start import Start
from ivme_train.runtime.machine import Machine

if TYPE_CHECKING:
    from ivme_train.optim.groups import Group

FRESH = Start("fresh")


@dataclass(frozen=True)
class Run:
    """What trains, on which machine and tokens, and how long that is expected to take.

    It is plain data, so it can be sent to other processes.
    """

    spec: RunSpec
    machine: Machine
    data: Dataset
    inputs: Inputs  # the hashes of the text, the tokenizer and the parent's weights
    expected_steps: int  # an estimate while the length is in minutes, and exact otherwise
    most_steps: int | None  # what most_epochs allows a run in minutes
    step_seconds: float  # an estimate
    steps_per_validation: float  # an estimate of the steps that take as long as one validation
    start: Start = FRESH  # `launch` sets it once it has looked at the folder
    # The held-out text of the run that this one is fine-tuned from. Only the leader has it.
    parents_text: dict[str, Source] = field(default_factory=dict)

    @property
    def folder(self) -> RunFolder:
        """The folder that the run writes to."""
        return RunFolder.of(self.spec)

    @property
    def start_step(self) -> int:
        """The number of steps that were trained before this command."""
        return self.start.step

    @functools.cached_property
    def groups(self) -> list[Group]:
        """The parameter groups. Their tensors have shapes but no values."""
        from ivme_train.model.build import empty_model  # which imports torch
        from ivme_train.optim.groups import split_parameters

        return split_parameters(empty_model(self.spec.model), self.spec.optim.groups)

    @functools.cached_property
    def hardware(self) -> dict[str, Any]:
        """The description of this host that goes into the run's summary."""
        from ivme_train.runtime.devices import describe_hardware  # which imports torch

        return describe_hardware(self.spec, self.machine.devices)

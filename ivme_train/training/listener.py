"""What a run tells those who watch it: the display and the trackers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ivme_train.config.run import RunSpec
from ivme_train.events import Listener
from ivme_train.runs.checkpoint import Progress
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.records import Record, Summary

if TYPE_CHECKING:
    from ivme_train.data.dataset import Dataset
    from ivme_train.optim.groups import Group


@dataclass(frozen=True)
class RunInfo:
    spec: RunSpec
    groups: list[Group]
    data: Dataset
    hardware: dict[str, Any]
    start_step: int
    expected_steps: int  # an estimate, while the length is in minutes
    step_seconds: float  # an estimate
    run_seconds: float  # an estimate for the steps that are left, with set-up and validation
    steps_per_validation: float  # an estimate of the steps that take as long
    most_steps: int | None  # what most_epochs allows a run in minutes

    @property
    def folder(self) -> RunFolder:
        return RunFolder.of(self.spec)


class RunListener(Listener):
    def started(self, run: RunInfo) -> None:
        pass

    def scored_parent(self, scores: Record) -> None:
        """The validation of init_from's weights, before the first step."""

    def stepped(self, progress: Progress, loss: float) -> None:
        pass

    def length_fixed(self, spec: RunSpec) -> None:
        """A run in minutes now knows its steps."""

    def logged(self, record: Record) -> None:
        pass

    def ended(self, summary: Summary) -> None:
        """Follows every `started`, also when the run fails."""

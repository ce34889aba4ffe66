"""What a run tells those who watch it: the display and the trackers."""

from __future__ import annotations

from ivme_train.config.run import RunSpec
from ivme_train.events import Listener
from ivme_train.runs.checkpoint import Progress
from ivme_train.runs.records import Record, Summary
from ivme_train.runs.run import Run


class RunListener(Listener):
    def started(self, run: Run) -> None:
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

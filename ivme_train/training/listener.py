"""What a run tells those who watch it: the display and the trackers."""

from __future__ import annotations

from ivme_train.config.run import RunSpec
from ivme_train.events import Listener
from ivme_train.runs.checkpoint import Progress
from ivme_train.runs.records import Record, Summary
from ivme_train.runs.run import Run


class RunListener(Listener):
    """Hears a run's events, and ignores them. Subclasses override those that they show."""

    def started(self, run: Run) -> None:
        """Hear that the model is ready, and the first step is next."""

    def scored_parent(self, scores: Record) -> None:
        """Hear the validation scores of init_from's weights, before the first step."""

    def stepped(self, progress: Progress, loss: float) -> None:
        """Hear that one more step is done."""

    def length_fixed(self, spec: RunSpec) -> None:
        """Hear that a run in minutes now knows its steps."""

    def logged(self, record: Record) -> None:
        """Hear a record that was added to the log."""

    def ended(self, summary: Summary) -> None:
        """Hear the summary. This follows every `started`, also when the run fails."""

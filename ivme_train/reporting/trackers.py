"""Sends the records of metrics.jsonl to TensorBoard and to Weights & Biases.

A tracker gets the whole log each time a run starts, so a resumed or branched run shows complete.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from ivme_train.config.run import Config
from ivme_train.errors import InputError, import_extra
from ivme_train.events import Listener
from ivme_train.runs.records import Record
from ivme_train.runs.run import Run
from ivme_train.text import printable


class Tracker(Protocol):
    """A service that is sent each record of a run's log."""

    def log(self, record: Record) -> None:
        """Send one record."""

    def close(self) -> None:
        """Finish sending, when the run ends."""


def scalars(record: Record) -> dict[str, float]:
    """Return the numbers of a record under flat names, such as "update_ratio/mlp"."""
    values = {key: value for key, value in record.items() if key != "step"}
    for group, statistics in (record.get("groups") or record.get("sources", {})).items():
        values |= {f"{key}/{group}": value for key, value in statistics.items()}
    for task, metrics in record.get("tasks", {}).items():
        values |= {f"tasks/{task}/{metric}": value for metric, value in metrics.items()}
    return {key: float(value) for key, value in values.items() if isinstance(value, int | float)}


class TensorBoard:
    """Writes event files into the run's tensorboard/ folder, in place of any earlier ones."""

    def __init__(self, run: Run) -> None:
        folder = run.folder.path / "tensorboard"
        for replayed in folder.glob("events.out.tfevents.*"):
            replayed.unlink()
        self._writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter(
            str(folder)
        )

    def log(self, record: Record) -> None:
        for tag, value in scalars(record).items():
            self._writer.add_scalar(tag, value, record["step"])
        for number, sample in enumerate(record.get("samples", ()), 1):
            # TensorBoard reads Markdown, in which an indented block stays plain text.
            lines = printable(sample["prompt"] + sample["text"]).split("\n")
            text = "\n".join(f"    {line}" for line in lines)
            self._writer.add_text(f"samples/{number}", text, record["step"])

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Logs to a new W&B run that is named after the run's folder."""

    def __init__(self, run: Run) -> None:
        wandb = self._wandb = import_extra("wandb", "wandb")
        try:
            self._run = wandb.init(
                name=run.folder.path.name,
                dir=run.folder.path,
                config=run.spec.to_dict(),
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise InputError(
                f"Cannot start W&B: {error} Log in, or set WANDB_MODE=offline."
            ) from error

    def log(self, record: Record) -> None:
        values: dict[str, object] = dict(scalars(record))
        if samples := record.get("samples"):
            rows = [[sample["prompt"], sample["text"]] for sample in samples]
            values["samples"] = self._wandb.Table(columns=["prompt", "text"], data=rows)
        self._run.log(values, step=record["step"])

    def close(self) -> None:
        self._run.finish()


def check_trackers(config: Config) -> None:
    """Raise before training if the extra of a tracker is not installed."""
    for name in config.trackers or ():
        import_extra(name, name)


def open_trackers(run: Run, listener: Listener) -> list[Tracker]:
    """Return the run's trackers. One that cannot start costs a warning, and not the run."""
    kinds: dict[str, Callable[[Run], Tracker]] = {
        "tensorboard": TensorBoard,
        "wandb": WeightsAndBiases,
    }
    trackers = []
    for name in dict.fromkeys(run.spec.trackers or ()):
        try:
            trackers.append(kinds[name](run))
        except InputError as error:
            listener.warning(f"{error} The run goes on, and a resume sends the whole log.")
    return trackers

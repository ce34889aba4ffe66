"""What is shown at the end of a single run."""

from __future__ import annotations

from pathlib import Path

from ivme_train.reporting.advice import advice
from ivme_train.reporting.display import Display, validation_text
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.records import Summary

SAMPLE_LINES = 6


def show_closing(display: Display, summary: Summary, sample: str | None) -> None:
    folder = RunFolder(Path(summary["out"]))
    if summary["status"] == "stopped":
        display.notice(f"\nStopped and saved at step {summary['steps']:,}. Continue with:")
        display.notice(f"  {folder.resume_command}", "bold")
        return
    if summary["skipped_steps"]:
        display.notice(
            f"Steps skipped for a non-finite loss or gradient: {summary['skipped_steps']:,}"
        )
    if summary["status"] == "done":
        display.notice(f"\nDone: {validation_text(summary)}", "bold green")
    if display.run and sample is not None:
        lines = [line for line in sample.splitlines() if line.strip()][:SAMPLE_LINES]
        display.notice("Sample:")
        display.notice("".join(f"  {line}\n" for line in lines), "italic")
        for hint in advice(display.run.spec, folder.log):
            display.console.print(f"Hint: {hint}", style="cyan", markup=False)
    display.notice(f"Run folder: {folder.path}")

"""What is shown at the end of a single run."""

from __future__ import annotations

import shlex
from pathlib import Path

from ivme_train.config.run import RunSpec
from ivme_train.planning.lengths import MANY_EPOCHS
from ivme_train.reporting.advice import advice
from ivme_train.reporting.display import Display, validation_text
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import schedule_of
from ivme_train.runs.ranking import NOISE
from ivme_train.runs.records import Summary
from ivme_train.targets import is_built_in

SAMPLE_LINES = 6


def show_closing(display: Display, summary: Summary, sample: str | None) -> None:
    folder = RunFolder(Path(summary["out"]))
    if summary["status"] == "stopped":
        display.notice(f"\nStopped and saved at step {summary['steps']:,}. Continue with:")
        display.notice(f"  {folder.resume_command}{_trust(folder)}", "bold")
        return
    if summary["skipped_steps"]:
        display.notice(
            f"Steps skipped for a non-finite loss or gradient: {summary['skipped_steps']:,}"
        )
    if summary["status"] == "done":
        display.notice(f"\nDone: {validation_text(summary)}", "bold green")
    if display.run and sample is not None:
        lines = [line for line in sample.splitlines() if line.strip()][:SAMPLE_LINES]
        if display.run.data.has_chats:
            display.notice(f"Talk with it: ivme-train chat {shlex.quote(str(folder.path))}")
        else:
            display.notice("Sample:")
            display.notice("".join(f"  {line}\n" for line in lines), "italic")
        _show_verdict(display, summary, folder)
        for hint in advice(folder.spec(), folder.log):
            display.console.print(f"Hint: {hint}", style="cyan", markup=False)
    display.notice(f"Run folder: {folder.path}")


def _trust(folder: RunFolder) -> str:
    return " --trust" * any(not is_built_in(target) for target in folder.spec().targets)


def _show_verdict(display: Display, summary: Summary, folder: RunFolder) -> None:
    spec, path, best = folder.spec(), shlex.quote(str(folder.path)), summary["best_step"]
    epochs = spec.steps * spec.step_tokens / summary["data"]["train_tokens"]
    if summary["val_bpb"] > summary["best_val_bpb"] + NOISE:
        finding = "Overfitting" if epochs > 1 else "Validation has been worse"
        display.notice(
            f"{finding} since step {best:,}, which scored {summary['best_val_bpb']:.4f}. "
            "Its weights are kept:",
            "yellow",
        )
        display.notice(f"  ivme-train sample {path} --step best", "bold")
        cure = (
            "shorten the run"
            if spec.model.dropout or spec.init_from
            else "train again with model=auto"
        )
        display.notice(f"Add text, or {cure}." if epochs > 1 else "Try a lower lr.")
    elif epochs > MANY_EPOCHS:
        display.notice(
            f"Still improving, but after {epochs:,.0f} epochs more text will help more than more "
            "steps. Try the model:"
        )
        display.notice(f"  ivme-train sample {path}", "bold")
    else:
        redone = spec.steps - schedule_of(spec).shared_steps(
            schedule_of(RunSpec.of(spec, steps=2 * spec.steps))
        )
        redone = max(redone, spec.steps - schedule_of(spec).decay_start)
        display.notice(f"Still improving. To train on, redoing the last {redone:,} steps:")
        display.notice(f"  {folder.resume_command}{_trust(folder)} steps={2 * spec.steps}", "bold")

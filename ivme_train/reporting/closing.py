"""Shows how a single run ended, and what to do next."""

from __future__ import annotations

import math
from pathlib import Path

from ivme_train.config.run import RunSpec
from ivme_train.planning.lengths import MANY_EPOCHS
from ivme_train.planning.sizing import is_clearly_too_small
from ivme_train.reporting.display import Display, validation_text
from ivme_train.reporting.setup import bigram_score, overlap_words
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import schedule_of
from ivme_train.runs.records import Summary
from ivme_train.runs.run import Run
from ivme_train.sweeps.comparison import NOISE
from ivme_train.targets import is_built_in
from ivme_train.text import command_line

SAMPLE_LINES = 6


def show_closing(display: Display, summary: Summary, sample: str | None) -> None:
    """Print the run's score, a sample of its text if there is one, and the next command."""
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
        _show_scores(display, summary)
    if display.run and sample is not None:
        lines = [line for line in sample.splitlines() if line.strip()][:SAMPLE_LINES]
        if display.run.data.has_chats:
            display.notice(f"Talk with it: ivme-train chat {command_line(folder.path)}")
        else:
            display.notice("Sample:")
            display.notice("".join(f"  {line}\n" for line in lines), "italic")
        if summary["val_bpb"] is not None:
            _show_verdict(display, summary, folder)
            if summary["best_step"] == summary["steps"]:
                _show_if_too_small(display, display.run, summary["steps"])
    display.notice(f"Run folder: {folder.path}")


def _show_scores(display: Display, summary: Summary) -> None:
    """Print the final score, what it leaves out, and the scores that it can be measured against."""
    score = summary["val_bpb"]
    if score is None:
        display.notice("\nDone.", "bold green")
        display.notice(
            "No validation score: all the held-out text is also in the training text. To get one, "
            "give other text as data.val_path.",
            "yellow",
        )
        return
    display.notice(f"\nDone: {validation_text(summary)}", "bold green")
    if overlap := overlap_words(summary):
        display.notice(f"{overlap}.")
    if summary.get("clean_val_bpb"):
        display.notice(f"The clean score is {summary['clean_val_bpb']:.4f} bits per byte.", "bold")
    elif "clean_val_bpb" in summary:
        display.notice("No text is left for a clean score.", "yellow")

    yardstick = bigram_score(summary)
    if yardstick and min(score, summary["best_val_bpb"] or score) > yardstick:
        display.notice(
            f"This is worse than counting bigrams, which scores {yardstick:.4f} on the same text.",
            "yellow",
        )
    elif yardstick:
        display.notice(f"Counting bigrams scores {yardstick:.4f} on the same text.")

    parent = summary.get("parent_val_bpb")
    if parent and score <= parent:
        display.notice(f"The model from init_from scored {parent:.4f}.")
    if parent_text := summary.get("parent_text"):
        now, before = parent_text["val_bpb"], parent_text["parent_val_bpb"]
        display.notice(
            f"On its parent's held-out text it scores {now:.4f}, where the parent scored "
            f"{before:.4f}.",
            "yellow" if now > before + NOISE else "",
        )


def _trust(folder: RunFolder) -> str:
    """Return the flag that a command needs to open this run, if it names the user's own code."""
    return "" if all(map(is_built_in, folder.spec().targets)) else " --trust"


def _show_verdict(display: Display, summary: Summary, folder: RunFolder) -> None:
    """Say whether the run overfitted, has stalled or is still improving, and what would help."""
    spec = folder.spec()
    best = summary["best_step"]
    sample = f"  ivme-train sample {command_line(folder.path)}{_trust(folder)}"
    sources = summary.get("sources", {}).values()
    seen = summary["steps"] * spec.step_tokens / summary["data"]["train_tokens"]
    epochs = max((source["epochs"] for source in sources), default=seen)
    earlier = [record["val_bpb"] or math.inf for record in folder.log.validations()[-2:-1]]
    if summary["val_bpb"] > summary["best_val_bpb"] + NOISE:
        finding = "Overfitting" if epochs > 1 else "Validation has been worse"
        score = f"which scored {summary['best_val_bpb']:.4f}"
        display.notice(
            f"{finding} since step {best:,}, {score}. Commands use those weights:", "yellow"
        )
        display.notice(sample, "bold")
        display.notice("Add text, or shorten the run." if epochs > 1 else "Try a lower lr.")
    elif not _has_learned(summary, folder) or summary["val_bpb"] >= min(earlier, default=math.inf):
        display.notice("The score has stopped improving. ivme-train tune looks for better rates.")
    else:
        _show_how_to_go_on(display, summary["steps"], epochs, folder)


def _show_how_to_go_on(display: Display, steps: int, epochs: float, folder: RunFolder) -> None:
    """Give the command that trains on, and say if more text would do better."""
    spec = folder.spec()
    schedule = schedule_of(spec)
    shared = schedule.shared_steps(schedule_of(RunSpec.of(spec, steps=2 * steps)))
    repeated = steps - min(shared, schedule.decay_start)
    cost = f", which repeats the last {repeated:,} steps" if repeated else ""
    display.notice(f"Still improving. To train on{cost}:")
    display.notice(f"  {folder.resume_command}{_trust(folder)} steps={2 * steps}", "bold")
    if epochs > MANY_EPOCHS:
        display.notice(
            f"After {epochs:,.0f} epochs, more text will help more than more steps. Add it to "
            "that command as data.path=[OLD,NEW]."
        )


def _show_if_too_small(display: Display, run: Run, steps: int) -> None:
    """Say so if the run has outgrown its model."""
    spec = run.spec
    if spec.init_from or not spec.model.is_ivme:
        return
    if is_clearly_too_small(spec, steps, run.data.train_tokens):
        display.notice(
            "At this length a larger model would do clearly better. A new run with model=auto "
            f"tokens={steps * spec.step_tokens} chooses one."
        )


def _has_learned(summary: Summary, folder: RunFolder) -> bool:
    """Return whether the run beats its parent, or else a uniform guess."""
    if parent := summary.get("parent_val_bpb"):
        return bool(summary["val_bpb"] < parent)
    return bool(summary["val_loss"] < 0.99 * math.log(folder.spec().model.vocab_size))

"""A run's summary.json, which is written however the run ends."""

from __future__ import annotations

from ivme_train.runs.checkpoint import WEIGHTS, Checkpoint, Progress
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.records import Summary
from ivme_train.runs.run import Run
from ivme_train.runtime.devices import versions
from ivme_train.runtime.world import World
from ivme_train.training.failures import explained
from ivme_train.training.listener import RunListener


def first_summary(run: Run, parameters: int) -> Summary:
    """Return what is known before training. Its status stays "failed" unless the run says more."""
    return {
        "status": "failed",
        "params": parameters,
        "val_loss": None,
        "val_bpb": None,
        "val_bpb_stderr": None,
        "val_bytes": run.data.facts.val_bytes,
        "weights_sha256": None,
        "out": run.spec.out,
        "data": run.data.facts.to_dict(),
        "versions": versions(),
        "hardware": run.hardware,
    }


def totals(run: Run, progress: Progress, wall_seconds: float) -> Summary:
    """Return the counts and times of the run so far, over all its commands."""
    timed_tokens = progress.timed_steps * run.spec.step_tokens
    found: Summary = {
        "steps": progress.step,
        "tokens_per_s": timed_tokens / progress.timed_seconds if timed_tokens else None,
        "train_seconds": progress.timed_seconds,
        "skipped_steps": progress.skipped_steps,
        "clipped_steps": progress.clipped_steps,
        "inherited_steps": progress.inherited_steps,
        "minutes": progress.minutes,
        "wall_seconds": wall_seconds,
    }
    if run.spec.init_from:
        found["parent_val_bpb"] = progress.parent_val_bpb
    return found


def close(summary: Summary, folder: RunFolder, world: World, listener: RunListener) -> None:
    """Add what the folder says of the last and the best weights, and write the summary."""
    try:
        if world.is_leader:
            if summary["steps"] in folder.checkpoint_steps():
                saved = Checkpoint.open(folder.checkpoint_path(summary["steps"]))
                summary["weights_sha256"] = saved.sha256[WEIGHTS]
            best = folder.best_validation()
            for key in ("step", "val_bpb", "val_blocks"):
                summary[f"best_{key}"] = best.get(key)
            folder.write_summary(summary)
    except OSError as error:
        if summary["status"] != "failed":  # otherwise the first failure is the one to report
            raise explained(error, folder) from error
    finally:
        listener.ended(summary)


def warn_if_worse_than_parent(summary: Summary, listener: RunListener) -> None:
    """Tell the user if a fine-tune ended with a worse score than it began with."""
    score, parent = summary["val_bpb"], summary.get("parent_val_bpb")
    if not (score and parent and score > parent):
        return
    advice = "Keep the parent, or try a lower lr or more text."
    best = summary.get("best_val_bpb") or score
    if best < parent:
        advice = f"Step {summary['best_step']:,} scored {best:.4f}, and commands use those weights."
    listener.warning(
        f"The result is worse than its parent: {score:.4f} bits per byte against "
        f"{parent:.4f}. {advice}"
    )

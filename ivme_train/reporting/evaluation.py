"""Prints the tables of `ivme-train eval`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rich.table import Table

from ivme_train.reporting.terminal import literal, number, plain_table, print_result

Scores = dict[str, Any]
METRICS = {
    "val_loss": "loss",
    "perplexity": "perplexity",
    "val_bpb": "bits per byte",
    "val_bpb_stderr": "its standard error",
    "clean_val_bpb": "bits per byte without the overlap",
    "epochs": "epochs",
}


def show_evaluation(results: Sequence[Scores]) -> None:
    """Print one model's scores in full, or those of several models side by side."""
    if len(results) == 1:
        print_result(_one_model(results[0]))
        return
    if "val_bpb" in results[0]:
        print_result(_text_scores(results))
    if "tasks" in results[0]:
        print_result(_task_scores(results))


def _one_model(result: Scores) -> Table:
    table = plain_table(["on", "metric"], ["value"])
    texts = {f"{result['tokens']:,} tokens": result} if "tokens" in result else {}
    for text, scores in (texts | result.get("sources", {})).items():
        for key, metric in METRICS.items():
            if key in scores:
                table.add_row(literal(text), metric, number(scores[key], ".4f"))
    for task, metrics in result.get("tasks", {}).items():
        for metric, value in metrics.items():
            table.add_row(literal(task), literal(metric), number(value, ".4f"))
    return table


def _text_scores(results: Sequence[Scores]) -> Table:
    """Return a table without loss and perplexity, which do not compare across tokenizers."""
    clean = ["without overlap"] if "clean_val_bpb" in results[0] else []
    columns = ["bits per byte", *clean, "std. error", "parameters", "window", "kB/s"]
    table = plain_table(["model"], columns)
    table.caption = f"On {results[0]['bytes']:,} bytes. Fewer bits are better."
    table.caption_justify = "left"
    for result in results:
        table.add_row(
            literal(result["model"]),
            number(result["val_bpb"], ".4f"),
            *(number(result["clean_val_bpb"], ".4f") for _ in clean),
            number(result.get("val_bpb_stderr"), ".4f"),
            f"{result['parameters']:,}",
            f"{result['window']:,}",
            f"{result['bytes_per_s'] / 1000:,.2f}",
        )
    return table


def _task_scores(results: Sequence[Scores]) -> Table:
    table = plain_table(["task", "metric"], [result["model"] for result in results])
    for task, metrics in results[0]["tasks"].items():
        for metric in metrics:
            values = (result["tasks"].get(task, {}).get(metric) for result in results)
            table.add_row(literal(task), literal(metric), *(number(v, ".4f") for v in values))
    return table

"""Prints the result of `ivme-train plan`."""

from __future__ import annotations

from typing import Any

from rich.filesize import decimal
from rich.table import Table

from ivme_train.reporting.terminal import duration, literal, plain_table, print_result


def show_plan(plan: dict[str, Any]) -> None:
    """Print a plan's estimates, a table of its sources, and its advice."""
    machine, hours, shares = plan["machine"], plan["hours"], plan["utilisation"]
    steps = f"{plan['steps']:,} steps of {plan['batch_size']:,} x {plan['seq_len']:,}"
    memory = f"{decimal(plan['peak_memory_bytes'])} of {machine['memory_gb']:,.0f} GB"
    if plan["micro_batch_size"]:
        memory += f", with micro_batch_size={plan['micro_batch_size']}"
    time = f"{hours['low']:,.1f} to {hours['high']:,.1f} hours"
    if hours["low"] < 1:
        time = " to ".join(duration(3600 * hours[end]) for end in ("low", "high"))
    lines = {
        "Machine": f"{machine['devices']} x {machine['name']}, {machine['precision']}",
        "Parameters": f"{plan['parameters']:,}",
        "Tokens": f"{plan['tokens']:,} in {steps}",
        "FLOPs": f"{plan['flops']:.3g}",
        "Time": f"{time}, without downloading and tokenizing",
        "Utilisation": f"{shares['low']:.0%} to {shares['high']:.0%} of "
        f"{machine['tflops']:.3g} TFLOP/s is assumed",
        "Peak memory": memory,
        "Download": decimal(plan["download_bytes"]),
        "Disk": ", ".join(f"{decimal(size)} for {k}" for k, size in plan["disk"].items() if size),
    }
    if cost := plan["cost"]:
        lines["Cost"] = f"{cost['low']:,.2f} to {cost['high']:,.2f}"
    table = Table.grid(padding=(0, 2))
    for name, text in lines.items():
        table.add_row(literal(name, "bold"), literal(text))

    sources = plain_table(["source"], ["share", "tokens, about", "epochs", "download"])
    for name, own in plan["sources"].items():
        numbers = f"{own['share']:.1%}", f"{own['tokens']:,}", f"{own['epochs']:,.2f}"
        sources.add_row(literal(name), *numbers, decimal(own["download_bytes"]))
    notes = list(plan["advice"])
    if any(own["is_guess"] for own in plan["sources"].values()):
        notes.append("The Hub did not answer, so its sources are sized by their weights alone.")
    print_result(table, "", sources, *(literal(f"\n{note}", "yellow") for note in notes))

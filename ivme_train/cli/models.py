"""The commands that use a trained model: sample, chat, eval and export."""

from __future__ import annotations

import contextlib
import json
import sys
from argparse import Namespace
from typing import Any

from ivme_train.cli.repeat import repeating_command
from ivme_train.errors import InputError
from ivme_train.files import user_path
from ivme_train.inference.chat import Chat
from ivme_train.inference.evaluation import score_text
from ivme_train.inference.sampling import Sampling, stream_text
from ivme_train.interop.export import export
from ivme_train.reporting.terminal import Terminal, literal, number, plain_table, print_result
from ivme_train.runs.trained import open_trained
from ivme_train.runtime.cores import using_threads
from ivme_train.text import printable, with_line_ends


def _sampling(arguments: Namespace) -> Sampling:
    return Sampling(
        arguments.length, arguments.temperature, arguments.top_k, arguments.top_p, arguments.seed
    )


@using_threads()
def sample_command(arguments: Namespace) -> int:
    sampling = _sampling(arguments)
    trained = open_trained(arguments.run, Terminal(stderr=True), arguments.device, arguments.step)
    print(printable(arguments.prompt), end="", flush=True)
    for text in stream_text(trained.model, trained.tokenizer, arguments.prompt, sampling):
        print(printable(text), end="", flush=True)
    print()
    return 0


@using_threads()
def chat_command(arguments: Namespace) -> int:
    sampling, notes = _sampling(arguments), Terminal(stderr=True)
    trained = open_trained(arguments.run, notes, arguments.device, arguments.step)
    chat = Chat(trained, sampling, arguments.system)

    def answer(message: str) -> None:
        for text in chat.reply(message, notes):
            print(printable(text), end="", flush=True)
        print()

    if arguments.message is not None:
        answer(arguments.message)
        return 0
    if is_live := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives input() line editing and history)
        notes.notice("Ctrl-C stops a reply, /new starts afresh, and Ctrl-D leaves.", "dim")
    while True:
        try:
            message = input("> " * is_live)
        except (EOFError, KeyboardInterrupt) as leaving:
            print(end="\n" * is_live)
            return 130 * isinstance(leaving, KeyboardInterrupt)
        try:
            if message.strip() == "/new":
                chat.messages.clear()
            elif message.strip():
                answer(message)
        except KeyboardInterrupt:
            print()


@using_threads()
def eval_command(arguments: Namespace) -> int:
    if arguments.limit is not None and arguments.limit < 1:
        raise InputError(f"--limit must be 1 or more, not {arguments.limit}.")
    notes = Terminal(stderr=True)
    trained = open_trained(arguments.run, notes, arguments.device, arguments.step)
    results: dict[str, Any] = {}
    wants_tasks = arguments.tasks or arguments.include_path
    if arguments.data or not wants_tasks:
        reading = {
            key: with_line_ends(value) if key == "separator" else value
            for key in ("text_field", "encoding", "separator", "format")
            if (value := getattr(arguments, key))
        }
        results |= score_text(trained, arguments.data, reading, notes)
    if wants_tasks:
        from ivme_train.inference.harness import run_tasks

        with contextlib.redirect_stdout(sys.stderr):  # the harness prints as it goes
            results["tasks"] = run_tasks(
                trained, arguments.tasks, arguments.include_path, arguments.limit
            )
    if arguments.json:
        print(json.dumps(results, indent=2))
        return 0
    table = plain_table(["on", "metric"], ["value"])
    if "val_loss" in results:
        for name, key in (
            ("loss", "val_loss"),
            ("perplexity", "perplexity"),
            ("bits per byte", "val_bpb"),
        ):
            table.add_row(f"{results['tokens']:,} tokens", name, number(results[key], ".4f"))
    for name, own in results.get("sources", {}).items():
        for metric, key in (
            ("loss", "val_loss"),
            ("bits per byte", "val_bpb"),
            ("epochs", "epochs"),
        ):
            table.add_row(literal(name), metric, number(own[key], ".4f"))
    for task, metrics in results.get("tasks", {}).items():
        for name, value in metrics.items():
            table.add_row(literal(task), literal(name), number(value, ".4f"))
    print_result(table)
    return 0


@using_threads()
def export_command(arguments: Namespace) -> int:
    if arguments.dtype and arguments.format != "gguf":
        raise InputError("--dtype is for --format gguf. An hf export is always fp32.")
    terminal, target = Terminal(), user_path(arguments.out)
    trained = open_trained(arguments.run, terminal, step=arguments.step)
    command = repeating_command(trained.checkpoint.spec)
    dtype = arguments.dtype or "f16"
    for path in export(trained, arguments.format, target, dtype, arguments.force, command):
        terminal.notice(f"Wrote {path}")
    return 0

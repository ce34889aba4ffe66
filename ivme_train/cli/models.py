"""The commands that use a trained model: sample, chat, eval, score and export."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ivme_train.cli.repeat import repeating_command
from ivme_train.config.composer import Composer
from ivme_train.config.data import DataConfig
from ivme_train.data.read.corpus import Corpus
from ivme_train.data.read.listing import absolute, list_files
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import atomic, remove_partials, user_path
from ivme_train.hf.export import export
from ivme_train.inference.chat import Chat
from ivme_train.inference.documents import score_documents
from ivme_train.inference.evaluation import score_files, score_validation
from ivme_train.inference.models import open_model, with_window
from ivme_train.inference.sampling import Sampling, stream_text
from ivme_train.reporting.evaluation import show_evaluation
from ivme_train.reporting.terminal import Terminal
from ivme_train.runs.trained import LanguageModel, Trained, open_trained
from ivme_train.runtime.cores import using_threads
from ivme_train.text import printable, with_line_ends


def _open(names: Sequence[str], arguments: Namespace, notes: Listener) -> list[LanguageModel]:
    options = arguments.device, arguments.step, arguments.trust
    models = [open_model(name, notes, *options) for name in names]
    if arguments.step and not any(isinstance(opened, Trained) for opened in models):
        raise InputError(f"{names[0]} is not a run, so it has no steps. Leave out --step.")
    return models


def _files(arguments: Namespace, models: Sequence[LanguageModel]) -> DataConfig:
    """Files are read as the first run reads its own, so that every model gets the same bytes."""
    run = next((opened for opened in models if isinstance(opened, Trained)), None)
    default = Composer().config([]).data
    changes: dict[str, Any] = {"val_path": None, "max_bytes": None, "format": None, "sources": {}}
    for key in ("text_field", "encoding", "separator", "format"):
        if value := getattr(arguments, key):
            changes[key] = with_line_ends(value) if key == "separator" else value
    if arguments.text_field:
        changes["prefer_conversations"] = None
    changes |= {"path": tuple(map(absolute, arguments.data)), "version": default.version}
    return dataclasses.replace(run.checkpoint.spec.data if run else default, **changes)


def _sampling(arguments: Namespace) -> Sampling:
    return Sampling(
        arguments.length, arguments.temperature, arguments.top_k, arguments.top_p, arguments.seed
    )


@using_threads()
def sample_command(arguments: Namespace) -> int:
    sampling = _sampling(arguments)
    (opened,) = _open([arguments.run], arguments, Terminal(stderr=True))
    print(printable(arguments.prompt), end="", flush=True)
    for text in stream_text(opened.model, opened.tokenizer, arguments.prompt, sampling):
        print(printable(text), end="", flush=True)
    print()
    return 0


@using_threads()
def chat_command(arguments: Namespace) -> int:
    sampling, notes = _sampling(arguments), Terminal(stderr=True)
    (opened,) = _open([arguments.run], arguments, notes)
    chat = Chat(opened, sampling, arguments.system)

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
            message = input("> " if is_live else "")
        except (EOFError, KeyboardInterrupt) as leaving:
            if is_live:
                print()
            return 130 if isinstance(leaving, KeyboardInterrupt) else 0
        try:
            if message.strip() == "/new":
                chat.messages.clear()
            elif message.strip():
                answer(message)
        except KeyboardInterrupt:
            print()


@using_threads()
def eval_command(arguments: Namespace) -> int:
    notes, stride = Terminal(stderr=True, once=True), arguments.stride
    models = [
        with_window(m, arguments.window, stride) for m in _open(arguments.run, arguments, notes)
    ]
    tasks = None
    if wanted := arguments.tasks or arguments.include_path:
        from ivme_train.inference.harness import Tasks

        tasks = Tasks(
            [wanted] if os.path.isdir(wanted) else wanted.split(","), arguments.include_path
        )
    if arguments.data:
        results = score_files(models, _files(arguments, models), notes, stride)
    else:
        results = [{} for _ in models] if tasks else score_validation(models, notes, stride)
    if len({result.get("bytes") for result in results}) > 1:
        notes.warning(
            "The models were scored on different numbers of bytes, so their scores do not quite "
            "compare. For conversations, give them one --window that holds the longest."
        )
    for opened, result in zip(models, results, strict=True):
        result["model"] = opened.name
        result["parameters"] = sum(weight.numel() for weight in opened.model.parameters())
        if tasks:
            with contextlib.redirect_stdout(sys.stderr):  # The harness prints as it goes.
                result["tasks"] = tasks.run(opened, arguments.limit)
    if arguments.json:
        print(json.dumps(results if len(results) > 1 else results[0], indent=2))
    else:
        show_evaluation(results)
    return 0


@using_threads()
def score_command(arguments: Namespace) -> int:
    notes = Terminal(stderr=True)
    (opened,) = _open([arguments.run], arguments, notes)
    opened, files = (
        with_window(opened, arguments.window, arguments.stride),
        _files(arguments, [opened]),
    )
    corpus = Corpus(list_files(files.path or (), "FILE", files, notes), files)
    count = 0
    with contextlib.ExitStack() as stack:
        out, advance = sys.stdout, None
        if arguments.out:
            partial = stack.enter_context(atomic(_new_file(arguments.out, corpus)))
            out = stack.enter_context(partial.open("w", encoding="utf-8", newline="\n"))
            advance = stack.enter_context(notes.task("Scoring"))
        for record in score_documents(opened, corpus, arguments.stride):
            out.write(json.dumps(record) + "\n")
            count += 1
            if advance:
                advance(record["bytes"])
        for finding, times in corpus.findings.items():
            notes.notice(f"{finding}: {times:,} (first: {corpus.examples[finding]}).")
        if not count:
            raise InputError("The files hold no documents. Name files with text in them.")
    if arguments.out:
        notes.notice(f"Wrote {count:,} lines to {arguments.out}")
    return 0


def _new_file(name: str, corpus: Corpus) -> Path:
    path = user_path(name).resolve()
    if path.exists() and not path.is_file():
        raise InputError(f"--out {name} is not a file. Give it the name of a new file.")
    if any(Path(file.name).resolve() == path for file in corpus.listing.files):
        raise InputError(f"--out {name} is one of the files to score. Choose another name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_partials(path.parent, path.name)
    return path


@using_threads()
def export_command(arguments: Namespace) -> int:
    if arguments.dtype and arguments.format != "gguf":
        raise InputError("--dtype is for --format gguf. An hf export is always fp32.")
    terminal, target = Terminal(), user_path(arguments.out)
    trained = open_trained(arguments.run, terminal, step=arguments.step, trust=arguments.trust)
    command = repeating_command(trained.checkpoint.spec)
    dtype = arguments.dtype or "f16"
    for path in export(trained, arguments.format, target, dtype, arguments.force, command):
        terminal.notice(f"Wrote {path}")
    return 0

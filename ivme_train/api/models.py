"""Uses a trained model: loads it, samples from it, scores text with it and exports it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ivme_train.api.overrides import PathName
from ivme_train.config.composer import Composer
from ivme_train.config.data import DataConfig
from ivme_train.data.read.corpus import Corpus
from ivme_train.data.read.listing import list_files
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import absolute_pattern, user_path
from ivme_train.hf.export import export as write_export
from ivme_train.hf.repeat import repeating_command
from ivme_train.inference.chat import Chat
from ivme_train.inference.documents import holds_scores, score_documents
from ivme_train.inference.evaluation import score_files, score_validation
from ivme_train.inference.models import open_model, with_window
from ivme_train.inference.sampling import Sampling, stream_text
from ivme_train.model.protocol import Model
from ivme_train.outputs import check_replaceable, replacing
from ivme_train.reporting.terminal import Terminal
from ivme_train.runs.trained import LanguageModel, Step, Trained, open_trained
from ivme_train.runtime.cores import using_threads


class _Warnings(Listener):
    """Passes our warnings on as Python's, and prints notices to stderr."""

    def notice(self, message: str) -> None:
        print(message, file=sys.stderr)

    def warning(self, message: str) -> None:
        warnings.warn(message, stacklevel=5)


def load(
    run: PathName, device: str = "cpu", step: Step = None, trust: bool = False
) -> tuple[Model, Tokenizer]:
    """Return the model and the tokenizer of a run, or of a sweep's best job.

    `model(ids)` gives logits.

    Args:
        run: The folder of a run, a checkpoint or a sweep.
        device: Where the model goes.
        step: "last", or the step of a kept checkpoint. By default the weights are the best ones.
        trust: Import the class that the run's model._target_ names.
    """
    trained = open_trained(run, _Warnings(), device, step, trust)
    return trained.model, trained.tokenizer.new_backend(trained.tokenizer.prompts_have_markers)


@using_threads()
def generate(
    run: PathName,
    prompt: str = "",
    *,
    on_text: Callable[[str], object] | None = None,
    device: str = "auto",
    step: Step = None,
    trust: bool = False,
    **sampling: Any,
) -> str:
    """Return the prompt and its continuation. `on_text` gets each piece as it is made."""
    settings = Sampling(**sampling)
    (opened,) = _open([run], Terminal(stderr=True), device, step, trust)
    pieces = []
    for piece in itertools.chain(
        [prompt], stream_text(opened.model, opened.tokenizer, prompt, settings)
    ):
        pieces.append(piece)
        if on_text:
            on_text(piece)
    return "".join(pieces)


def open_chat(
    run: PathName,
    system: str | None = None,
    *,
    device: str = "auto",
    step: Step = None,
    trust: bool = False,
    **sampling: Any,
) -> Chat:
    """Return an empty conversation with a chat model."""
    settings = Sampling(**sampling)
    (opened,) = _open([run], Terminal(stderr=True), device, step, trust)
    return Chat(opened, settings, system)


@using_threads()
def evaluate(
    runs: Sequence[PathName],
    data: Sequence[PathName] | None = None,
    *,
    tasks: str | None = None,
    include_path: str | None = None,
    limit: int | None = None,
    window: int | None = None,
    stride: int | None = None,
    device: str = "auto",
    step: Step = None,
    trust: bool = False,
    **reading: str | None,
) -> list[dict[str, Any]]:
    """Score models on files or on benchmark tasks, or else on the first run's held-out text."""
    notes = Terminal(stderr=True, once=True)
    models = [with_window(each, window, stride) for each in _open(runs, notes, device, step, trust)]
    harness = None
    wanted = tasks or include_path
    if wanted:
        from ivme_train.inference.harness import Tasks

        harness = Tasks([wanted] if os.path.isdir(wanted) else wanted.split(","), include_path)
    if data:
        results = score_files(models, _files(data, reading, models), notes, stride)
    elif harness:
        results = [{} for _ in models]
    else:
        results = score_validation(models, notes, stride)
    if len({result.get("bytes") for result in results}) > 1:
        notes.warning(
            "The models were scored on different numbers of bytes, so their scores do not quite "
            "compare."
        )
    _explain_overlap(results[0], notes)
    for opened, result in zip(models, results, strict=True):
        result["model"] = opened.name
        result["parameters"] = sum(weight.numel() for weight in opened.model.parameters())
        if harness:
            with contextlib.redirect_stdout(sys.stderr):  # The harness prints as it goes.
                result["tasks"] = harness.run(opened, limit)
    return results


def _explain_overlap(result: dict[str, Any], notes: Terminal) -> None:
    """Say how much of the text was trained on, and what that means for the scores."""
    overlap = f"{result.get('overlap_bytes', 0):,} bytes"
    if result.get("bytes") == 0:
        notes.warning(
            "There is no score: none of the held-out text is free of overlap with what was "
            "trained on. Add --data FILE with new text."
        )
    elif "clean_bytes" in result:
        rest = f"The score without them is on {result['clean_bytes']:,} bytes."
        notes.warning(
            f"{overlap} of this text were trained on, which flatters the score. "
            + (rest if result["clean_bytes"] else "Nothing else is left to score.")
        )
    elif result.get("overlap_bytes"):
        notes.notice(f"Left out of the score: {overlap} that were trained on, or that repeat.")


@using_threads()
def score(
    run: PathName,
    data: Sequence[PathName],
    out: PathName | None = None,
    *,
    window: int | None = None,
    stride: int | None = None,
    device: str = "auto",
    step: Step = None,
    trust: bool = False,
    **reading: str | None,
) -> None:
    """Write a JSON line with the bits per byte of each document, to `out` or else to stdout."""
    if out:
        check_replaceable(out, holds_scores, "a file of scores")
    notes = Terminal(stderr=True)
    (opened,) = _open([run], notes, device, step, trust)
    opened = with_window(opened, window, stride)
    files = _files(data, reading, [opened])
    corpus = Corpus(list_files(files.path or (), "FILE", files, notes), files)
    if out and user_path(out).resolve() in {Path(f.name).resolve() for f in corpus.listing.files}:
        raise InputError(f"--out {out} is one of the files to score. Choose another name.")
    count = 0
    with contextlib.ExitStack() as stack:
        stream, advance = sys.stdout, None
        if out:
            partial = stack.enter_context(replacing(out, holds_scores, "a file of scores"))
            stream = stack.enter_context(partial.open("w", encoding="utf-8", newline="\n"))
            advance = stack.enter_context(notes.task("Scoring"))
        for record in score_documents(opened, corpus, stride):
            stream.write(json.dumps(record) + "\n")
            count += 1
            if advance:
                advance(record["bytes"])
        for finding, times in corpus.findings.items():
            notes.notice(f"{finding}: {times:,} (first: {corpus.examples[finding]}).")
        if not count:
            raise InputError("The files hold no documents. Name files with text in them.")
    if out:
        notes.notice(f"Wrote {count:,} lines to {out}")


@using_threads()
def export(
    run: PathName,
    out: PathName,
    format: str = "hf",
    *,
    dtype: str | None = None,
    force: bool = False,
    step: Step = None,
    trust: bool = False,
) -> list[Path]:
    """Write a run's model for transformers or for llama.cpp, and return what was written."""
    if dtype and format != "gguf":
        raise InputError("--dtype is for --format gguf. An hf export is always fp32.")
    terminal = Terminal()
    trained = open_trained(run, terminal, step=step, trust=trust)
    command = repeating_command(trained.checkpoint.spec)
    paths = list(write_export(trained, format, user_path(out), dtype or "f16", force, command))
    for path in paths:
        terminal.notice(f"Wrote {path}")
    return paths


def _open(
    names: Sequence[PathName], notes: Listener, device: str, step: Step, trust: bool
) -> list[LanguageModel]:
    """Open runs and Hugging Face models. A step needs at least one run among them."""
    models = [open_model(os.fspath(name), notes, device, step, trust) for name in names]
    if step and not any(isinstance(opened, Trained) for opened in models):
        raise InputError(f"{names[0]} is not a run, so it has no steps. Leave out --step.")
    return models


def _files(
    paths: Sequence[PathName], reading: dict[str, str | None], models: Sequence[LanguageModel]
) -> DataConfig:
    """Return the settings for reading these files, which `reading` may change.

    They are those of the first run among the models, so that every model gets the same bytes.
    """
    run = next((opened for opened in models if isinstance(opened, Trained)), None)
    default = Composer().config([]).data
    changes: dict[str, Any] = {"val_path": None, "max_bytes": None, "format": None, "sources": {}}
    changes |= {key: value for key, value in reading.items() if value}
    if reading.get("text_field"):
        changes["prefer_conversations"] = None
    changes["path"] = tuple(absolute_pattern(os.fspath(path)) for path in paths)
    return dataclasses.replace(run.checkpoint.spec.data if run else default, **changes)

"""Uses a trained model: loads it, samples from it, scores text with it and exports it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tokenizers import Tokenizer

from ivme_train.api.in_memory import Documents, write_documents
from ivme_train.api.overrides import PathName, as_path, as_paths
from ivme_train.config.checks import Count, check
from ivme_train.config.composer import Composer
from ivme_train.config.data import DataConfig, Format
from ivme_train.data.read.conversations import BadConversation, Message, from_turns, is_turns
from ivme_train.data.read.corpus import Corpus
from ivme_train.data.read.listing import list_files
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import absolute_pattern, user_path
from ivme_train.hf.export import export as write_export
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

if TYPE_CHECKING:
    from ivme_train.inference.harness import Tasks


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
    trained = open_trained(as_path(run), _Warnings(), device, step, trust)
    return trained.model, trained.tokenizer.new_backend(trained.tokenizer.prompts_have_markers)


@using_threads()
def generate(
    run: PathName,
    prompt: str | Sequence[Mapping[str, Any]] = "",
    *,
    length: int = Sampling.length,
    temperature: float = Sampling.temperature,
    top_k: int = Sampling.top_k,
    top_p: float = Sampling.top_p,
    min_p: float = Sampling.min_p,
    repetition_penalty: float = Sampling.repetition_penalty,
    seed: int | None = None,
    on_text: Callable[[str], object] | None = None,
    device: str = "auto",
    step: Step = None,
    trust: bool = False,
) -> str:
    """Return a prompt with its continuation, as `ivme-train sample` prints it, or a chat's reply.

    Args:
        run: A run, a checkpoint, a sweep for its best job, or a Hugging Face folder or name.
        prompt: The text to continue. For a chat model it may be a conversation: a list of dicts
            with `role` and `content`, of which the last is the user's.
        length: The most new tokens.
        temperature: Divides the logits. 0 is greedy.
        top_k: Keep this many of the likeliest tokens. 0 keeps all.
        top_p: Keep the likeliest tokens that make up this much probability.
        min_p: Drop the tokens below this share of the likeliest one's probability.
        repetition_penalty: Above 1, it makes the tokens that have occurred less likely.
        seed: Repeats a sample. By default it is random.
        on_text: Is called with each piece of the text as it is made.
        device: Where the model runs.
        step: "last", or the step of a kept checkpoint. By default the weights are the best ones.
        trust: Run the code that a model brings or names.
    """
    sampling = Sampling(length, temperature, top_k, top_p, seed, min_p, repetition_penalty)
    turns = None if isinstance(prompt, str) else _conversation(prompt)
    notes = Terminal(stderr=True)
    (opened,) = _open([run], notes, device, step, trust)
    pieces: Iterable[str]
    if turns:
        pieces = Chat.after(opened, sampling, turns[:-1]).reply(turns[-1]["content"], notes)
    else:
        continuation = stream_text(opened.model, opened.tokenizer, str(prompt), sampling)
        pieces = itertools.chain([str(prompt)], continuation)
    text = ""
    for piece in pieces:
        text += piece
        if on_text:
            on_text(piece)
    return text


def _conversation(prompt: Any) -> list[Message]:
    """Return a prompt that is no string as a checked conversation, which the user has ended."""
    if not (isinstance(prompt, list | tuple) and is_turns(list(prompt))):
        raise InputError("The prompt must be a string, or a list of dicts with role and content.")
    try:
        turns = from_turns(list(prompt))
    except BadConversation as error:
        raise InputError(f"In the prompt, {error}.") from error
    if turns[-1]["role"] != "user":
        raise InputError("The last turn of the prompt must have the role user.")
    return turns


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
    runs: PathName | Sequence[PathName],
    data: PathName | Sequence[PathName] | None = None,
    *,
    texts: Documents | None = None,
    tasks: str | Sequence[str] | None = None,
    include_path: PathName | None = None,
    limit: int | None = None,
    window: int | None = None,
    stride: int | None = None,
    text_field: str | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    format: str | None = None,
    device: str = "auto",
    step: Step = None,
    trust: bool = False,
) -> Any:
    """Score a model, or compare several, and return what `ivme-train eval --json` prints.

    That is a dict for one model, and a list of dicts for a list of models. With no text and no
    tasks, the models are scored on the held-out text of the first run.

    Args:
        runs: A run, a checkpoint, a sweep for its best job, or a Hugging Face folder or name.
        data: The files, folders or globs to score.
        texts: Strings, conversations or a `datasets.Dataset` to score, in place of files.
        tasks: The names of lm-eval tasks, or a folder of them.
        include_path: A folder of local task definitions.
        limit: The most examples of each task.
        window: The tokens that are read at once. By default it is a run's seq_len.
        stride: Start a window every so many tokens. By default windows do not overlap.
        text_field: How to read the files, as in data.text_field. By default it is the run's own.
        encoding: Likewise, as in data.encoding.
        separator: Likewise, as in data.separator.
        format: As in data.format. By default it follows each file's extension.
        device: Where the models run.
        step: "last", or the step of a kept checkpoint. By default the weights are the best ones.
        trust: Run the code that a model brings or names.
    """
    if data is not None and texts is not None:
        raise InputError("texts= takes the place of the files in data=. Give only one.")
    limit = check(Count | None, limit, "limit")
    window = check(Count | None, window, "window")
    stride = check(Count | None, stride, "stride")
    reading = {"text_field": text_field, "encoding": encoding, "separator": separator}
    reading["format"] = check(Format | None, format, "format")
    notes = Terminal(stderr=True, once=True)
    models = _open(as_paths(runs), notes, device, step, trust)
    models = [with_window(each, window, stride) for each in models]
    harness = _harness(tasks, include_path)

    if texts is not None:
        with tempfile.TemporaryDirectory() as folder:
            file = write_documents(texts, Path(folder), "texts")
            files = _files([file], reading | {"encoding": "utf-8"}, models)
            results = score_files(models, files, notes, stride)
    elif data is not None:
        results = score_files(models, _files(as_paths(data), reading, models), notes, stride)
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
    return results[0] if isinstance(runs, str | os.PathLike) else results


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
            f"{overlap} of this text are also in the training text, which flatters the score. "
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
    text_field: str | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    format: str | None = None,
    device: str = "auto",
    step: Step = None,
    trust: bool = False,
) -> None:
    """Write a JSON line with the bits per byte of each document, to `out` or else to stdout.

    The options are those of `evaluate`.
    """
    if out:
        check_replaceable(out, holds_scores, "a file of scores")
    notes = Terminal(stderr=True)
    (opened,) = _open([run], notes, device, step, trust)
    opened = with_window(opened, window, stride)
    reading = {"text_field": text_field, "encoding": encoding, "separator": separator}
    files = _files(data, reading | {"format": format}, [opened])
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
        for note in corpus.listing.notes():
            notes.notice(note)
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
    format: str | None = None,
    *,
    dtype: str | None = None,
    force: bool = False,
    step: Step = None,
    trust: bool = False,
) -> list[Path]:
    """Write a run's model for transformers or for llama.cpp, and return the paths written.

    Args:
        run: The folder of a run, a checkpoint, or a sweep for its best job.
        out: A folder for "hf", or a file for "gguf".
        format: "hf" or "gguf". By default it is "gguf" if `out` ends in .gguf, and else "hf".
        dtype: "f16" or "q8_0", for the matrices of a GGUF. By default it is "f16".
        force: Replace an earlier export. Other files are never replaced.
        step: "last", or the step of a kept checkpoint. By default the weights are the best ones.
        trust: Import the class that the run's model._target_ names.
    """
    out = as_path(out)
    format = format or ("gguf" if out.lower().endswith(".gguf") else "hf")
    check(Literal["hf", "gguf"], format, "format")
    check(Literal["f16", "q8_0"] | None, dtype, "dtype")
    if dtype and format != "gguf":
        raise InputError("--dtype is for --format gguf. An hf export is always fp32.")
    terminal = Terminal()
    trained = open_trained(as_path(run), terminal, step=step, trust=trust)
    paths = list(write_export(trained, format, user_path(out), dtype or "f16", force, terminal))
    for path in paths:
        terminal.notice(f"Wrote {path}")
    return paths


def _harness(tasks: str | Sequence[str] | None, include_path: PathName | None) -> Tasks | None:
    """Return the lm-eval tasks to run, if any. A folder alone stands for all of its tasks."""
    folder = as_path(include_path) if include_path else None
    wanted = tasks or folder
    if not wanted:
        return None
    from ivme_train.inference.harness import Tasks

    names = as_paths(wanted)
    if len(names) == 1 and not os.path.isdir(names[0]):
        names = names[0].split(",")
    return Tasks(names, folder)


def _open(
    names: Sequence[PathName], notes: Listener, device: str, step: Step, trust: bool
) -> list[LanguageModel]:
    """Open runs and Hugging Face models. A step needs at least one run among them."""
    models = [open_model(as_path(name), notes, device, step, trust) for name in names]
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

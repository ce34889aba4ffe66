"""Loss, perplexity and bits per byte of one or more models on the same text.

No score is given on text that a run among the models trained on, unless the user named that text.
Named text is scored whole, and then once more without what overlaps.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ivme_train.config.data import DataConfig
from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.dataset import Dataset, Source
from ivme_train.data.held_out_text import as_held_out_text, has_val_text, overlap_of
from ivme_train.data.prepare import prepare, training_texts
from ivme_train.data.read.conversations import Conversation, is_scored
from ivme_train.data.read.corpus import Piece
from ivme_train.data.read.listing import list_files
from ivme_train.data.split.overlap import HeldOutText, TrainingText, merged
from ivme_train.data.split.record import Span
from ivme_train.data.split.survey import Reading
from ivme_train.data.split.validation import divide, without
from ivme_train.data.texts import Texts
from ivme_train.data.tokenize.chats import write_chats
from ivme_train.data.tokenize.encode import write_tokens
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError, IvmeError
from ivme_train.events import Listener
from ivme_train.inference.models import require_finite
from ivme_train.runs.checkpoint import Inputs
from ivme_train.runs.history import mixture_of
from ivme_train.runs.lineage import lineage
from ivme_train.runs.start import refuse_other_inputs
from ivme_train.runs.trained import LanguageModel, Trained
from ivme_train.training.validation import score_source, validation_record

LARGEST_LOSS = 700  # Above this, the perplexity overflows.
NO_SCORE = dict.fromkeys(["val_loss", "val_bpb", "val_bpb_stderr", "perplexity"])

Scores = dict[str, Any]


class Text(NamedTuple):
    """One source's text to score. It is read again for each model."""

    content: HeldOutText
    is_chat: bool
    is_named: bool  # by the user, and so scored whole
    tokens: tuple[Source, Tokenizer] | None = None  # if it has been tokenized already


def score_files(
    models: Sequence[LanguageModel],
    files: DataConfig,
    listener: Listener,
    stride: int | None = None,
) -> list[Scores]:
    """Score each model on `files.path`. Ready-made tokens are read with the first's tokenizer."""
    if files.format == "tokens":
        config, tokenizer = dataclasses.replace(files, val_path=files.path), models[0].tokenizer
        source = Texts(config, listener).ready_tokens("", tokenizer).split(())
        text = Text(as_held_out_text(source, tokenizer), False, True, (source, tokenizer))
    else:
        listing = list_files(files.path or (), "--data", files, listener)
        reading = Reading(listing, files, "--data", listener)
        for note in reading.notes():
            listener.notice(note)
        for warning in reading.warnings():
            listener.warning(warning)
        survey = reading.survey
        content = HeldOutText(survey.digest, survey.bytes, lambda: reading.pieces(lambda _: None))
        text = Text(content, bool(survey.conversations), is_named=True)
    overlap = overlap_of({"": text.content}, _trained_on(models, listener), listener)
    return _compare(models, {"": text}, overlap, listener, stride)


def score_validation(
    models: Sequence[LanguageModel], listener: Listener, stride: int | None = None
) -> list[Scores]:
    """Score each model on the held-out text of the first run among them."""
    run = next((opened for opened in models if isinstance(opened, Trained)), None)
    if not run:
        raise InputError(
            f"{models[0].name} is not a run, so it has no validation text. Add --data FILE."
        )
    spec = run.folder.spec()
    record = run.folder.held_out(spec.data, listener)
    texts = Texts(spec.data, listener, record, lambda: lineage(spec.init_from, listener))
    data = prepare(
        texts, spec.tokenizer, spec.model.vocab_size, spec.seq_len, listener, run.tokenizer
    )
    # Files may have been added to the run's text, as long as all that it held out is still there.
    if not all(name in texts.split and texts.split[name].recorded for name in data.sources):
        newest = run.folder.newest_checkpoint() or run.checkpoint
        refuse_other_inputs(newest, spec, Inputs.of(data, spec.data))

    held_out = {}
    for name, source in data.sources.items():
        is_named = bool(texts.parts[name].val_path) or (source.scored_whole and not source.passages)
        content = as_held_out_text(source, data.tokenizer)
        held_out[name] = Text(content, source.is_chat, is_named, (source, data.tokenizer))

    # The run's own training text was compared with its held-out text when it was prepared.
    own = {text.identity for text in training_texts(data.sources, texts, data.tokenizer)}
    others = _trained_on([opened for opened in models if opened is not run], listener)
    readable = {name: held_out[name].content for name, s in data.sources.items() if has_val_text(s)}
    overlap = overlap_of(readable, [t for t in others if t.identity not in own], listener)
    for name, source in data.sources.items():
        known = source.overlap if source.scored_whole else None
        overlap[name] = merged([*overlap.get(name, ()), *(known or ())])

    results = _compare(models, held_out, overlap, listener, stride, run, mixture_of(spec, data))
    left_out = sum(own.facts.overlap_bytes for own in data.sources.values() if own.scored)
    return [result | {"overlap_bytes": result["overlap_bytes"] + left_out} for result in results]


def _trained_on(models: Iterable[LanguageModel], listener: Listener) -> list[TrainingText]:
    """Return the training texts of the models that are runs of ours, and of their ancestors."""
    folders = {opened.folder.path for opened in models if isinstance(opened, Trained)}
    runs = {run.name: run for path in sorted(folders) for run in lineage(path, listener)}
    for run in runs.values():
        for warning in run.warnings():
            listener.warning(warning)
    return [text for run in runs.values() for text in run.training]


def _compare(
    models: Sequence[LanguageModel],
    texts: Mapping[str, Text],
    overlap: Mapping[str, list[Span]],
    listener: Listener,
    stride: int | None,
    run: Trained | None = None,
    mixture: Mixture | None = None,
) -> list[Scores]:
    """Score each model without the overlap, and with it too in the texts that the user named."""
    unnamed = {name: [] if texts[name].is_named else spans for name, spans in overlap.items()}
    results = []
    for opened in models:
        score = functools.partial(_score_text, opened, texts, listener=listener, stride=stride)
        result, left_out = score(unnamed, mixture=mixture if opened is run else None)
        if unnamed != overlap:
            clean, left_out = score(overlap)
            result |= {"clean_val_bpb": clean["val_bpb"], "clean_bytes": clean["bytes"]}
        results.append(result | {"overlap_bytes": left_out})
    return results


def _score_text(
    opened: LanguageModel,
    texts: Mapping[str, Text],
    left_out: Mapping[str, list[Span]],
    listener: Listener,
    stride: int | None,
    mixture: Mixture | None = None,
) -> tuple[Scores, int]:
    """Return a model's scores on the texts without these spans, and how many bytes those are."""
    sources, left_out_bytes = {}, 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for number, (name, text) in enumerate(texts.items()):
            folder, spans = Path(scratch, str(number)), left_out[name]
            if text.tokens and text.tokens[1].sha256 == opened.tokenizer.sha256 and not spans:
                sources[name] = text.tokens[0]
                continue
            pieces = without(text.content.read(), spans)
            sources[name] = _tokenize(opened, pieces, text.is_chat, folder, listener)
            if spans:
                left_out_bytes += _scored_bytes(text, spans)
        data = Dataset(opened.tokenizer, sources)
        return score_data(opened, data, listener, mixture, stride), left_out_bytes


def _scored_bytes(text: Text, spans: list[Span]) -> int:
    """Return the bytes of text in the spans. Of conversations, only the replies count."""
    if not text.is_chat:
        return sum(stop - start for start, stop in spans)
    pieces = (piece for piece, is_inside in divide(text.content.read(), spans) if is_inside)
    turns = (turn for piece in pieces for turn in Conversation.from_json(piece.text))
    return sum(len(turn["content"].encode()) for turn in turns if is_scored(turn))


def _tokenize(
    opened: LanguageModel, pieces: Iterable[Piece], is_chat: bool, folder: Path, listener: Listener
) -> Source:
    """Write text as this model's validation tokens into a new folder."""
    tokenizer = opened.tokenizer
    if is_chat and not tokenizer.settings.chat_template:
        raise InputError(
            f"The text has conversations, and {opened.name} has no chat template. "
            "Score it on plain text."
        )
    folder.mkdir()
    with listener.task("Tokenizing"):
        for_val = ((piece, True) for piece in pieces)
        if is_chat:
            source = write_chats(for_val, tokenizer, folder, opened.window)
        else:
            source = write_tokens(for_val, tokenizer.with_settings(is_checked=True), folder)
    for warning in source.warnings:
        listener.warning(warning)
    if source.facts.bytes and not source.facts.val_tokens:
        raise InputError(f"{opened.name} finds no tokens in the text. Give it other text.")
    return source


def score_data(
    opened: LanguageModel,
    data: Dataset,
    listener: Listener,
    mixture: Mixture | None = None,
    stride: int | None = None,
) -> Scores:
    """Score the held-out tokens. Without a stride, this is what validation gives in training."""
    started = time.perf_counter()
    stride = stride or opened.window
    found = {}
    for name, source in data.sources.items():
        if not source.facts.val_tokens:
            continue
        with listener.task(f"Scoring {name or opened.name}", source.facts.val_tokens) as advance:
            found[name] = score_source(
                opened.model, opened.tokenizer, source, opened.window, stride, advance=advance
            )
        require_finite(found[name].nats)
    seconds = time.perf_counter() - started
    facts = data.facts
    sizes = {
        "tokens": facts.val_tokens,
        "bytes": facts.val_bytes,
        "window": opened.window,
        "stride": stride,
    }
    if not found:
        return NO_SCORE | sizes | {"bytes_per_s": 0, "tokens_per_s": 0}
    steps = opened.checkpoint.step if isinstance(opened, Trained) else 0
    overall = validation_record(found, mixture, steps)
    del overall["val_blocks"]
    if overall["val_loss"] > LARGEST_LOSS:
        raise IvmeError("The model's loss is enormous: its run has diverged.")
    return overall | {
        "perplexity": math.exp(overall["val_loss"]),
        **sizes,
        "bytes_per_s": facts.val_bytes / seconds,
        "tokens_per_s": facts.val_tokens / seconds,
    }

"""Loss, perplexity and bits per byte of one or more models on the same text."""

from __future__ import annotations

import dataclasses
import functools
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ivme_train.config.data import DataConfig, TokenizerConfig
from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.dataset import Dataset, Source
from ivme_train.data.prepare import prepare
from ivme_train.data.read.corpus import Piece
from ivme_train.data.read.listing import list_files
from ivme_train.data.split.survey import Reading
from ivme_train.data.texts import Texts
from ivme_train.data.tokenize.chats import write_chats
from ivme_train.data.tokenize.encode import write_tokens
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError, IvmeError
from ivme_train.events import Listener
from ivme_train.inference.models import require_finite
from ivme_train.runs.checkpoint import Inputs
from ivme_train.runs.history import mixture_of
from ivme_train.runs.start import refuse_other_inputs
from ivme_train.runs.trained import LanguageModel, Trained
from ivme_train.training.validation import score_source, validation_record

LARGEST_LOSS = 700  # Above this, the perplexity overflows.

Scores = dict[str, Any]
Text = Callable[[], Iterable[Piece]]  # It is read again for each model.


def score_files(
    models: Sequence[LanguageModel],
    files: DataConfig,
    listener: Listener,
    stride: int | None = None,
) -> list[Scores]:
    """Score each model on `files.path`. Ready-made tokens are read with the first's tokenizer."""
    if files.format == "tokens":
        texts = Texts(dataclasses.replace(files, val_path=files.path), listener)
        first = models[0]
        vocab_size = first.model.config.vocab_size
        unused = TokenizerConfig(None, 1)  # No tokenizer is trained, since one is given.
        data = prepare(texts, unused, vocab_size, first.window, listener, first.tokenizer)
        return _score_prepared(models, data, texts, listener, stride)
    listing = list_files(files.path or (), "--data", files, listener)
    reading = Reading(listing, files, "--data", listener)
    for note in reading.notes():
        listener.notice(note)
    for warning in reading.warnings():
        listener.warning(warning)
    text = {"": (lambda: reading.pieces(lambda _: None), bool(reading.survey.conversations))}
    return [_score_text(opened, text, listener, stride) for opened in models]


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
    texts = Texts(spec.data, listener, run.folder.held_out(spec.data, listener))
    data = prepare(
        texts, spec.tokenizer, spec.model.vocab_size, spec.seq_len, listener, run.tokenizer
    )
    refuse_other_inputs(run.checkpoint, spec, Inputs.of(data, spec.data))
    return _score_prepared(models, data, texts, listener, stride, run)


def _score_prepared(
    models: Sequence[LanguageModel],
    data: Dataset,
    texts: Texts,
    listener: Listener,
    stride: int | None,
    run: Trained | None = None,
) -> list[Scores]:
    """Score each model on the held-out part of `data`, tokenized again if its tokenizer differs."""

    @functools.cache
    def held_out(name: str) -> list[Piece]:
        if name in texts.split:
            with listener.task("Reading the validation text") as advance:
                return [piece for piece, for_val in texts.split[name].pieces(advance) if for_val]
        if data.sources[name].is_chat:
            raise InputError(
                "Prepared conversations suit only their own tokenizer. Add --data FILE."
            )
        return list(_decoded(data.sources[name], data.tokenizer))

    text = {n: (functools.partial(held_out, n), s.is_chat) for n, s in data.sources.items()}
    mixture = mixture_of(run.folder.spec(), data) if run else None
    return [
        score_data(opened, data, listener, mixture if opened is run else None, stride)
        if opened.tokenizer.sha256 == data.tokenizer.sha256 or opened is (run or models[0])
        else _score_text(opened, text, listener, stride)
        for opened in models
    ]


def _decoded(source: Source, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Yield the held-out text of a source that came as tokens."""
    tokens = source.tokens("val")[:]
    for document in np.split(tokens, np.flatnonzero(tokens == tokenizer.end_id) + 1):
        ids, is_whole = document.tolist(), tokenizer.end_id in document
        if ids[: len(tokenizer.begin_ids)] == tokenizer.begin_ids:
            ids = ids[len(tokenizer.begin_ids) :]
        if ids:
            text = tokenizer.backend.decode(
                ids[:-1] if is_whole else ids, skip_special_tokens=False
            )
            yield Piece(text, is_whole)


def _score_text(
    opened: LanguageModel,
    text: Mapping[str, tuple[Text, bool]],
    listener: Listener,
    stride: int | None,
) -> Scores:
    """Tokenize text for this model and score it.

    `text` has each source's pieces, and whether they are conversations.
    """
    tokenizer = opened.tokenizer
    sources = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for number, (name, (read, is_chat)) in enumerate(text.items()):
            if is_chat and not tokenizer.settings.chat_template:
                raise InputError(
                    f"The text has conversations, and {opened.name} has no chat template. "
                    "Score it on plain text."
                )
            folder = Path(scratch, str(number))
            folder.mkdir()
            with listener.task("Tokenizing"):
                pieces = ((piece, True) for piece in read())
                source = (
                    write_chats(pieces, tokenizer, folder, opened.window, trains=False)
                    if is_chat
                    else write_tokens(pieces, tokenizer.with_settings(is_checked=True), folder)
                )
            for warning in source.warnings:
                listener.warning(warning)
            if not source.facts.val_tokens:
                raise InputError(f"{opened.name} finds no tokens in the text. Give it other text.")
            sources[name] = source
        return score_data(opened, Dataset(tokenizer, sources), listener, stride=stride)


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
        with listener.task(f"Scoring {name or opened.name}", source.facts.val_tokens) as advance:
            found[name] = score_source(
                opened.model, opened.tokenizer, source, opened.window, stride, advance=advance
            )
        require_finite(found[name].nats)
    seconds = time.perf_counter() - started
    facts = data.facts
    steps = opened.checkpoint.step if isinstance(opened, Trained) else 0
    overall = validation_record(found, mixture, steps)
    del overall["val_blocks"]
    if overall["val_loss"] > LARGEST_LOSS:
        raise IvmeError("The model's loss is enormous: its run has diverged.")
    return overall | {
        "perplexity": math.exp(overall["val_loss"]),
        "tokens": facts.val_tokens,
        "bytes": facts.val_bytes,
        "window": opened.window,
        "stride": stride,
        "bytes_per_s": facts.val_bytes / seconds,
        "tokens_per_s": facts.val_tokens / seconds,
    }

"""Loss, perplexity and bits per byte on any text, scored as validation is."""

from __future__ import annotations

import dataclasses
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.dataset import Dataset, Source
from ivme_train.data.prepare import Texts, prepare
from ivme_train.data.read import listing as sources
from ivme_train.data.read.corpus import Corpus
from ivme_train.data.split.validation import Reading
from ivme_train.data.tokenize.chats import write_chats
from ivme_train.data.tokenize.encode import write_tokens
from ivme_train.errors import InputError, IvmeError
from ivme_train.events import Listener
from ivme_train.model.loss import NextTokenLoss
from ivme_train.runs.checkpoint import Inputs
from ivme_train.runs.history import mixture_of
from ivme_train.runs.start import refuse_other_inputs
from ivme_train.runs.trained import Trained
from ivme_train.runtime.world import World
from ivme_train.training.validation import held_out_batches, scores

BATCH_TOKENS = 4096


def score_text(
    trained: Trained, paths: Sequence[str] | None, reading: dict[str, Any], listener: Listener
) -> dict[str, Any]:
    """Without paths, scores the run's own validation text. `reading` changes data settings."""
    spec, tokenizer = trained.folder.spec(), trained.tokenizer
    sizes = spec.model.vocab_size, spec.seq_len
    if not paths:
        data = prepare(Texts(spec.data, listener), spec.tokenizer, *sizes, listener, tokenizer)
        refuse_other_inputs(trained.checkpoint, spec, Inputs.of(data, spec.data))
        return score_data(trained, data, listener, mixture_of(spec, data))
    named = tuple(map(sources.absolute, paths))
    own: dict[str, Any] = dict.fromkeys(["val_path", "max_bytes", "format"]) | reading
    config = dataclasses.replace(spec.data, **own, path=named, sources={}, version=3)
    if config.format == "tokens":
        texts = Texts(dataclasses.replace(config, val_path=named), listener)
        return score_data(
            trained, prepare(texts, spec.tokenizer, *sizes, listener, tokenizer), listener
        )
    text = Reading(
        Corpus(sources.list_files(named, "--data", config, listener), config), "--data", listener
    )
    if (is_chat := text.survey.conversations) and not tokenizer.settings.chat_template:
        raise InputError("--data has conversations, and this model has no chat template.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        with listener.task("Tokenising", text.survey.bytes) as advance:
            pieces, folder = ((piece, True) for piece in text.pieces(advance)), Path(name)
            facts = (
                write_chats(pieces, tokenizer, folder, spec.seq_len, trains=False)
                if is_chat
                else write_tokens(pieces, tokenizer.with_settings(is_checked=True), folder)
            )
        dtype, _, warnings = map(facts.pop, ("dtype", "notes", "warnings"))
        for note in text.notes():
            listener.notice(note)
        for warning in text.warnings() + warnings:
            listener.warning(warning)
        if not facts["val_tokens"]:
            raise InputError("The tokenizer finds no tokens in --data. Give it other text.")
        return score_data(
            trained, Dataset(tokenizer, {"": Source(folder, dtype, facts, [], [])}), listener
        )


def score_data(
    trained: Trained, data: Dataset, listener: Listener, mixture: Mixture | None = None
) -> dict[str, Any]:
    model, window = trained.model, trained.checkpoint.spec.seq_len
    loss, nats = NextTokenLoss(torch.float32, compiled=False), dict.fromkeys(data.sources, 0.0)
    for name, source in data.sources.items():
        rows = max(1, min(BATCH_TOKENS, len(source.tokens("val"))) // window)
        batches = held_out_batches(
            source, data.tokenizer.end_id, window, rows, World(), model.head.device
        )
        with listener.task(f"Scoring {name}".strip(), len(batches)) as advance:
            for index in range(len(batches)):
                nats[name] += loss.score(model, *batches[index]).item()
                advance(1)
    results, facts = scores(nats, data, mixture, trained.checkpoint.step), data.facts
    if results["val_loss"] is None or results["val_loss"] > 700:  # the perplexity would overflow
        raise IvmeError("The model's loss is enormous or not finite: its run has diverged.")
    sizes = {"tokens": facts["val_tokens"], "bytes": facts["val_bytes"]}
    return results | {"perplexity": math.exp(results["val_loss"])} | sizes

"""Loss, perplexity and bits per byte on any text, scored as validation is."""

from __future__ import annotations

import dataclasses
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ivme_train.data import sources
from ivme_train.data.corpus import Corpus
from ivme_train.data.encode import write_tokens
from ivme_train.data.prepare import prepare
from ivme_train.data.split import Reading
from ivme_train.data.tokenizer import end_id
from ivme_train.data.tokens import Tokens
from ivme_train.errors import InputError, IvmeError
from ivme_train.events import Listener
from ivme_train.model.loss import NextTokenLoss
from ivme_train.runs.checkpoint import Inputs
from ivme_train.runs.start import refuse_other_inputs
from ivme_train.runs.trained import Trained
from ivme_train.training.validation import ScoredWindows, bits_per_byte

BATCH_TOKENS = 4096


def score_text(
    trained: Trained, paths: Sequence[str] | None, reading: dict[str, Any], listener: Listener
) -> dict[str, float]:
    """Without paths, scores the run's own validation text. `reading` changes data settings."""
    spec = trained.folder.spec()
    if not paths:
        tokenizer_json = trained.tokenizer.to_str()
        data = prepare(spec.data, spec.tokenizer, spec.model.vocab_size, listener, tokenizer_json)
        refuse_other_inputs(trained.checkpoint, spec, Inputs(data.facts["fingerprint"]))
        return score_tokens(trained, data.tokens("val"), data.facts["val_bytes"], listener)
    corpus = Corpus(sources.list_files(paths, "--data"), dataclasses.replace(spec.data, **reading))
    text = Reading(corpus, "--data", listener)
    for note in text.skip_notes():
        listener.notice(note)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with listener.task("Tokenising", text.survey.bytes) as advance:
            pieces = ((piece, True) for piece in text.pieces(advance))
            facts = write_tokens(pieces, trained.tokenizer, Path(folder))
        if not facts["val_tokens"]:
            raise InputError("The tokenizer finds no tokens in --data. Give it other text.")
        tokens = Tokens(Path(folder, "val.bin"), facts["dtype"], facts["val_tokens"])
        return score_tokens(trained, tokens, facts["val_bytes"], listener)


def score_tokens(
    trained: Trained, tokens: Tokens, text_bytes: int, listener: Listener
) -> dict[str, float]:
    model, window = trained.model, trained.checkpoint.spec.seq_len
    rows = max(1, min(BATCH_TOKENS, len(tokens)) // window)
    span, end = range(len(tokens)), end_id(trained.tokenizer)
    batches = ScoredWindows(tokens, span, end, window, rows, model.head.device)
    loss, nats = NextTokenLoss(torch.float32, compiled=False), 0.0
    with listener.task("Scoring", len(batches)) as advance:
        for index in range(len(batches)):
            nats += loss.score(model, *batches[index]).item()
            advance(1)
    mean = nats / len(tokens)
    if not mean < 700:  # beyond this, the perplexity overflows
        raise IvmeError(f"The model's loss is {mean:g}: its run has diverged.")
    bpb = bits_per_byte(nats, text_bytes)
    return {
        "val_loss": mean,
        "perplexity": math.exp(mean),
        "val_bpb": bpb,
        "tokens": len(tokens),
        "bytes": text_bytes,
    }

"""The seconds and the memory that recipe=quick's counting takes, for texts of two sizes."""

from __future__ import annotations

import multiprocessing
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np

from benchmarks.common import Row, configured, peak_megabytes, seconds
from benchmarks.peer import data_of
from ivme_train.config.run import RunSpec
from ivme_train.launching.launch import first_weights
from ivme_train.model.build import new_model
from ivme_train.runtime.compiler import eager
from ivme_train.runtime.devices import applied
from ivme_train.training.losses.objective import choose_objective


def counting_seconds(spec: RunSpec) -> float:
    """For the first weights and for the soft targets."""
    if not (spec.counts.init or spec.counts.neighbors):
        return 0.0
    data = data_of(spec)
    with applied(spec) as device:
        model = new_model(spec.model, spec.seed).to(device)
        return seconds(
            lambda: (first_weights(spec, data), choose_objective(spec, model, data, eager)),
            spec.device,
        )


def measure(arguments: Namespace) -> list[Row]:
    """The given text's tokens are repeated up to each size, so nothing is tokenized again."""
    data, rows = data_of(configured("recipe=quick", *arguments.overrides)), []
    tokens = data.sources[""].tokens("train")[:]
    for megabytes in [arguments.size] if arguments.size else [20, 200]:
        count = round(megabytes * 1e6 * data.facts.val_tokens / data.facts.val_bytes)
        with tempfile.TemporaryDirectory() as folder:
            np.save(f"{folder}/tokens.npy", np.resize(tokens, count))
            Path(folder, "tokenizer.json").write_text(data.tokenizer.json, encoding="utf-8")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rows.append({"megabytes": megabytes} | pool.apply(_row, [folder]))
    return rows


def _row(folder: str) -> Row:
    text = [f"data.path={folder}/tokens.npy", f"tokenizer.name={folder}/tokenizer.json"]
    spec = configured("recipe=quick", "data.format=tokens", *text)
    tokens, before = data_of(spec).facts.train_tokens, peak_megabytes(spec.device)
    took = counting_seconds(spec)
    return {"tokens": tokens, "seconds": took, "added_mb": peak_megabytes(spec.device) - before}

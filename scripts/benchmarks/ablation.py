"""recipe=fastest with each part taken back, on equal tokens, and the arithmetic of a step."""

from __future__ import annotations

from argparse import Namespace

from benchmarks.common import Row, configured, trained, without_out
from ivme_train.planning.lengths import step_flops

TAKEN_BACK = {
    "nothing": [],
    "the seed": ["seed=1"],
    "tables": ["model.ngrams=1"],
    "3/4 of the rows": ["model.ngram_rows=16384"],
    "mixing": ["model.mixing=0"],
    "squared ReLU": ["model.activation=swiglu"],
    "untied head": ["model.tie_embeddings=true"],
    "sampled softmax": ["softmax_samples=null"],
}


def measure(arguments: Namespace) -> list[Row]:
    overrides, kept = without_out(arguments.overrides)
    rows = []
    for name, changes in TAKEN_BACK.items():
        settings = ["recipe=fastest", f"steps={arguments.size or 300}", *overrides, *changes]
        flops, score = step_flops(configured(*settings)), trained(settings, kept)["val_bpb"]
        rows.append({"taken back": name, "val_bpb": score, "gflop_a_step": flops / 1e9})
    return rows

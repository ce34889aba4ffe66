"""A recipe with each part taken back, on equal tokens. --models is quick or fastest."""

from __future__ import annotations

from argparse import Namespace

from benchmarks.common import Row, configured, trained, without_out
from ivme_train.planning.cost import step_flops

QUICK = {
    "nothing": [],
    "the seed": ["seed=1"],
    "induction head": ["counts.induction_head=false"],
    "first weights": ["counts.init=false"],
    "soft targets": ["counts.neighbors=0"],
    "context": ["model.context=256", "batch_size=8"],
}
FASTEST = {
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
    recipe, rows = arguments.models or "fastest", []
    for name, changes in (QUICK if recipe == "quick" else FASTEST).items():
        settings = [f"recipe={recipe}", f"steps={arguments.size or 300}", *overrides, *changes]
        flops, score = step_flops(configured(*settings)), trained(settings, kept)["val_bpb"]
        rows.append({"taken back": name, "val_bpb": score, "gflop_a_step": flops / 1e9})
    return rows

"""Replays a whole step, optimizer included, as one CUDA graph.

A small model's kernels are shorter than the time that Python takes to launch them. A graph records
the launches once. It always reads the same memory, so each batch is copied there first.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable

import torch

from ivme_train.training.batch import Batch
from ivme_train.training.metrics import Metrics

Update = Callable[[Batch], Metrics]


def captured(device: torch.device) -> Callable[[Update, Batch, Hashable], Metrics]:
    """Return a function that runs `update` on a batch. Each `variant` of it has its own graph."""
    graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Metrics]] = {}
    pool = torch.cuda.graph_pool_handle()  # the variants never overlap, so they share memory
    static: Batch | None = None

    def run(update: Update, batch: Batch, variant: Hashable) -> Metrics:
        nonlocal static
        if static is None:  # the first step compiles, and makes the optimizers' state
            static = batch.map(lambda tensor: tensor.to(device))
            return update(static)
        for target, source in zip(static.tensors(), batch.tensors(), strict=True):
            target.copy_(source, non_blocking=True)
        if variant not in graphs:
            graph = torch.cuda.CUDAGraph()
            # The loader's thread pins memory meanwhile, which the default mode forbids.
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                graphs[variant] = (graph, update(static))
        graph, metrics = graphs[variant]
        graph.replay()
        return dataclasses.replace(metrics, values=metrics.values.clone())

    return run

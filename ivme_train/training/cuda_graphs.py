"""Replays a whole step, optimizer included, as one CUDA graph.

A small model's kernels are shorter than the time that Python takes to launch them. A graph records
the launches once. It always reads the same memory, so each batch is copied there first.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable

import torch

from ivme_train.events import Listener
from ivme_train.training.batch import Batch
from ivme_train.training.failures import first_line
from ivme_train.training.metrics import Metrics

Update = Callable[[Batch], Metrics]


def has_graphs(device: torch.device) -> bool:
    """Return whether steps on this device can be captured."""
    return device.type == "cuda"


def captured(
    device: torch.device, listener: Listener
) -> Callable[[Update, Batch, Hashable], Metrics]:
    """Return a function that runs `update` on a batch. Each `variant` of it has its own graph.

    If capturing fails, the function warns once and launches every step's kernels from then on.
    """
    graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Metrics]] = {}
    pool = torch.cuda.graph_pool_handle()  # the variants never overlap, so they share memory
    stream = torch.cuda.Stream(device)
    static: Batch | None = None
    has_failed = False

    def warm_up(update: Update, batch: Batch) -> Metrics:
        """Take a real step on the capture stream, so that all that is made at first use exists.

        That is the compiled kernels, the optimizers' state and cuBLAS's workspace for the stream.
        """
        usual = torch.cuda.current_stream(device)
        stream.wait_stream(usual)
        with torch.cuda.stream(stream):
            metrics = update(batch)
        usual.wait_stream(stream)
        return metrics

    def capture(update: Update, batch: Batch) -> tuple[torch.cuda.CUDAGraph, Metrics]:
        """Record a step's kernels. None of them runs, so a failure leaves the weights alone."""
        graph = torch.cuda.CUDAGraph()
        with (
            # A capture that fails does not always put the usual stream back.
            torch.cuda.stream(torch.cuda.current_stream(device)),
            # The loader's thread pins memory meanwhile, which the default mode forbids.
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        ):
            return graph, update(batch)

    def run(update: Update, batch: Batch, variant: Hashable) -> Metrics:
        nonlocal static, has_failed
        if static is None:
            static = batch.map(lambda tensor: tensor.to(device))
            return warm_up(update, static)
        for target, source in zip(static.tensors(), batch.tensors(), strict=True):
            target.copy_(source, non_blocking=True)
        if variant not in graphs and not has_failed:
            try:
                graphs[variant] = capture(update, static)
            except RuntimeError as error:
                has_failed = True
                graphs.clear()  # Launched steps need their memory.
                cause = first_line(error)
                listener.warning(
                    f"Capturing the step as a CUDA graph failed ({cause}). The run goes on without "
                    "one, which is slower."
                )
        if has_failed:
            return update(static)
        graph, metrics = graphs[variant]
        graph.replay()
        return dataclasses.replace(metrics, values=metrics.values.clone())

    return run

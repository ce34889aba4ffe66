"""What the hardware does well, and how to give each CPU core whole pieces of work."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from ivme_train.runtime.launch import default_threads

T = TypeVar("T")
R = TypeVar("R")


@functools.cache
def fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 where the hardware has it, and else fp32, as emulated bf16 is far slower."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


@functools.cache
def _settle_kernels() -> None:
    """Call some functions once from this thread alone, so that MKL picks their kernels now.

    If two threads made a function's first call at once, one might get a less exact kernel, and the
    run would not repeat (pytorch#188792).
    """
    for dtype in (torch.float32, torch.float64):
        for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt):
            function(torch.ones(1, dtype=dtype))


@contextlib.contextmanager
def using_threads(count: int | None = None) -> Iterator[None]:
    """Let torch use `count` threads inside, by default one for each core that is available.

    torch's own default ignores a container's quota, and its threads then wait for each other.
    """
    _settle_kernels()
    before = torch.get_num_threads()
    torch.set_num_threads(count or default_threads())
    try:
        yield
    finally:
        torch.set_num_threads(before)


def map_on_cores(function: Callable[[T], R], items: Sequence[T], workers: int) -> list[R]:
    """Run `function` on each item, with torch's threads divided evenly among the workers.

    Small operations are too short to split among threads: the threads mostly wait for each other.
    """
    if workers <= 1:
        return [function(item) for item in items]
    records_gradients = torch.is_grad_enabled()  # a per-thread setting

    def work(item: T) -> R:
        with torch.set_grad_enabled(records_gradients):
            return function(item)

    return list(_pool(workers, torch.get_num_threads()).map(work, items))


@functools.cache
def _pool(workers: int, threads: int) -> ThreadPoolExecutor:
    """Return a pool in which each worker has its share of torch's threads."""
    all_started = threading.Barrier(workers)

    def take_share(_: int) -> None:
        torch.get_num_threads()  # a thread's first use of torch would undo the next line
        torch.set_num_threads(threads // workers)
        all_started.wait()

    pool = ThreadPoolExecutor(workers)
    list(pool.map(take_share, range(workers)))
    torch.set_num_threads(threads)  # the workers also changed the default for new threads
    return pool


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)

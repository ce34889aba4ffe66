"""torch.compile, set up so that a run's kernels never depend on what ran before it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

# Takes a function, and returns one that computes the same.
Compile = Callable[..., Callable[..., Any]]


def eager(function: Callable[..., Any], fullgraph: bool = True) -> Callable[..., Any]:
    """Return the function as it is. This is the `Compile` of a run that does not compile."""
    return function


@functools.lru_cache(maxsize=1)
def compiler_for(shapes: Hashable, threads: int) -> Compile:
    """Return a `Compile` for a run. Runs of the same `shapes` share their kernels.

    Any other run starts with a clean compiler.
    """
    torch.compiler.reset()

    def compile(function: Callable[..., Any], fullgraph: bool = True) -> Callable[..., Any]:
        # Naming the threads keeps the disk cache from serving kernels made for another count.
        options: dict[str, Any] = {"cpp.threads": threads}
        compiled = torch.compile(function, dynamic=False, fullgraph=fullgraph, options=options)

        def run(*arguments: Any, **named: Any) -> Any:
            with (
                # Frozen groups and a short last micro-batch each need variants of the block.
                torch._dynamo.config.patch(recompile_limit=64),
                # Without this, blocked attention is traced again at every start.
                torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=True),
            ):
                return compiled(*arguments, **named)

        return run

    return compile

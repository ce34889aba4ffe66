"""torch.compile for a GPU, set up so that a run's kernels never depend on what ran before it."""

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
def compiler_for(shapes: Hashable) -> Compile:
    """Return a `Compile` for a run. Runs of the same `shapes` share their kernels.

    Any other run starts with a clean compiler.
    """
    torch.compiler.reset()

    def compile(function: Callable[..., Any], fullgraph: bool = True) -> Callable[..., Any]:
        compiled = torch.compile(function, dynamic=False, fullgraph=fullgraph)

        def run(*arguments: Any, **named: Any) -> Any:
            with (
                # Frozen groups and a short last micro-batch each need variants of the block.
                torch._dynamo.config.patch(recompile_limit=64),
                # Compile the backward pass now too, so that it cannot fail once ranks have begun
                # to sum their gradients.
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            ):
                return compiled(*arguments, **named)

        return run

    return compile

"""Turns the failures that a user can fix into advice."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch

from ivme_train.config.run import RunSpec
from ivme_train.data.tokenize.token_files import DamagedCache
from ivme_train.errors import IvmeError
from ivme_train.runs.folder import RunFolder
from ivme_train.runtime.launch import process_count
from ivme_train.training.replicas import divide_batch


def is_compiler_error(error: Exception) -> bool:
    """Return whether torch.compile raised this error."""
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, which for torch's errors is the cause."""
    return str(error).strip().partition("\n")[0]


def _way_back(folder: RunFolder) -> str:
    """Return the sentences that say how to go on with the run."""
    steps = folder.checkpoint_steps()
    intact = f"The checkpoint of step {steps[0]:,} is intact. " if steps else ""
    again = folder.resume_command if folder.exists() else "the same command"
    return f"{intact}Continue with: {again}"


def explained(error: Exception, folder: RunFolder, training: RunSpec | None = None) -> Exception:
    """Return an error that gives advice if this is one that a user can fix, and else this one.

    `training` is the spec of the run, once its steps have begun.
    """
    text = str(error).lower()
    if isinstance(error, OSError):
        return IvmeError(
            f"Cannot use {error.filename or folder.path}: {error.strerror or error}. Check the "
            f"disk space and the permissions. {_way_back(folder)}"
        )
    if isinstance(error, DamagedCache):
        return IvmeError(f"{error} {_way_back(folder)}")
    if isinstance(error, MemoryError) or any(
        sign in text for sign in ("out of memory", "allocate memory", "bad_alloc")
    ):
        if not training:
            return IvmeError("Out of memory for the weights. Free some, or use a smaller model.")
        processes = process_count()
        sequences = math.ceil(training.batch_size / processes)
        replicas, rows = divide_batch(training, sequences, processes)
        if replicas * rows == 1:
            return IvmeError(
                "Out of memory even at micro_batch_size=1. Lower seq_len or the model's size."
            )
        return IvmeError(
            f"Out of memory. {_way_back(folder)} micro_batch_size={replicas * rows // 2}"
        )
    if isinstance(error, IvmeError):
        return error
    if isinstance(error, torch.distributed.DistError) or "gloo" in text:
        return IvmeError(f"Lost contact with another process. {_way_back(folder)}")
    return error


@contextlib.contextmanager
def explaining(folder: RunFolder) -> Iterator[None]:
    """Raise the failures of the code inside as `explained` words them."""
    try:
        yield
    except (OSError, RuntimeError, MemoryError) as error:
        raise explained(error, folder) from error.__cause__

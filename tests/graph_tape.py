"""Stands in for CUDA graphs on the simulated device, with a tape of one step's operators.

As in a real capture, the operators keep the very tensors and numbers that they had, nothing is
computed, and reading from the device or copying to it is an error. A replay runs none of the step's
Python. Import this only in a process that may register the simulated device.
"""

import contextlib
from unittest import mock

import torch
from benchmarks.simulated_device import counts, observers
from torch.utils._pytree import tree_leaves


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def memory_of(tensor):
    return tensor.untyped_storage().data_ptr()


class Tape:
    replays = 0

    def __init__(self):
        self.calls = []  # each an operator, its arguments and the tensors that it made
        self.overwritten = []  # each a tensor and its earlier value

    def record(self, op, args, kwargs):
        names = [argument.name for argument in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        for argument in op._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(t, t.clone()) for t in tensors_in(given.get(argument.name))]
        inputs = set(map(memory_of, tensors_in(given)))

        def note(result):
            made = [None if memory_of(t) in inputs else t for t in tensors_in(result)]
            self.calls.append((op, args, kwargs, made))

        return note

    @torch.no_grad()
    def undo(self):
        for tensor, value in reversed(self.overwritten):
            tensor.copy_(value)
        for *_, made in self.calls:
            for tensor in (tensor for tensor in made if tensor is not None):
                tensor.fill_(torch.nan if tensor.is_floating_point() else 0)

    @torch.no_grad()
    def replay(self):
        Tape.replays += 1
        for op, args, kwargs, made in self.calls:
            for target, value in zip(made, tensors_in(op(*args, **kwargs)), strict=True):
                if target is not None:
                    target.copy_(value)


@contextlib.contextmanager
def taped_graphs():
    """Inside, the trainer captures its steps on tapes."""
    usual, in_use = mock.Mock(), []

    @contextlib.contextmanager
    def on_stream(stream):
        in_use.append(stream)
        yield

    @contextlib.contextmanager
    def capture(tape, pool, stream, capture_error_mode):
        assert stream is not usual and stream in in_use, "no step has warmed the stream up"
        before = (counts.reads, counts.copies)
        observers.append(tape.record)
        try:
            yield
        finally:
            observers.pop()
            tape.undo()
        if (counts.reads, counts.copies) != before:
            raise RuntimeError("operation not permitted when stream is capturing")

    Tape.replays = 0
    with (
        mock.patch("ivme_train.training.cuda_graphs.has_graphs", lambda device: True),
        mock.patch.multiple(
            torch.cuda,
            CUDAGraph=Tape,
            graph=capture,
            graph_pool_handle=object,
            Stream=lambda device: mock.Mock(),
            current_stream=lambda device: usual,
            stream=on_stream,
        ),
    ):
        yield

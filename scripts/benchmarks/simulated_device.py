"""A device that is not the CPU, for a machine that has none.

It is a PrivateUse1 back end written in Python. Each of its tensors wraps a CPU tensor, so it
computes real values. As on a GPU, mixing it with the host's tensors is an error. It counts the
operations that would each be a kernel launch, the reads that would wait, and the shapes.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from ivme_train.planning import this_machine
from ivme_train.runtime import devices
from ivme_train.runtime.machine import described_machine

_setup_privateuseone_for_python_backend("simulated")  # for the rest of the process
DEVICE, aten = torch.device("simulated:0"), torch.ops.aten
COPIES = (aten._to_copy, aten.copy_, aten._copy_from)
# These give the host a value, or have a result whose shape the host must wait for.
READS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2)


@dataclass
class Counts:
    launches: int = 0
    reads: int = 0
    copies: int = 0  # from the host, which a CUDA graph cannot hold
    shapes: set[Any] = field(default_factory=set)


counts = Counts()
# Each is called before an operation on the device, and returns what to call with its result.
observers: list[Callable[[Any, Any, dict[str, Any]], Callable[[Any], None]]] = []


class DeviceTensor(Tensor):
    host: Tensor

    @staticmethod
    def __new__(cls, host: Tensor) -> Any:
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        wrapper: Any = Tensor._make_wrapper_subclass  # type: ignore[attr-defined]
        tensor = wrapper(cls, host.shape, **layout, dtype=host.dtype, device=DEVICE)
        tensor.host = host
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run(op, args, kwargs or {})

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Any) -> None:
        self.host = other.host

    def tolist(self) -> Any:
        return self.cpu().tolist()


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    on_device = {id(t.host): t for t in tensors if isinstance(t, DeviceTensor)}
    target = kwargs.get("device")
    if not on_device and (target is None or target.type != DEVICE.type):
        return op(*args, **kwargs)
    on_host = [t for t in tensors if not isinstance(t, DeviceTensor)]
    if op.overloadpacket not in COPIES and any(t.ndim for t in on_host):
        raise RuntimeError(f"{op} has a tensor that was left on the host")
    if op.overloadpacket is aten.copy_:
        target = args[0].device
    leaves_device = target is not None and target.type != DEVICE.type
    if leaves_device or op.overloadpacket in READS:
        counts.reads += 1
    elif on_host and op.overloadpacket in COPIES:
        counts.copies += 1
    elif not op.is_view and "empty" not in op.__name__:
        counts.launches += 1
        counts.shapes.add((op, *(t.shape for t in tensors)))

    def unwrapped(value: Any) -> Any:
        if isinstance(value, DeviceTensor):
            return value.host
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def wrapped(value: Any) -> Any:
        if not isinstance(value, Tensor) or leaves_device:
            return value
        is_in_place = id(value) in on_device and op._schema.is_mutable
        return on_device[id(value)] if is_in_place else DeviceTensor(value)

    args, kwargs = tree_map(unwrapped, (args, kwargs))
    waiting = [observe(op, args, kwargs) for observe in observers]
    result = op(*args, **kwargs)
    for tell in waiting:
        tell(result)
    return tree_map(wrapped, result)


class _Factories(TorchDispatchMode):
    """Operations without a tensor argument, such as arange, reach no subclass."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(op, args, kwargs or {})


# torch.tensor turns Python's dispatch off, and needs these three of the back end itself.
_kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
_kernels.impl(
    "empty_strided",
    lambda size, stride, dtype=None, **_: DeviceTensor(
        torch.empty_strided(size, stride, dtype=dtype)
    ),
)
_kernels.impl(
    "empty.memory_format",
    lambda size, dtype=None, **_: DeviceTensor(torch.empty(size, dtype=dtype)),
)


def _copy_from(source: Tensor, target: DeviceTensor, non_blocking: bool = False) -> Tensor:
    counts.copies += 1
    target.host.copy_(source)
    return target


_kernels.impl("_copy_from", _copy_from)


@contextlib.contextmanager
def simulated_gpu() -> Iterator[Counts]:
    """Inside, runs are planned for an H100 and computed on the simulated device, in eager mode."""

    def machine(config: Any, *_: Any) -> Any:
        precision: Any = "fp32" if config.precision == "auto" else config.precision
        return dataclasses.replace(described_machine("h100"), precision=precision, compile=False)

    with (
        mock.patch.object(this_machine, "this_machine", machine),
        mock.patch.object(devices, "choose_device", lambda name: DEVICE),
        mock.patch.object(devices, "hardware_name", lambda device: "simulated"),
        _Factories(),
    ):
        yield counts

"""Builds and calls the kernels in cpp/, which is what `compile` means on a CPU.

They use none of torch's headers, so they build in a few seconds, once for each machine.
"""

from __future__ import annotations

import array
import ctypes
import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor

from ivme_train.cache import cache_path
from ivme_train.files import atomic, file_sha256

SOURCES = Path(__file__).with_name("cpp")
HAS_THREADS = sys.platform == "linux"  # where torch and the compiler have the same OpenMP

# A list of tensors is passed as an array of their addresses, and an `array` by its own address.
Argument = Tensor | list[Tensor | None] | array.array | float | None  # type: ignore[type-arg]


def call(name: str, dtype: torch.dtype, *arguments: Argument) -> int:
    """Run a kernel on this thread's share of the cores. Tensors are passed by their address."""
    kernel = getattr(library(dtype), name)
    result: int = kernel(torch.get_num_threads(), *map(_for_c, arguments))
    return result


def _for_c(argument: Argument) -> object:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    if isinstance(argument, list):
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in argument]
        return (ctypes.c_void_p * len(addresses))(*addresses)
    if isinstance(argument, array.array):
        return ctypes.c_void_p(argument.buffer_info()[0])
    return None if argument is None else ctypes.c_int64(argument)


@functools.cache
def library(dtype: torch.dtype) -> ctypes.CDLL:
    """Return the kernels for one precision. Raise OSError if they cannot be built."""
    command = [os.environ.get("CXX", "c++"), *_flags(dtype)]
    # The machines of a cluster may share the cache, but not their instructions.
    processor = repr(torch.cpu.get_capabilities())
    code = [file_sha256(file) for file in sorted(SOURCES.iterdir())]
    path = cache_path("kernels", code, command, processor)
    if not path.exists():
        with atomic(path) as partial:
            build = [*command, str(SOURCES / "kernels.cpp"), "-o", str(partial)]
            result = subprocess.run(build, capture_output=True, stdin=subprocess.DEVNULL)
            if result.returncode:
                raise OSError(result.stderr.decode(errors="replace"))
    return ctypes.CDLL(str(path))


def _flags(dtype: torch.dtype) -> list[str]:
    flags = ["-std=c++17", "-shared", "-fPIC", "-O2", "-march=native"]
    # These let loops with a square root or a condition be vectorised, and still keep NaNs.
    flags += ["-fno-math-errno", "-fno-trapping-math"]
    flags += ["-fopenmp" if HAS_THREADS else "-fopenmp-simd"]
    if platform.machine() == "x86_64":
        flags += ["-mprefer-vector-width=512"]
    return [*flags, f"-DBFLOAT16={int(dtype == torch.bfloat16)}"]

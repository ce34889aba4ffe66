"""Builds and calls kernels.cpp, which is what `compile` means on a CPU.

The kernels use none of torch's headers, so they build in about two seconds, once for each machine.
"""

from __future__ import annotations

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

SOURCE = Path(__file__).with_suffix(".cpp")
DTYPES = (torch.float32, torch.bfloat16)
GROUP_ROWS = 64  # A weight's gradient is summed over this many rows at a time.


def call(name: str, dtype: torch.dtype, *arguments: Tensor | float | None) -> None:
    """Run a kernel on this thread's share of the cores. Tensors are passed by their address."""
    getattr(library(dtype), name)(torch.get_num_threads(), *map(_for_c, arguments))


def _for_c(argument: Tensor | float | None) -> object:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return None if argument is None else ctypes.c_int64(argument)


@functools.cache
def library(dtype: torch.dtype) -> ctypes.CDLL:
    """Return the kernels for one precision. Raise OSError if they cannot be built."""
    command = [os.environ.get("CXX", "c++"), *_flags(dtype)]
    # The machines of a cluster may share the cache, but not their instructions.
    processor = repr(torch.cpu.get_capabilities())
    path = cache_path("kernels", file_sha256(SOURCE), command, processor)
    if not path.exists():
        with atomic(path) as partial:
            build = [*command, str(SOURCE), "-o", str(partial)]
            result = subprocess.run(build, capture_output=True, stdin=subprocess.DEVNULL)
            if result.returncode:
                raise OSError(result.stderr.decode(errors="replace"))
    return ctypes.CDLL(str(path))


def _flags(dtype: torch.dtype) -> list[str]:
    flags = ["-std=c++17", "-shared", "-fPIC", "-O3", "-march=native"]
    # These let loops with a square root or a condition be vectorised, and still keep NaNs.
    flags += ["-fno-math-errno", "-fno-trapping-math"]
    flags += ["-fopenmp" if sys.platform == "linux" else "-fopenmp-simd"]
    if platform.machine() == "x86_64":
        flags += ["-mprefer-vector-width=512"]
    return [*flags, f"-DBFLOAT16={int(dtype == torch.bfloat16)}", f"-DGROUP={GROUP_ROWS}"]

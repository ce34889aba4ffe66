"""Settles `auto` for device, precision, compiler and threads, and sets the process up."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ivme_train.config.run import Config, Device, Precision, RunSpec
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.runtime import kernels
from ivme_train.runtime.cores import fastest_dtype, using_threads
from ivme_train.runtime.launch import (
    available_cores,
    default_threads,
    local_process_count,
    process_count,
)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# With a larger inner dimension, MPS can get a matrix product wrong (pytorch#195163).
MPS_LONGEST_SUM = 32_766
LARGEST_KEPT_BYTES = 2**25  # glibc returns a larger tensor to the system as soon as it is freed


@dataclass(frozen=True)
class Runtime:
    """The settings that depend on the machine, with none left at `auto`."""

    device: Device
    precision: Precision
    compile: bool
    threads: int


def own_gpu() -> int | None:
    """Return the index of this rank's GPU. Asking about any other would take memory there."""
    if process_count() == 1:
        return None  # the current one
    return int(os.environ.get("LOCAL_RANK", 0)) % max(1, int(torch.cuda.device_count()))


@functools.cache
def gpu_problem() -> str | None:
    """Return why torch cannot use this machine's NVIDIA GPU, and the fix. None if it can."""
    older = "install a torch built for an older CUDA, such as 12.6 (pytorch.org/get-started)."
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability(own_gpu())
        architectures = " ".join(torch.cuda.get_arch_list())  # such as sm_75 and compute_120
        built_for = [int(number) for number in re.findall(r"_(\d+)", architectures)]
        if torch.version.cuda and 10 * major + minor < min(built_for, default=0):
            return f"This torch has no code for GPUs of compute capability {major}.{minor}: {older}"
        if torch.version.cuda and major > max(built_for, default=999) // 10:
            return (
                f"This torch is too old for GPUs of compute capability {major}.{minor}: install "
                "one built for CUDA 12.8 or newer (pytorch.org/get-started)."
            )
    elif os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        gpu = _nvidia_gpu()
        if not gpu:
            return None
        if not torch.version.cuda:
            return f"This torch was built without CUDA. For the {gpu}, install a CUDA build."
        needs = f"This torch needs CUDA {torch.version.cuda}, and cannot use the {gpu}."
        if re.search(r"RTX 50[5-9]0|Blackwell|B[123]00", gpu):  # which need CUDA 12.8 or newer
            return f"{needs} Update the driver."
        return f"{needs} Update the driver, or {older}"
    return None


def _nvidia_gpu() -> str | None:
    """Return the first GPU and its driver as nvidia-smi names them, if there is one."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(query, capture_output=True, check=True, text=True, timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return lines.partition("\n")[0].replace(", ", " with driver ")


def available_devices() -> list[str]:
    """Return the kinds of device that this process can train on, best first."""
    mps = torch.backends.mps.is_available() and process_count() == 1
    usable = {"cuda": torch.cuda.is_available() and not gpu_problem(), "mps": mps, "cpu": True}
    return [name for name, is_usable in usable.items() if is_usable]


def choose_device(name: str) -> torch.device:
    """Return the device of that name, or the best one for "auto". Refuse one that is not here."""
    devices = available_devices()
    if name not in ("auto", *devices):
        problem = gpu_problem() if name == "cuda" else None
        raise InputError(
            f"device={name} is not available here. {problem or f'Use device={devices[0]}.'}"
        )
    device = torch.device(devices[0] if name == "auto" else name)
    if device.type == "cuda" and process_count() > 1:
        if local_process_count() > torch.cuda.device_count():
            raise InputError("There are more processes than GPUs here. Lower --nproc-per-node.")
        torch.cuda.set_device(own_gpu())
    return device


@functools.cache
def missing_compiler(device: str) -> str | None:
    """Return what compiling lacks on this device, or None if it can work."""
    if device == "cpu":
        try:
            kernels.library(fastest_dtype(torch.device("cpu")))
        except OSError:
            return "GCC or Clang that builds the kernels"
        return None
    if device == "mps":
        return "compile support on MPS"
    if not importlib.util.find_spec("triton"):
        return "Triton"
    if torch.cuda.get_device_capability() < (7, 0):
        return "Triton for a GPU this old"
    default = "cl" if sys.platform == "win32" else "g++"
    try:
        compiler = os.environ.get("CXX", default)
        flag = "/help" if Path(compiler).stem.lower() == "cl" else "--version"  # which MSVC lacks
        subprocess.run([compiler, flag], capture_output=True, check=True, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return "C++ compiler"
    return None if Path(sysconfig.get_path("include"), "Python.h").exists() else "Python.h"


def choose_runtime(config: Config, listener: Listener, saved: RunSpec | None = None) -> Runtime:
    """Settle the device, precision, compiler and threads, and warn of choices that are slow.

    What the config leaves open follows the `saved` run, as far as this machine allows.
    """
    if saved and saved.device in available_devices() and config.device in ("auto", saved.device):
        compiled = saved.compile and not missing_compiler(saved.device)
        config = Config.of(
            config,
            device=saved.device,
            precision=saved.precision if config.precision == "auto" else config.precision,
            compile=compiled if config.compile == "auto" else config.compile,
            threads=config.threads or saved.threads,
        )
    cores = available_cores()
    if (config.threads or 1) > cores:
        listener.warning(
            f"threads={config.threads} is more than the cores available, which is slow. "
            f"threads={cores} is faster, and rounds differently."
        )
    device = choose_device(config.device)
    if config.device == "auto" and device.type != "cuda" and gpu_problem():
        listener.warning(f"The run will not use the GPU. {gpu_problem()}")
    native = _native_precision(device)
    is_emulated = device.type == "cpu" if config.precision == "fp16" else native != "bf16"
    if config.precision in ("bf16", "fp16") and is_emulated:
        listener.warning(
            f"This hardware emulates {config.precision}, which is slow. Use precision={native}."
        )
    missing = config.compile and missing_compiler(device.type)
    if missing and config.compile is True:
        raise InputError(
            f"compile=true, but there is no {missing}. Use compile=false, or provide one."
        )
    if missing:
        listener.notice(f"Found no {missing}, so the model runs in eager mode, which is slower.")
    precision = native if config.precision == "auto" else config.precision
    if config.precision == "auto" and native == "fp16" and config.init_from:
        # Weights from a run in bf16 or fp32 can have activations beyond fp16, as Gemma 3's do.
        precision = "fp32"
    chosen: Any = device.type
    return Runtime(
        device=chosen,
        precision=precision,
        compile=bool(config.compile) and not missing,
        threads=config.threads or default_threads(),
    )


def _native_precision(device: torch.device) -> Precision:
    """Return the precision in which the device multiplies fastest."""
    if fastest_dtype(device) == torch.bfloat16:
        return "bf16"
    has_fp16 = device.type == "cuda" and torch.cuda.get_device_capability() >= (7, 0)
    return "fp16" if has_fp16 else "fp32"


@contextlib.contextmanager
def applied(spec: RunSpec) -> Iterator[torch.device]:
    """Set torch up for a run and yield its device. Restore the settings afterwards."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    if spec.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if spec.deterministic != deterministic:
        torch.use_deterministic_algorithms(spec.deterministic)
    keep_freed_memory()
    # The older flag also sets the newer one. The compiler reads both, and they must agree.
    turns_tf32_on = spec.tf32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    if turns_tf32_on:
        torch.backends.cuda.matmul.allow_tf32 = True
    try:
        with using_threads(spec.threads):
            yield choose_device(spec.device)
    finally:
        if turns_tf32_on:
            torch.backends.cuda.matmul.allow_tf32 = False
        if spec.deterministic != deterministic:
            torch.use_deterministic_algorithms(deterministic)


def pinned(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor in memory from which a copy to the device need not wait."""
    if device.type != "cuda":
        return tensor
    with torch.cuda.device(device):  # a new thread would otherwise open GPU 0
        return tensor.pin_memory()


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory, or it would fault each large tensor in again every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # the numbers of malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, LARGEST_KEPT_BYTES)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(top_pad, 2**26)  # or the heaps of other threads are unmapped when empty


def hardware_name(device: str) -> str:
    """Return the maker's name for this GPU or CPU."""
    if device == "cuda":
        return torch.cuda.get_device_name(own_gpu())
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return capabilities.get("cpu_name") or platform.machine()


def describe_hardware(spec: RunSpec, processes: int) -> dict[str, Any]:
    """Return the `hardware` section of a run's summary."""
    name = hardware_name(spec.device)
    choices = {key: getattr(spec, key) for key in ("device", "precision", "compile", "threads")}
    return {"name": name, "system": platform.system(), "processes": processes} | choices


def versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that a run's numbers depend on."""
    packages = ("ivme-train", "torch", "tokenizers", "numpy")
    installed = {name: importlib.metadata.version(name) for name in packages}
    return installed | {"python": platform.python_version()}

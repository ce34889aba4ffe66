"""Measures this host as a `Machine`, for the device and the precision that a run will use."""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from ivme_train.cache import cache_path
from ivme_train.config.model import ModelConfig
from ivme_train.config.run import Config, RunSpec
from ivme_train.events import Listener
from ivme_train.files import read_json, sealed, unsealed, write_json
from ivme_train.model.build import new_model
from ivme_train.model.size import forward_pass
from ivme_train.runtime.cores import map_on_cores, using_threads
from ivme_train.runtime.devices import (
    DTYPES,
    Runtime,
    choose_device,
    choose_runtime,
    hardware_name,
    keep_freed_memory,
)
from ivme_train.runtime.launch import local_process_count, process_count
from ivme_train.runtime.machine import Machine

# The share of the measured rate that a GPU's step or a CPU's products reach. A GPU's is assumed.
UTILISATION = {"cpu": (0.7, 1.0), "cuda": (0.15, 0.4), "mps": (0.15, 0.4)}
STEP_OVERHEAD_MS = {"cpu": 0, "cuda": 1, "mps": 20}
THREAD_SCALING = 0.9  # a CPU's rate grows with this power of its threads

# On a GPU compiling takes up to a minute, which a shorter run does not earn back.
FEWEST_MINUTES_TO_COMPILE = 3

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUP = Path("/proc/self/cgroup")

PROBE_SECONDS = 0.3
WARM_UPS = 2  # the first calls fetch memory from the system, and take up to twice as long
# This model is so narrow that little of its time goes into matrix products.
NARROW_MODEL = ModelConfig(
    layers=2,
    width=32,
    heads=1,
    kv_heads=None,
    ffn=64,
    vocab_size=256,
    context=32,
    rope_theta=10_000,
    norm_eps=1e-5,
    tie_embeddings=True,
    qk_norm=True,
    xsa=False,
    init_std=0.02,
)
NARROW_REPLICAS = 4  # beyond which the probe would measure Python's lock
NARROW_SEQUENCES = 128


def this_machine(config: Config, listener: Listener, saved: RunSpec | None = None) -> Machine:
    """Choose the config's device, precision, compiler and threads, and measure their speed.

    What the config leaves open follows the saved run, as far as this host allows.
    """
    if config.compile == "auto" and not saved and _is_too_short_to_compile(config):
        config = Config.of(config, compile=False)
    runtime = choose_runtime(config, listener, saved)
    machine = Machine(
        name=hardware_name(runtime.device),
        devices=process_count(),
        memory_gb=total_bytes(runtime.device) / 1e9,
        free_memory_gb=available_bytes(runtime.device) / 1e9,
        utilisation=UTILISATION[runtime.device],
        step_overhead_ms=STEP_OVERHEAD_MS[runtime.device],
        tflops=_tflops(runtime),
        **vars(runtime),
    )
    if runtime.device != "cpu":
        return machine
    threads = runtime.threads
    rate = _remembered(lambda: activation_rate(threads), "cpu", f"{threads} threads")
    return dataclasses.replace(machine, activation_gb_per_s=rate / 1e9)


def _is_too_short_to_compile(config: Config) -> bool:
    is_short = config.minutes is not None and config.minutes < FEWEST_MINUTES_TO_COMPILE
    return is_short and choose_device(config.device).type != "cpu"


def total_bytes(device: str) -> int:
    """Return the size of the device's memory, or of the part that this process may use."""
    if device == "cuda":
        return int(torch.cuda.get_device_properties().total_memory)
    installed = psutil.virtual_memory().total + psutil.swap_memory().total
    return int(min([installed, *_cgroup_memory_limits()]))


@functools.cache  # so that the jobs of a sweep agree
def available_bytes(device: str) -> int:
    """Return this process's share of the device's free memory."""
    if device == "cuda":
        return int(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())
    most = torch.mps.recommended_max_memory() if device == "mps" else total_bytes(device)
    return int(min(most, psutil.virtual_memory().available) // local_process_count())


def _cgroup_memory_limits() -> list[int]:
    """Return the limits that a container or Slurm has set on this process. psutil ignores them."""
    lines = OWN_CGROUP.read_text().splitlines() if OWN_CGROUP.is_file() else []
    own = next(
        (Path(line.removeprefix("0::/")) for line in lines if line.startswith("0::/")), Path()
    )
    files = [CGROUPS / group / "memory.max" for group in (own, *own.parents)]
    files.append(CGROUPS / "memory/memory.limit_in_bytes")  # in version 1 of cgroups
    values = [file.read_text().strip() for file in files if file.is_file()]
    return [int(value) for value in values if value.isdecimal()]


def _tflops(runtime: Runtime) -> float:
    device, precision = runtime.device, runtime.precision
    flops = _remembered(lambda: matmul_rate(device, DTYPES[precision]), device, precision)
    return flops * (math.pow(runtime.threads, THREAD_SCALING) if device == "cpu" else 1) / 1e12


def _remembered(measure: Callable[[], float], device: str, setting: str) -> float:
    """Return a rate from the cache, or measure it. It is measured once, so that plans repeat."""
    path = cache_path("probes", hardware_name(device), device, setting)
    known = unsealed(read_json(path))
    if not known:
        known = {"rate": measure()}
        write_json(path, sealed(known))
    return float(known["rate"])


def matmul_rate(device: str, dtype: torch.dtype) -> float:
    """Measure the FLOPs a second of a matrix product, on a GPU or on one core."""
    size = 384 if device == "cpu" else 4096
    matrix = torch.ones(size, size, dtype=dtype, device=device)

    def multiply() -> None:
        torch.mm(matrix, matrix)
        torch.get_device_module(device).synchronize()

    with using_threads(1):
        return 2 * size**3 / min(_times(multiply))  # the time that other programs disturbed least


def activation_rate(threads: int) -> float:
    """Measure the bytes of activations that a CPU takes through both passes in a second, eagerly.

    Norms, gates and sums are bound by memory, so their time does not follow from the FLOPs.
    """
    models = [new_model(NARROW_MODEL, 0) for _ in range(min(threads, NARROW_REPLICAS))]
    ids = torch.zeros(NARROW_SEQUENCES, NARROW_MODEL.context, dtype=torch.int64)

    def step() -> None:
        map_on_cores(lambda model: model.hidden_states(ids).sum().backward(), models, len(models))

    keep_freed_memory()  # as training does
    with using_threads(threads), torch.enable_grad():
        seconds = statistics.median(_times(step))
    return len(models) * ids.numel() * forward_pass(NARROW_MODEL).saved_bytes / seconds


def _times(work: Callable[[], None]) -> list[float]:
    """Return the seconds of at least three calls, after some that are not timed."""
    for _ in range(WARM_UPS):
        work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < PROBE_SECONDS:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return times

"""Measures this host as a `Machine`, for the device and the precision that a run will use."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import psutil
import torch

from ivme_train.config.run import Config, RunSpec
from ivme_train.data.cache import cache_path
from ivme_train.events import Listener
from ivme_train.files import read_json, sealed, unsealed, write_json
from ivme_train.planning.probes import activation_rate, matmul_rate
from ivme_train.runtime.devices import DTYPES, Runtime, choose_device, choose_runtime, hardware_name
from ivme_train.runtime.launch import cgroup_values, local_process_count, process_count
from ivme_train.runtime.machine import Machine

# The share of the measured rate that a GPU's step or a CPU's products reach. A GPU's is assumed.
UTILISATION = {"cpu": (0.7, 1.0), "cuda": (0.15, 0.4), "mps": (0.15, 0.4)}
STEP_OVERHEAD_MS = {"cpu": 0, "cuda": 1, "mps": 20}
# Compiling takes up to a minute, which a shorter run does not earn back.
FEWEST_MINUTES_TO_COMPILE = 3
# recipe=quick gains less by it on a CPU, and is meant to start at once.
QUICK_MINUTES_TO_COMPILE, QUICK_TOKENS_TO_COMPILE = 15, 20_000_000


def this_machine(config: Config, listener: Listener, saved: RunSpec | None = None) -> Machine:
    """What the config leaves open follows the saved run, as far as this host allows."""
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
    rate = _remembered(
        lambda: activation_rate(runtime.threads), "cpu", f"{runtime.threads} threads"
    )
    return dataclasses.replace(machine, activation_gb_per_s=rate / 1e9)


def _is_too_short_to_compile(config: Config) -> bool:
    if not (config.counts.neighbors and choose_device(config.device).type == "cpu"):
        return bool(config.minutes and config.minutes < FEWEST_MINUTES_TO_COMPILE)
    if config.minutes:
        return config.minutes < QUICK_MINUTES_TO_COMPILE
    # The size of an epoch is not known yet, so that length is taken to be short.
    return (config.tokens or (config.steps or 0) * config.step_tokens) < QUICK_TOKENS_TO_COMPILE


def total_bytes(device: str) -> int:
    if device == "cuda":
        return int(torch.cuda.get_device_properties().total_memory)
    files = cgroup_values("memory.max", "memory/memory.limit_in_bytes")
    limits = (int(words[0]) for words in files if words[0].isdecimal())
    return int(min([psutil.virtual_memory().total + psutil.swap_memory().total, *limits]))


@functools.cache  # so that the jobs of a sweep agree
def available_bytes(device: str) -> int:
    if device == "cuda":
        return int(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())
    most = torch.mps.recommended_max_memory() if device == "mps" else total_bytes(device)
    return int(min(most, psutil.virtual_memory().available) // local_process_count())


def _tflops(runtime: Runtime) -> float:
    device, precision = runtime.device, runtime.precision
    flops = _remembered(lambda: matmul_rate(device, DTYPES[precision]), device, precision)
    return flops * (math.pow(runtime.threads, 0.9) if device == "cpu" else 1) / 1e12


def _remembered(measure: Callable[[], float], device: str, setting: str) -> float:
    """A rate is measured once, so that plans repeat."""
    path = cache_path("probes", hardware_name(device), device, setting)
    if not (known := unsealed(read_json(path))):
        write_json(path, sealed(known := {"rate": measure()}))
    return float(known["rate"])

"""How much memory a device has."""

from __future__ import annotations

import functools

import psutil
import torch

from ivme_train.runtime.launch import cgroup_values, local_process_count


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

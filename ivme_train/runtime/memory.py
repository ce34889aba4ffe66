"""How much memory a device has."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil
import torch

CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_bytes(device: str) -> int:
    if device == "cuda":
        return int(torch.cuda.get_device_properties().total_memory)
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for path in CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # there is no container, or no limit
            limits.append(int(Path(path).read_text()))
    return int(min(limits))

"""What torchrun and the system say about this process. Needs no torch."""

from __future__ import annotations

import os
import time

_IMPORTED = time.monotonic()


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def local_process_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def command_started() -> float:
    """When the user's command began, on time.monotonic's scale. That may be torchrun."""
    import psutil

    process = psutil.Process()
    if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
        return _IMPORTED - (process.create_time() - (process.parent() or process).create_time())
    return _IMPORTED


def is_leader() -> bool:
    return process_count() == 1 or os.environ["RANK"] == "0"


def program() -> str:
    """What starts as many processes again."""
    if process_count() == 1:
        return "ivme-train"
    on_one_machine = local_process_count() == process_count()
    flags = f"--nproc-per-node {process_count()}" if on_one_machine else "FLAGS_AS_BEFORE"
    return f"torchrun {flags} -m ivme_train"


def available_cores() -> int:
    """This process's part of the cores that it may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, cores // local_process_count())

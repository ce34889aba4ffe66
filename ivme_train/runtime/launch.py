"""What torchrun and the system say about this process. Needs no torch."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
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


def cgroup_values(*names: str) -> list[list[str]]:
    """The words of each such file, in this process's control group and those above it."""
    own = ""
    with contextlib.suppress(OSError):
        own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    inner = Path("" if ":" in own else own)
    files = (CGROUPS / group / name for group in (inner, *inner.parents) for name in names)
    return [words for file in files if file.is_file() and (words := file.read_text().split())]


def available_cores() -> int:
    """This process's part of the cores that it may run on and a container's quota pays for."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    in_version_1 = [
        word for (word,) in cgroup_values("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    ]
    for quota, *period in [*cgroup_values("cpu.max"), in_version_1[:2] or ["max"]]:
        if quota.isdecimal() and period:
            limits.append(round(int(quota) / int(period[0])))
    return max(1, min(limits) // local_process_count())


def default_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    is_torchruns = asked == "1" and local_process_count() > 1  # its default, not the user's
    return (
        int(asked) if asked.isdecimal() and int(asked) and not is_torchruns else available_cores()
    )

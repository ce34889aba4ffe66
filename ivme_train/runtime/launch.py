"""What torchrun and the system say about this process. It needs no torch."""

from __future__ import annotations

import os
import time

_IMPORTED = time.monotonic()


def process_count() -> int:
    """Return the number of processes that train together, on all machines."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def local_process_count() -> int:
    """Return the number of those processes that are on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_leader() -> bool:
    """Return whether this is the process that shows the run and writes its folder."""
    return process_count() == 1 or os.environ["RANK"] == "0"


def command_started() -> float:
    """Return the time.monotonic() at which the user's command began, which may be torchrun."""
    if os.environ.get("TORCHELASTIC_RESTART_COUNT") != "0":
        return _IMPORTED
    import psutil

    process = psutil.Process()
    torchrun = process.parent() or process
    return _IMPORTED - (process.create_time() - torchrun.create_time())


def program() -> str:
    """Return the start of a command line that runs as many processes again."""
    if process_count() == 1:
        return "ivme-train"
    on_one_machine = local_process_count() == process_count()
    flags = f"--nproc-per-node {process_count()}" if on_one_machine else "FLAGS_AS_BEFORE"
    return f"torchrun {flags} -m ivme_train"


def available_cores() -> int:
    """Return this process's share of the cores that its affinity and a container's quota allow."""
    import joblib  # which takes a tenth of a second

    return max(1, int(joblib.cpu_count()) // local_process_count())


def default_threads() -> int:
    """Return the number of threads that OMP_NUM_THREADS asks for, or else one for each core."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    is_torchruns_default = asked == "1" and local_process_count() > 1
    if asked.isdecimal() and int(asked) > 0 and not is_torchruns_default:
        return int(asked)
    return available_cores()

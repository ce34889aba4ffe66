"""The ivme-train command: picks a subcommand and turns its outcome into an exit code."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import os
import sys
import time
from collections.abc import Sequence

from ivme_train.cli.arguments import parse
from ivme_train.errors import IvmeError
from ivme_train.runtime.launch import command_started, is_leader
from ivme_train.runtime.streams import open_closed_streams
from ivme_train.text import printable

# OpenMP's idle threads otherwise spin for milliseconds, on cores that have other work.
OPENMP_SETTINGS = {"GOMP_SPINCOUNT": "5000"}
HYDRAS_FLAGS = ("cfg", "package", "info", "hydra_help", "shell_completion")


def main(argv: Sequence[str] | None = None) -> int:
    open_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    os.environ.update(OPENMP_SETTINGS | os.environ)
    gc.set_threshold(50_000)  # at the default, collecting takes a second of torch's imports
    try:
        arguments = parse(sys.argv[1:] if argv is None else list(argv))
        arguments.started = command_started() if argv is None else time.monotonic()
        if any(getattr(arguments, flag, None) for flag in HYDRAS_FLAGS):
            arguments.handler = "inspecting:inspect_command"
        module, function = arguments.handler.split(":")
        command = getattr(importlib.import_module(f"ivme_train.cli.{module}"), function)
        code = int(command(arguments))
        if module not in (
            "training",
            "sweeps",
            "prepare",
        ):  # whose result is on disk, not on stdout
            sys.stdout.flush()
        return code
    except IvmeError as error:
        if is_leader() or error.exit_code == 1:
            _complain(f"error: {printable(str(error))}")
        return error.exit_code
    except BrokenPipeError:
        return 141
    except OSError as error:
        advice = "Check that path's permissions, and the free disk space."
        _complain(f"error: {printable(str(error))}. {advice}")
        return 1
    except KeyboardInterrupt:
        _complain("Interrupted.")
        os._exit(130)  # a normal exit would wait for threads that are still computing
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # or Python tries again as it exits, and changes the exit code
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _complain(message: str) -> None:
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)

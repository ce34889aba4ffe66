"""The ivme-train program: it runs a command, and turns any error into a message and exit code."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import sys
import time
from collections.abc import Sequence

from ivme_train.cli import commands
from ivme_train.cli.arguments import parse
from ivme_train.errors import IvmeError
from ivme_train.runtime.launch import command_started, is_leader
from ivme_train.runtime.streams import open_closed_streams
from ivme_train.text import printable

# OpenMP's idle threads otherwise spin for milliseconds, on cores that have other work.
OPENMP_SETTINGS = {"GOMP_SPINCOUNT": "5000"}
RESULT_ON_DISK = (commands.train, commands.resume, commands.tune, commands.prepare)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's own, and return its exit code."""
    open_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    os.environ.update(OPENMP_SETTINGS | os.environ)
    gc.set_threshold(50_000)  # at the default, collecting takes a second of torch's imports
    try:
        arguments = parse(sys.argv[1:] if argv is None else list(argv))
        arguments.started = command_started() if argv is None else time.monotonic()
        code: int = arguments.command(arguments)
        # A command whose result is on disk has succeeded even if nobody reads its output.
        if arguments.command not in RESULT_ON_DISK:
            sys.stdout.flush()
        return code
    except IvmeError as error:
        if is_leader() or error.exit_code == 1:
            _complain(f"error: {printable(str(error))}")
        return error.exit_code
    except BrokenPipeError:
        return 141  # as a shell reports a program that SIGPIPE has ended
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
    """Print a message to stderr, if there still is one."""
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)

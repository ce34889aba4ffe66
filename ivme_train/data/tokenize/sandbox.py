"""Runs chat templates, which may be a stranger's, in a process of their own.

jinja2's sandbox keeps a template from files and from Python's internals. Only a separate process
can also stop one that loops for ever or fills the memory. This file is that process's program too.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.sandbox

MAX_SECONDS = 5.0
MAX_ADDED_CHARS = 1_000_000  # beyond four times the conversation's own
MAX_MEMORY_BYTES = 2**31
# Unicode noncharacters, which surround what a {% generation %} block wrote.
GENERATION, END_GENERATION = "\ufdd2", "\ufdd4"
# Some templates write today's date, but training tokens must not change overnight.
TRAINING_DATE = (2025, 1, 1, 0, 0, 0, 2, 1, 0)

_lock = threading.Lock()


class TemplateFailure(Exception):
    """The template raised an error on this conversation."""


class OverLimit(Exception):
    """The template took too much time or memory, or wrote too much."""


def render(source: str, variables: dict[str, Any], is_training: bool) -> str:
    """Render a template in the worker process. `is_training` fixes the date that it sees."""
    request = json.dumps([source, variables, is_training, MAX_SECONDS]).encode() + b"\n"
    with _lock:
        worker = _worker(os.getpid())
        line = b""
        try:
            assert worker.stdin and worker.stdout
            with contextlib.suppress(BrokenPipeError):
                worker.stdin.write(request)
                worker.stdin.flush()
            line = worker.stdout.readline()
        finally:
            if not line:  # It has died, or Ctrl-C came before its answer.
                _worker.cache_clear()
                worker.kill()
                worker.communicate()
    if not line:
        raise OverLimit(f"ran for over {MAX_SECONDS:g} seconds")
    kind, text = json.loads(line)
    if kind == "limit":
        raise OverLimit(text)
    if kind == "error":
        raise TemplateFailure(text)
    return str(text)


@functools.cache
def _worker(_parent: int) -> subprocess.Popen[bytes]:
    """Start the worker of the process with this id. It ends when its parent closes the pipe."""
    command = [sys.executable, "-P", __file__]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)


class _Generation(jinja2.ext.Extension):
    """Implements {% generation %}, which transformers puts around what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> jinja2.nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("marked"), [], [], body)

    def marked(self, caller: Callable[[], str]) -> str:
        return GENERATION + caller() + END_GENERATION


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=4)
def _compiled(source: str) -> jinja2.Template:
    """Compile a template with the settings and helpers that transformers gives it."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _refuse
    return environment.from_string(source)


def _answer(request: bytes) -> tuple[str, str]:
    """Render one request. Return "text", "error" or "limit", with the text or the reason."""
    source, variables, is_training, seconds = json.loads(request)
    faulthandler.dump_traceback_later(seconds, exit=True)  # which works inside a long C call too
    date = TRAINING_DATE if is_training else time.localtime()
    parts = []
    room = MAX_ADDED_CHARS + 4 * len(request)
    try:
        variables["strftime_now"] = lambda form: time.strftime(form, date)
        for part in _compiled(source).generate(variables):
            parts.append(part)
            room -= len(part)
            if room < 0:
                return "limit", f"added over {MAX_ADDED_CHARS:,} characters to a conversation"
        return "text", "".join(parts)
    except MemoryError:
        return "limit", f"needed over {MAX_MEMORY_BYTES / 2**30:g} GiB of memory"
    except Exception as error:  # a template can raise anything
        return "error", str(error)[:500]
    finally:
        faulthandler.cancel_dump_traceback_later()


def _serve() -> None:
    """Answer each line of standard input with a line of standard output."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"):  # the parent decides when to stop
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    with contextlib.suppress(ImportError, ValueError):  # not every system can limit memory
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    for request in sys.stdin.buffer:
        print(json.dumps(_answer(request)), flush=True)


if __name__ == "__main__":
    _serve()

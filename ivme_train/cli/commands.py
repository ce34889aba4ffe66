"""Each command: it passes its arguments to the API, prints the result and returns an exit code.

The API is imported late, so that --help and shell completion do not wait for it.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from ivme_train.errors import InputError, IvmeError
from ivme_train.runtime.signals import exit_code
from ivme_train.text import printable

if TYPE_CHECKING:
    from ivme_train.inference.chat import Chat
    from ivme_train.runs.records import Summary

# Flags that several commands pass on under their own names.
CONFIG = ("config_dir", "config_name")
MODEL = ("device", "step", "trust")
SAMPLING = ("length", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
SCORING = ("window", "stride", "text_field", "encoding", "separator", "format")


def train(arguments: Namespace) -> int:
    """Train one run or a sweep, or answer a flag that only prints."""
    if arguments.version:
        print(f"ivme-train {importlib.metadata.version('ivme-train')}")
        return 0
    printing_flags = _take(arguments, "cfg", "package", "info", "hydra_help", "shell_completion")
    if any(printing_flags.values()):
        return _inspect(arguments)
    if _is_sweep(arguments):
        from ivme_train.api.sweeps import sweep

        return _exit_code(sweep(arguments.overrides, **_take(arguments, *CONFIG)))

    from ivme_train.api.training import train

    return _exit_code(train(arguments.overrides, **_take(arguments, *CONFIG, "started")))


def _is_sweep(arguments: Namespace) -> bool:
    """Return whether -m, an override or the user's config file asks for a sweep."""
    from ivme_train.config.composer import Composer

    if arguments.multirun or "hydra.mode=MULTIRUN" in arguments.overrides:
        return True
    if not arguments.config_dir:
        return False
    composer = Composer(arguments.config_dir, arguments.config_name)
    return composer.compose(arguments.overrides, sweeping=True).asks_for_a_sweep


def _inspect(arguments: Namespace) -> int:
    """Answer Hydra's own flags, such as --cfg."""
    from ivme_train.config.composer import Composer

    if arguments.package and not arguments.cfg:
        raise InputError(f"-p chooses what --cfg prints. Use --cfg job -p {arguments.package}.")
    composer = Composer(arguments.config_dir, arguments.config_name)
    if arguments.shell_completion:
        composer.complete(arguments.overrides, arguments.parser)
    elif arguments.cfg == "job" and not arguments.package:
        from ivme_train.runs.folder import config_yaml

        config = composer.compose(arguments.overrides, arguments.multirun).config()
        print(config_yaml(config), end="")
    else:
        composer.show(arguments, arguments.parser)
    sys.stdout.flush()
    return 0


def resume(arguments: Namespace) -> int:
    """Continue a run, a sweep or a search."""
    from ivme_train.api.training import resume

    options = _take(arguments, "finish", "trust", "started")
    return _exit_code(resume(arguments.run, arguments.overrides, **options))


def tune(arguments: Namespace) -> int:
    """Search for a run's best settings, and train the winner."""
    from ivme_train.api.sweeps import tune

    return _exit_code(tune(arguments.overrides, **_take(arguments, *CONFIG, "cost", "over")))


def plan(arguments: Namespace) -> int:
    """Print what a run would take."""
    from ivme_train.api.planning import plan
    from ivme_train.reporting.plan import show_plan

    figures = plan(arguments.overrides, **_take(arguments, *CONFIG))
    if arguments.json:
        print(json.dumps(figures, indent=2))
    else:
        show_plan(figures)
    return 0


def prepare(arguments: Namespace) -> int:
    """Tokenize the data and stop."""
    from ivme_train.api.planning import prepare

    prepare(arguments.overrides, **_take(arguments, *CONFIG, "show"))
    return 0


def report(arguments: Namespace) -> int:
    """Compare runs and sweeps."""
    from ivme_train.api.reports import report

    options = _take(arguments, "out", "baseline", "flops")
    result = report(arguments.folders, **options, quiet=arguments.json)
    if arguments.json:
        print(json.dumps(result.data, indent=2))
    return 0


def sample(arguments: Namespace) -> int:
    """Print a prompt and its continuation as it is made."""
    from ivme_train.api.models import generate

    options = _take(arguments, *MODEL, *SAMPLING)
    generate(arguments.run, arguments.prompt, on_text=_print_piece, **options)
    print()
    return 0


def chat(arguments: Namespace) -> int:
    """Print the reply to one message, or to each line of the input."""
    from ivme_train.api.models import open_chat
    from ivme_train.runtime.cores import using_threads

    with using_threads():
        options = _take(arguments, *MODEL, *SAMPLING)
        conversation = open_chat(arguments.run, arguments.system, **options)
        if arguments.message is None:
            return _converse(conversation)
        _print_reply(conversation, arguments.message)
        return 0


def _converse(conversation: Chat) -> int:
    """Answer each line of the input until it ends, and return the exit code."""
    is_live = sys.stdin.isatty()
    if is_live:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives input() line editing and history)
        print("Ctrl-C stops a reply, /new starts afresh, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            message = input("> " if is_live else "")
        except (EOFError, KeyboardInterrupt) as leaving:
            if is_live:
                print()
            return 130 if isinstance(leaving, KeyboardInterrupt) else 0
        try:
            if message.strip() == "/new":
                conversation.messages.clear()
            elif message.strip():
                _print_reply(conversation, message)
        except KeyboardInterrupt:
            print()


def _print_reply(conversation: Chat, message: str) -> None:
    from ivme_train.reporting.terminal import Terminal

    for text in conversation.reply(message, Terminal(stderr=True)):
        _print_piece(text)
    print()


def evaluate(arguments: Namespace) -> int:
    """Print the scores of one model, or compare several."""
    from ivme_train.api.models import evaluate
    from ivme_train.reporting.evaluation import show_evaluation

    options = _take(arguments, *MODEL, *SCORING, "tasks", "include_path", "limit")
    results = evaluate(arguments.run, arguments.data, **options)
    if arguments.json:
        print(json.dumps(results if len(results) > 1 else results[0], indent=2))
    else:
        show_evaluation(results)
    return 0


def score(arguments: Namespace) -> int:
    """Write the score of each document."""
    from ivme_train.api.models import score

    score(arguments.run, arguments.data, arguments.out, **_take(arguments, *MODEL, *SCORING))
    return 0


def export(arguments: Namespace) -> int:
    """Write a model for other tools."""
    from ivme_train.api.models import export

    options = _take(arguments, "format", "dtype", "force", "step", "trust")
    export(arguments.run, arguments.out, **options)
    return 0


def _take(arguments: Namespace, *names: str) -> dict[str, Any]:
    """Return these arguments as keywords for a function of the API."""
    return {name: getattr(arguments, name) for name in names}


def _print_piece(text: str) -> None:
    print(printable(text), end="", flush=True)


def _exit_code(summary: Summary) -> int:
    """Return the exit code for the summary of a run or a sweep. Divergence is an error."""
    if summary["status"] == "diverged":
        raise IvmeError(summary.get("error", "The run diverged."))
    if summary["status"] == "stopped":
        return exit_code(summary.get("signal"))
    return int(summary["status"] == "failed")

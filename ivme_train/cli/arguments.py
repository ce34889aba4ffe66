"""The flags and the help text of every command. This imports nothing slow."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from ivme_train.cli import commands
from ivme_train.errors import InputError, suggest
from ivme_train.text import with_line_ends

HELP = """\
Pretrain a small transformer with Muon and a warmup-stable-decay schedule.

examples:
  ivme-train model=auto data.path=my_text/ minutes=10
  ivme-train recipe=quick steps=1000                     on the built-in text
  ivme-train optim=muon_hybrid lr=0.01 decay_frac=0.3    the İvme recipe
  ivme-train -m lr=0.01,0.02 decay_frac=0.3,0.7          a sweep, ranked at the end
  ivme-train resume RUN steps=2000                       train a finished run for longer

everyday overrides, with their defaults:
  data.path=PATH      file, folder or glob: text, JSON(L), CSV, Parquet or archives
  data.val_path=PATH  validation text (default: 2% of data.path)
  model=NAME          auto, tiny (default, 1.4M), p1 (3M), base (24M), ivme_v3 (25M), xl (126M)
  recipe=NAME         quick (which model=auto implies), or finetune with init_from=MODEL
  optim=NAME          muon_tuned (default), muon_hybrid (the İvme recipe) or adamw
  lr=0.02             peak rate of the main optimizer
  adamw_lr=0.015      peak rate of the embedding and the norms in a hybrid
  steps=500           optimizer steps; or instead tokens=, epochs= or minutes=
  warmup=10           steps of warm-up, or a fifth of the run if that is less
  decay_frac=0.7      final share of the run spent decaying
  batch_size=16       sequences per step; micro_batch_size= saves memory
  out=FOLDER          where the run goes; the same command again continues it
  dry_run=false       true shows the plan and stops

commands (each has its own --help):
  tune [KEY=VALUE ...]          find the best rates for a run, and train it
  resume RUN [KEY=VALUE ...]    continue or extend a run, or finish a sweep
  plan [KEY=VALUE ...]          time, memory, disk and cost, also for machine=h100
  prepare [KEY=VALUE ...]       tokenize the data and stop; out= makes a folder that travels
  report DIR [DIR ...]          compare runs and sweeps
  sample MODEL [PROMPT]         generate text; MODEL is a run or a Hugging Face model
  chat MODEL [MESSAGE]          talk with a chat model
  eval MODEL [MODEL ...]        score and compare on held-out text or benchmark tasks
  score MODEL FILE [FILE ...]   bits per byte of each document, as JSON lines
  export RUN --format hf|gguf --out PATH   write the model for transformers or llama.cpp
"""
RUN = "a run, a checkpoint, or a sweep for its best job"
ANY_MODEL = f"{RUN}; or a Hugging Face folder or name"


def _parser(
    name: str, command: Callable[[argparse.Namespace], int], description: str
) -> argparse.ArgumentParser:
    """Return a parser with no flags yet, whose arguments will go to `command`."""
    parser = argparse.ArgumentParser(
        f"ivme-train {name}".strip(),
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(command=command)
    return parser


def _with_config(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the overrides, and the flags that name the user's own YAML files."""
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings to change")
    parser.add_argument(
        "-cd", "--config-dir", metavar="DIR", help="a folder of your own YAML files"
    )
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="a top-level file in it")
    return parser


def _train() -> argparse.ArgumentParser:
    parser = _with_config(_parser("", commands.train, HELP))
    parser.usage = "ivme-train [-m] [KEY=VALUE ...]"
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over KEY=A,B")
    parser.add_argument(
        "-c",
        "--cfg",
        nargs="?",
        const="job",
        choices=["job", "hydra", "all"],
        help="print the config and stop",
    )
    parser.add_argument("--resolve", action="store_true", help="with --cfg, fill in each ${...}")
    parser.add_argument(
        "-p", "--package", metavar="KEY", help="with --cfg, print only this section"
    )
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument(
        "-i",
        "--info",
        nargs="?",
        const="all",
        choices=topics,
        metavar="TOPIC",
        help=", ".join(topics),
    )
    parser.add_argument("--hydra-help", action="store_true", help="Hydra's own help")
    parser.add_argument(
        "-sc",
        "--shell-completion",
        action="store_true",
        help='eval "$(ivme-train -sc install=bash)"',
    )
    parser.set_defaults(parser=parser)
    parser.add_argument("--version", action="store_true", help="print the version and stop")
    return parser


def _prepare() -> argparse.ArgumentParser:
    text = "Tokenize the data into the cache, print its statistics and stop."
    parser = _with_config(_parser("prepare", commands.prepare, text))
    shown = "print N records as the model sees them, with the scored tokens marked"
    parser.add_argument("--show", type=int, default=0, metavar="N", help=shown)
    return parser


def _plan() -> argparse.ArgumentParser:
    text = (
        "Estimate a run's time, memory, disk and cost. It downloads no data and trains nothing.\n"
        "Beside training's keys it takes:\n"
        "  machine=NAME  h100, a100, rtx4090, m3_max or a YAML file (default: this machine)\n"
        "  devices=N     how many of them (1)\n"
        "  price=X       of one device for an hour"
    )
    parser = _with_config(_parser("plan", commands.plan, text))
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    return parser


def _tune() -> argparse.ArgumentParser:
    text = "Search for a run's best settings in short trials, and then train the winner."
    parser = _with_config(_parser("tune", commands.tune, text))
    parser.add_argument(
        "--cost", type=float, metavar="C", help="the trials' most work, in whole runs (4)"
    )
    parser.add_argument(
        "--over",
        metavar="KEY,...",
        help="numeric keys (the two rates, Muon's momentum, decay_frac and weight decay)",
    )
    return parser


def _resume() -> argparse.ArgumentParser:
    text = (
        "Continue a run or a sweep from its own saved settings.\n"
        "A new steps=, tokens=, epochs=, minutes= or decay_frac= reshapes a run."
    )
    parser = _parser("resume", commands.resume, text)
    parser.add_argument("run", metavar="RUN", help="the folder of a run or a sweep")
    parser.add_argument("--finish", action="store_true", help="decay now, and end soon")
    parser.add_argument(
        "--trust",
        action="store_true",
        help="import the model, optimizers and schedule that it names",
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings to change")
    return parser


def _report() -> argparse.ArgumentParser:
    parser = _parser("report", commands.report, "Compare runs and sweeps.")
    parser.add_argument(
        "folders", nargs="+", metavar="DIR", help="a run, a sweep or a folder of them"
    )
    parser.add_argument(
        "--out", help="the HTML file (default: report.html in DIR, or here for several)"
    )
    parser.add_argument(
        "--baseline",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="give each other setting a verdict against this one; repeat it for several keys",
    )
    parser.add_argument(
        "--flops",
        type=float,
        metavar="C",
        help="the budget that a scaling law plans for (10 times the largest run's)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    return parser


def _count(text: str) -> int:
    """Parse a whole number above 0."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def _with_model(
    parser: argparse.ArgumentParser, kinds: str = ANY_MODEL, several: bool = False
) -> argparse.ArgumentParser:
    """Add the model to use, and the flags that say how to open it."""
    parser.add_argument("run", nargs="+" if several else None, metavar="MODEL", help=kinds)
    parser.add_argument(
        "--trust",
        "--trust-remote-code",
        action="store_true",
        help="run the code that a model brings or names",
    )
    parser.add_argument(
        "--step",
        type=lambda text: int(text) if text.isdecimal() else text,
        metavar="best|last|N",
        help="the weights with the best validation (the default), the last, or those of step N",
    )
    return parser


def _with_device(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument(
        "--device",
        choices=["auto", "cpu", "cuda", "mps"],
        default="auto",
        help="where the model runs (auto)",
    )
    return parser


def _sample() -> argparse.ArgumentParser:
    parser = _with_model(_parser("sample", commands.sample, "Generate text."))
    parser.add_argument("prompt", nargs="?", default="", metavar="PROMPT", help="text to continue")
    return _with_sampling(parser)


def _chat() -> argparse.ArgumentParser:
    parser = _with_model(_parser("chat", commands.chat, "Talk with a fine-tuned model."))
    parser.add_argument("message", nargs="?", metavar="MESSAGE", help="print one reply and stop")
    parser.add_argument("--system", metavar="TEXT", help="a system turn")
    return _with_sampling(parser)


def _with_sampling(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags that say how each token is chosen."""
    parser.add_argument(
        "--length", "--max-tokens", type=int, default=200, help="most new tokens (200)"
    )
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (0.8)")
    parser.add_argument("--top-k", type=int, default=0, help="keep the K likeliest tokens (0: all)")
    parser.add_argument(
        "--top-p", type=float, default=0.95, help="keep this much probability (0.95)"
    )
    parser.add_argument(
        "--min-p", type=float, default=0.0, help="drop tokens below this share of the likeliest (0)"
    )
    parser.add_argument(
        "--repetition-penalty",
        type=float,
        default=1.0,
        metavar="X",
        help="above 1, makes tokens that have occurred less likely; try 1.2 (1)",
    )
    parser.add_argument("--seed", type=int, help="repeat a sample (default: random)")
    return _with_device(parser)


def _with_scoring(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags that say how files are read and cut into windows."""
    own = "(default: the run's own)"
    parser.add_argument("--text-field", help=f"the field or column with the text {own}")
    parser.add_argument("--encoding", help=f"of the files {own}")
    parser.add_argument("--separator", type=with_line_ends, help=f"between documents {own}")
    formats = ["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "tokens"]
    parser.add_argument("--format", choices=formats, help="of the files (default: by extension)")
    parser.add_argument(
        "--window",
        type=_count,
        metavar="N",
        help="tokens read at once (default: a run's seq_len, or up to 1024 for other models)",
    )
    parser.add_argument(
        "--stride",
        type=_count,
        metavar="N",
        help="start a window every N tokens, for more context in more time (default: no overlap)",
    )
    return _with_device(parser)


def _score() -> argparse.ArgumentParser:
    text = "Write a JSON line for each document, with its id, bytes, tokens and bits per byte."
    parser = _with_model(_parser("score", commands.score, text))
    parser.add_argument("data", nargs="+", metavar="FILE", help="text in any format of data.path")
    parser.add_argument("--out", metavar="FILE", help="where the lines go (default: stdout)")
    return _with_scoring(parser)


def _eval() -> argparse.ArgumentParser:
    text = (
        "Score one model, or compare several, on text or benchmark tasks.\n"
        "With neither, scores the validation text of the first run."
    )
    parser = _with_model(_parser("eval", commands.evaluate, text), several=True)
    parser.add_argument("--data", nargs="+", metavar="PATH", help="text in any format of data.path")
    parser.add_argument(
        "--tasks", help="lm-eval tasks such as blimp,arc_easy,wikitext, or a folder of them"
    )
    parser.add_argument("--include-path", metavar="DIR", help="a folder of local task definitions")
    parser.add_argument("--limit", type=_count, help="most examples for each task")
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    return _with_scoring(parser)


def _export() -> argparse.ArgumentParser:
    parser = _with_model(_parser("export", commands.export, "Write a model for other tools."), RUN)
    parser.add_argument(
        "--format", choices=["hf", "gguf"], required=True, help="for transformers or llama.cpp"
    )
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="a folder for hf, a file for gguf"
    )
    parser.add_argument("--dtype", choices=["f16", "q8_0"], help="of GGUF's matrices (f16)")
    parser.add_argument("--force", action="store_true", help="replace an earlier export")
    return parser


COMMANDS: dict[str, Callable[[], argparse.ArgumentParser]] = {
    "tune": _tune,
    "resume": _resume,
    "plan": _plan,
    "prepare": _prepare,
    "report": _report,
    "sample": _sample,
    "chat": _chat,
    "eval": _eval,
    "score": _score,
    "export": _export,
}


def parse(argv: list[str]) -> argparse.Namespace:
    """Parse a command line. One that names no command trains."""
    if argv and argv[0] in COMMANDS:
        return COMMANDS[argv[0]]().parse_intermixed_args(argv[1:])
    if argv and argv[0].isalpha():
        raise InputError(
            f"'{argv[0]}' is neither a command nor KEY=VALUE. {suggest(argv[0], COMMANDS)}"
        )
    return _train().parse_intermixed_args(argv)

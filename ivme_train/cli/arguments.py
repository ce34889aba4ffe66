"""Flags and help texts. Imports nothing slow."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from ivme_train.cli import model_arguments
from ivme_train.cli.parser import command
from ivme_train.errors import InputError, suggest

HELP = """\
Pretrain a small transformer with Muon and a warmup-stable-decay schedule.

examples:
  ivme-train model=auto data.path=my_text/ minutes=10
  ivme-train recipe=quick steps=1000                     on built-in text
  ivme-train -m lr=0.01,0.02 decay_frac=0.1,0.2          a sweep, ranked at the end
  ivme-train resume RUN steps=2000                       train a finished run for longer

everyday overrides, with their defaults:
  data.path=PATH      file, folder or glob: text, JSON(L), CSV, Parquet or archives
  data.val_path=PATH  validation text (default: 2% of data.path)
  model=NAME          auto, tiny (1.4M parameters), p1 (3M), base (24M), ivme_v3 (25M), xl (126M)
  recipe=NAME         quick for short runs, or finetune with init_from=MODEL
  optim=NAME          muon_tuned (default), muon_hybrid (the İvme recipe) or adamw
  lr=0.02             peak rate of the main optimizer
  adamw_lr=0.015      peak rate of the embedding and the norms in a hybrid
  steps=500           optimizer steps; or instead tokens=, epochs= or minutes=
  warmup=10           steps of warm-up
  decay_frac=0.7      final share of the run spent decaying
  batch_size=16       sequences per step; micro_batch_size= saves memory
  out=FOLDER          where the run goes; the same command again continues it
  dry_run=false       true shows the plan and stops

commands (each has its own --help):
  tune [KEY=VALUE ...]          find the best rates for a run, and train it
  resume RUN [KEY=VALUE ...]    continue or extend a run, or finish a sweep
  plan [KEY=VALUE ...]          time, memory, disk and cost, also for machine=h100
  prepare [KEY=VALUE ...]       tokenise the data and stop; out= makes a folder that travels
  report DIR [DIR ...]          compare runs and sweeps
  sample MODEL [PROMPT]         generate text; MODEL is a run or a Hugging Face model
  chat MODEL [MESSAGE]          talk with a chat model
  eval MODEL [MODEL ...]        score and compare on held-out text or benchmark tasks
  score MODEL FILE [FILE ...]   bits per byte of each document, as JSON lines
  export RUN --format hf|gguf --out PATH
"""


def _with_config(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings to change")
    parser.add_argument(
        "-cd", "--config-dir", metavar="DIR", help="a folder of your own YAML files"
    )
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="a top-level file in it")
    return parser


def _train() -> argparse.ArgumentParser:
    parser = _with_config(command("", "training:train_command", HELP))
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
    text = "Tokenise the data into the cache, print its statistics and stop."
    parser = _with_config(command("prepare", "prepare:prepare_command", text))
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
    parser = _with_config(command("plan", "plan:plan_command", text))
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    return parser


def _tune() -> argparse.ArgumentParser:
    text = "Search for a run's best settings in short trials, and then train the winner."
    parser = _with_config(command("tune", "sweeps:tune_command", text))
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
    parser = command("resume", "training:resume_command", text)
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
    parser = command("report", "reports:report_command", "Compare runs and sweeps.")
    parser.add_argument(
        "folders", nargs="+", metavar="DIR", help="a run, a sweep or a folder of them"
    )
    parser.add_argument(
        "--out", help="the HTML file (default: report.html in DIR, or here for several)"
    )
    return parser


COMMANDS: dict[str, Callable[[], argparse.ArgumentParser]] = {
    "tune": _tune,
    "resume": _resume,
    "plan": _plan,
    "prepare": _prepare,
    "report": _report,
    **model_arguments.COMMANDS,
}


def parse(argv: list[str]) -> argparse.Namespace:
    if argv and argv[0] in COMMANDS:
        return COMMANDS[argv[0]]().parse_intermixed_args(argv[1:])
    if argv and argv[0].isalpha():
        raise InputError(
            f"'{argv[0]}' is neither a command nor KEY=VALUE. {suggest(argv[0], COMMANDS)}"
        )
    return _train().parse_intermixed_args(argv)

"""The flags of the commands that use a trained model."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from ivme_train.cli.parser import command

RUN = "a run, a checkpoint, or a sweep for its best job"
ANY_MODEL = f"{RUN}; or a Hugging Face folder or name"


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def _with_model(
    parser: argparse.ArgumentParser, kinds: str = ANY_MODEL, several: bool = False
) -> argparse.ArgumentParser:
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
        metavar="best|N",
        help="the weights with the best validation, or those of step N (default: the newest)",
    )
    return parser


def _with_device(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")
    return parser


def _sample() -> argparse.ArgumentParser:
    parser = _with_model(command("sample", "models:sample_command", "Generate text."))
    parser.add_argument("prompt", nargs="?", default="", metavar="PROMPT", help="text to continue")
    return _with_sampling(parser)


def _chat() -> argparse.ArgumentParser:
    parser = _with_model(command("chat", "models:chat_command", "Talk with a fine-tuned model."))
    parser.add_argument("message", nargs="?", metavar="MESSAGE", help="print one reply and stop")
    parser.add_argument("--system", metavar="TEXT", help="a system turn")
    return _with_sampling(parser)


def _with_sampling(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument(
        "--length", "--max-tokens", type=int, default=200, help="most new tokens (200)"
    )
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (0.8)")
    parser.add_argument("--top-k", type=int, default=0, help="keep the K likeliest tokens (0: all)")
    parser.add_argument(
        "--top-p", type=float, default=0.95, help="keep this much probability (0.95)"
    )
    parser.add_argument("--seed", type=int, help="repeat a sample (default: random)")
    return _with_device(parser)


def _with_scoring(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    for option in ("text-field", "encoding", "separator"):
        parser.add_argument(f"--{option}", help="for reading the files (default: the run's own)")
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
    parser = _with_model(command("score", "models:score_command", text))
    parser.add_argument("data", nargs="+", metavar="FILE", help="text in any format of data.path")
    parser.add_argument("--out", metavar="FILE", help="where the lines go (default: stdout)")
    return _with_scoring(parser)


def _eval() -> argparse.ArgumentParser:
    text = (
        "Score one model, or compare several, on text or benchmark tasks.\n"
        "With neither, scores the validation text of the first run."
    )
    parser = _with_model(command("eval", "models:eval_command", text), several=True)
    parser.add_argument("--data", nargs="+", metavar="PATH", help="text in any format of data.path")
    parser.add_argument(
        "--tasks", help="lm-eval tasks such as blimp,arc_easy,wikitext, or a folder of them"
    )
    parser.add_argument("--include-path", metavar="DIR", help="a folder of local task definitions")
    parser.add_argument("--limit", type=_count, help="most examples for each task")
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    return _with_scoring(parser)


def _export() -> argparse.ArgumentParser:
    parser = _with_model(
        command("export", "models:export_command", "Write a model for other tools."), RUN
    )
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
    "sample": _sample,
    "chat": _chat,
    "eval": _eval,
    "score": _score,
    "export": _export,
}

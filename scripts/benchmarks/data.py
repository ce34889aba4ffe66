"""`prepare` beside datatrove, on a corpus made by repeating the given or built-in text."""

from __future__ import annotations

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

from benchmarks.common import COMMAND, Row, configured, megabytes
from ivme_train.data.split.validation import SplitText
from ivme_train.events import Listener
from ivme_train.planning.sources import Sources

RECORD_CHARS = 2000
# A child's peak counts its parent's memory at the fork, so a small process starts the measured one.
REPORT_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
# It does not shuffle, since we do not either. Forking spares its workers their imports.
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

text, tokenizer, out, tasks = sys.argv[1:]
write = DocumentTokenizer(
    out, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False, batch_size=1000
)
steps = [JsonlReader(text), write]
LocalPipelineExecutor(steps, int(tasks), logging_dir=f"{out}/logs", start_method="fork").run()
"""


def measure(arguments: Namespace) -> list[Row]:
    """Whole commands, from start to exit. `--models ours` leaves datatrove out."""
    config, cores = configured(*arguments.overrides), os.cpu_count() or 1
    with tempfile.TemporaryDirectory() as scratch:
        text, tokenizer = Path(scratch, "text"), Path(scratch, "tokenizer.json")
        tokenizer.write_text(Sources().dataset(config, None, Listener()).tokenizer.json, "utf-8")
        pieces = [
            piece.text for piece, _ in SplitText(config.data, Listener()).pieces(lambda _: None)
        ]
        size = _write_corpus(pieces, text, cores, (arguments.size or 100) * 10**6)
        ours = [*COMMAND, "prepare", f"data.path={text}", f"tokenizer.name={tokenizer}"]
        cases = {"ours": (ours, {"IVME_CACHE": f"{scratch}/cache"})}
        cases["ours, again"] = cases["ours"]
        if arguments.models != "ours":
            peer = [sys.executable, "-c", DATATROVE, str(text), str(tokenizer)]
            cases["datatrove, threads"] = [*peer, f"{scratch}/threads", "1"], {}
            cases["datatrove, processes"] = (
                [*peer, f"{scratch}/processes", str(cores)],
                {"TOKENIZERS_PARALLELISM": "false"},
            )
        return [_row(name, size, *case) for name, case in cases.items()]


def _write_corpus(pieces: list[str], folder: Path, files: int, size: int) -> int:
    """One file for each core, because datatrove shares out whole files."""
    starts = ((piece, at) for piece in pieces for at in range(0, len(piece), RECORD_CHARS))
    records = itertools.cycle([piece[at : at + RECORD_CHARS] for piece, at in starts])
    folder.mkdir()
    written = 0
    for number in range(1, files + 1):
        with (folder / f"{number}.jsonl").open("w", encoding="utf-8") as file:
            while written < size * number / files:
                file.write(json.dumps({"text": (record := next(records))}) + "\n")
                written += len(record.encode())
    return written


def _row(name: str, size: int, command: list[str], environment: dict[str, str]) -> Row:
    started, before = time.perf_counter(), os.times()
    peak = subprocess.check_output(
        [sys.executable, "-c", REPORT_PEAK, *command], env=os.environ | environment
    )
    seconds, after = time.perf_counter() - started, os.times()
    return {
        "command": name,
        "seconds": seconds,
        "mb_per_s": size / 1e6 / seconds,
        "cpu_seconds": sum(after[2:4]) - sum(before[2:4]),
        "peak_mb_of_a_process": round(megabytes(int(peak))),
    }

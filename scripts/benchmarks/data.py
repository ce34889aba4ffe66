"""Preparation of a corpus made by repeating the given or built-in text."""

from __future__ import annotations

import itertools
import json
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.common import COMMAND, Row, configured, megabytes, run_command
from ivme_train.data.split.validation import SplitText
from ivme_train.events import Listener
from ivme_train.planning.sources import Sources

PEER_MEGABYTES = 30
# A child's peak counts its parent's memory at the fork, so a small process starts the measured one.
REPORT_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def measure(arguments: Namespace) -> list[Row]:
    config, size = configured(*arguments.overrides), (arguments.size or 100) * 10**6
    tokenizer = Sources().dataset(config, None, Listener()).tokenizer.backend
    texts = [piece.text for piece, _ in SplitText(config.data, Listener()).pieces(lambda _: None)]
    records = [text[i : i + 2000] for text in texts for i in range(0, len(text), 2000)]
    one_line = [" ".join(text.split()) + " " for text in texts]
    return [
        _row(
            "2 kB records.jsonl",
            records,
            [json.dumps({"text": r}) + "\n" for r in records],
            size,
            tokenizer,
        ),
        _row("one line.txt", one_line, one_line, size, tokenizer),
    ]


def _row(name: str, texts: list[str], lines: list[str], size: int, tokenizer: Tokenizer) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        written = 0
        with Path(scratch, name).open("w", encoding="utf-8") as file:
            for text, line in itertools.cycle(zip(texts, lines, strict=True)):
                file.write(line)
                if (written := written + len(text.encode())) >= size:
                    break
        tokenizer.save(f"{scratch}/tokenizer.json")
        command = [
            "prepare",
            f"data.path={scratch}/{name}",
            f"tokenizer.name={scratch}/tokenizer.json",
        ]
        before = _peer_rate(texts, tokenizer)
        started = time.perf_counter()
        peak = subprocess.check_output(
            [
                sys.executable,
                "-c",
                REPORT_PEAK,
                "env",
                f"IVME_CACHE={scratch}/cache",
                *COMMAND,
                *command,
            ]
        )
        rate = written / 1e6 / (time.perf_counter() - started)
        peer = (before + _peer_rate(texts, tokenizer)) / 2
        again = run_command(*command, IVME_CACHE=f"{scratch}/cache")
    return {
        "corpus": name,
        "ours_mb_per_s": rate,
        "peer_mb_per_s": peer,
        "share": rate / peer,
        "peak_mb": round(megabytes(int(peak))),
        "second_run_s": again,
    }


def _peer_rate(texts: list[str], tokenizer: Tokenizer) -> float:
    """The library's fastest call on text that is already in memory, with the ids thrown away."""
    count = 4 * 10**6 * len(texts) // sum(map(len, texts))
    source, done, started = itertools.cycle(texts), 0, time.perf_counter()
    while done < PEER_MEGABYTES * 10**6:
        batch = list(itertools.islice(source, count))
        tokenizer.encode_batch_fast(batch, add_special_tokens=False)
        done += len("".join(batch).encode())
    return done / 1e6 / (time.perf_counter() - started)

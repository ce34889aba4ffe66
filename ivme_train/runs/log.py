"""metrics.jsonl: one strict-JSON record a line."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ivme_train.files import atomic
from ivme_train.runs.records import Record, is_record


def is_due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[Record]:
        return _records(self._lines())

    def thinned(self, most: int) -> tuple[list[Record], list[Record]]:
        """About `most` training records and as many validation ones. Only those are parsed."""
        training, validation = list[bytes](), list[bytes]()
        for line in self._lines():
            (validation if b'"val_loss"' in line else training).append(line)

        def spaced(lines: list[bytes]) -> list[Record]:
            return list(_records(lines[:-1][:: 1 + len(lines) // most] + lines[-1:]))

        return spaced(training), spaced(validation)

    def is_damaged(self) -> bool:
        """A last line that a kill cut short is no damage."""
        return any(line.endswith(b"\n") and not any(_records([line])) for line in self._lines())

    def _lines(self) -> Iterator[bytes]:
        if self.path.is_file():
            with self.path.open("rb", buffering=2**20) as file:
                yield from file

    def append(self, record: Record) -> None:
        with self.path.open("ab") as file:
            file.write(_line(record))

    def sync(self) -> None:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def replace(self, records: Iterable[Record]) -> None:
        with atomic(self.path) as partial, partial.open("wb") as file:
            file.writelines(map(_line, records))


def _records(lines: Iterable[bytes]) -> Iterator[Record]:
    """Passes over a line that is damaged, or that a kill or a running writer left incomplete."""
    for line in lines:
        try:
            record = json.loads(line, parse_constant=lambda _: None)
        except (ValueError, RecursionError):
            continue
        if is_record(record):
            yield record


def _line(record: Record) -> bytes:
    return json.dumps(record, allow_nan=False).encode() + b"\n"

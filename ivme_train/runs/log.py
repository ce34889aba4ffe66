"""metrics.jsonl: one strict-JSON record a line."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ivme_train.config.run import RunSpec
from ivme_train.files import atomic
from ivme_train.runs.records import Record, is_record

# Only a key can look like this in JSON, so lines are told apart without parsing them.
_VALIDATED, _WATCHED = b'"val_loss":', b'"samples": ['


def is_due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)


def logs_at(step: int, spec: RunSpec) -> bool:
    return step in (1, spec.steps) or is_due(step, spec.log_every)


def watches_at(step: int, spec: RunSpec) -> bool:
    return spec.watch.is_on and is_due(step, spec.watch.every)


def _early_validations(spec: RunSpec) -> list[int]:
    """eval_from times 1, 2, 3, 4, 6, 8, 12 and so on. They must not depend on the run's length."""
    if not (spec.eval_from and spec.eval_every):
        return []
    steps = (spec.eval_from * base << doubling for base in (1, 3) for doubling in range(32))
    return [step for step in steps if step < 0.8 * spec.eval_every]


def validates_at(step: int, spec: RunSpec) -> bool:
    is_early = step < (spec.eval_every or 0) and step in _early_validations(spec)
    return is_early or is_due(step, spec.eval_every)


def validations_between(first: int, last: int, spec: RunSpec) -> int:
    early = sum(first < step < last for step in _early_validations(spec))
    return early + (last // spec.eval_every - first // spec.eval_every if spec.eval_every else 0)


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[Record]:
        return _records(self._lines())

    def thinned(self, most: int) -> tuple[list[Record], list[Record]]:
        """About `most` training records and as many validation ones. Only those are parsed."""
        training, validation = list[bytes](), list[bytes]()
        for line in self._lines():
            if _WATCHED not in line:
                (validation if _VALIDATED in line else training).append(line)

        def spaced(lines: list[bytes]) -> list[Record]:
            return list(_records(lines[:-1][:: 1 + len(lines) // most] + lines[-1:]))

        return spaced(training), spaced(validation)

    def validations(self) -> list[Record]:
        return list(_records(line for line in self._lines() if _VALIDATED in line))

    def watched(self) -> list[Record]:
        return list(_records(line for line in self._lines() if _WATCHED in line))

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

"""A run's log, metrics.jsonl, and the steps at which it gets each kind of record."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ivme_train.config.run import RunSpec
from ivme_train.files import atomic
from ivme_train.runs.records import Record, is_record

# Only a key can look like this in JSON, so lines are told apart without parsing them.
_VALIDATED = b'"val_loss":'
_WATCHED = b'"samples": ['


def is_due(step: int, every: int | None) -> bool:
    """Return whether something that happens every `every` steps, or never, is due."""
    return bool(every and step % every == 0)


def logs_at(step: int, spec: RunSpec) -> bool:
    """Return whether this step gets a training record."""
    return step in (1, spec.steps) or is_due(step, spec.log_every)


def watches_at(step: int, spec: RunSpec) -> bool:
    """Return whether the samples and benchmarks of `watch` are due after this step."""
    return spec.watch.is_on and is_due(step, spec.watch.every)


def _early_validations(spec: RunSpec) -> list[int]:
    """Return the steps of the validations that come before the first regular one.

    They are eval_from times 1, 2, 3, 4, 6, 8, 12 and so on. They must not depend on the run's
    length, or an extended run would differ from a fresh one.
    """
    if not (spec.eval_from and spec.eval_every):
        return []
    steps = (spec.eval_from * base << doubling for base in (1, 3) for doubling in range(32))
    return [step for step in steps if step < 0.8 * spec.eval_every]


def validates_at(step: int, spec: RunSpec) -> bool:
    """Return whether the model is validated after this step. It always is after the last."""
    is_early = step < (spec.eval_every or 0) and step in _early_validations(spec)
    return is_early or is_due(step, spec.eval_every)


def validations_between(first: int, last: int, spec: RunSpec) -> int:
    """Return the number of validations between two steps."""
    early = sum(first < step < last for step in _early_validations(spec))
    regular = last // spec.eval_every - first // spec.eval_every if spec.eval_every else 0
    return early + regular


class Log:
    """A file with one strict-JSON record a line. Iterating over it yields the records."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[Record]:
        return _records(self._lines())

    def thinned(self, most: int) -> tuple[list[Record], list[Record]]:
        """Return up to `most` training records and as many validation records, evenly spaced.

        Only those are kept and parsed, so a long log is quick to draw and takes little memory.
        """
        training, validation = _EvenSample(most), _EvenSample(most)
        for line in self._lines():
            if _WATCHED not in line:
                (validation if _VALIDATED in line else training).add(line)
        return list(_records(training.lines())), list(_records(validation.lines()))

    def validations(self) -> list[Record]:
        """Return the validation records."""
        return list(_records(line for line in self._lines() if _VALIDATED in line))

    def watched(self) -> list[Record]:
        """Return the records with the samples and benchmark scores of `watch`."""
        return list(_records(line for line in self._lines() if _WATCHED in line))

    def _lines(self) -> Iterator[bytes]:
        if self.path.is_file():
            with self.path.open("rb", buffering=2**20) as file:
                yield from file

    def append(self, record: Record) -> None:
        """Add a record at the end."""
        with self.path.open("ab") as file:
            file.write(_line(record))

    def sync(self) -> None:
        """Wait until the records so far are on the disk."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def replace(self, records: Iterable[Record]) -> None:
        """Replace the whole log atomically. `records` may be read from this same log."""
        with atomic(self.path) as partial, partial.open("wb") as file:
            file.writelines(map(_line, records))


class _EvenSample:
    """Keeps evenly spaced lines of a stream of unknown length, with its first and its last."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._kept: list[bytes] = []
        self._last = b""
        self._seen = 0
        self._stride = 1

    def add(self, line: bytes) -> None:
        if self._seen % self._stride == 0:
            self._kept.append(line)
        self._last = line
        self._seen += 1
        if len(self._kept) >= self._most:
            self._kept = self._kept[::2]
            self._stride *= 2

    def lines(self) -> list[bytes]:
        has_last = not self._seen or (self._seen - 1) % self._stride == 0
        return self._kept if has_last else [*self._kept, self._last]


def _records(lines: Iterable[bytes]) -> Iterator[Record]:
    """Parse lines, and skip any that is no record, such as one that a kill left incomplete."""
    for line in lines:
        try:
            record = json.loads(line, parse_constant=lambda _: None)
        except (ValueError, RecursionError):
            continue
        if is_record(record):
            yield record


def _line(record: Record) -> bytes:
    return json.dumps(record, allow_nan=False).encode() + b"\n"

"""Which source each row of each batch comes from: a pure function of the weights and the step.

Rows are dealt out in proportion, never drawn by chance, so the shares hold at every step.
"""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ivme_train.config.data import DataConfig
from ivme_train.data.batch.windows import Batches
from ivme_train.data.dataset import Dataset


class Rows(NamedTuple):
    """Each is [rows, seq_len]."""

    inputs: NDArray[np.int64]
    targets: NDArray[np.int64]  # -1 where nothing is scored
    positions: NDArray[np.int64] | None  # from 0 in each packed conversation


def inputs_and_targets(windows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A token that is not scored is stored as its complement."""
    return np.maximum(windows, ~windows)[:, :-1], windows[:, 1:].clip(min=-1)


class Dealer:
    """Halves the sources again and again, and divides the rows between the halves."""

    def __init__(self, weights: dict[str, Fraction]) -> None:
        self._names = list(weights)
        self.shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        if middle := len(weights) // 2:
            halves = self._names[:middle], self._names[middle:]
            self._halves = [Dealer({name: weights[name] for name in half}) for half in halves]
            self._part, self._whole = sum(
                map(self.shares.__getitem__, halves[0])
            ).as_integer_ratio()

    def _in_first_half(self, rows: int) -> int:
        return (2 * rows * self._part + self._whole) // (2 * self._whole)

    def deal(self, row: int) -> tuple[str, int]:
        """The row's source, and how many earlier rows that source has had."""
        if len(self._names) == 1:
            return self._names[0], row
        first = self._in_first_half(row)
        is_first = self._in_first_half(row + 1) > first
        return self._halves[0].deal(first) if is_first else self._halves[1].deal(row - first)

    def counts(self, rows: int) -> dict[str, int]:
        if len(self._names) == 1:
            return {self._names[0]: rows}
        first = self._in_first_half(rows)
        return self._halves[0].counts(first) | self._halves[1].counts(rows - first)


class Mixture:
    def __init__(
        self,
        data: Dataset,
        config: DataConfig,
        seq_len: int,
        batch_size: int,
        seed: int,
        switch: int | None,
    ) -> None:
        """`switch` is the number of steps before the decay's weights apply, if they ever do."""
        self.stable, self.decay = (
            Dealer(config.shares(d, data.train_tokens)) for d in (False, True)
        )
        self._batch_size, self._switch = batch_size, None if switch is None else switch * batch_size
        self._before_switch = self.stable.counts(self._switch or 0)
        self.batches = {
            name: Batches(
                s.tokens("train"), seq_len, batch_size, seed, config.shift_windows, s.is_chat
            )
            for name, s in data.sources.items()
        }
        self._starts = {name: at for name, s in data.sources.items() if (at := s.starts())}

    def batch(self, step: int, rows: range) -> Rows:
        """`positions` is None at every step or at none: it is there if a source is masked chat."""
        inputs, targets = inputs_and_targets(self.rows(step, rows))
        if not self._starts:
            return Rows(inputs, targets, None)
        seq_len, is_start = inputs.shape[1], np.zeros_like(inputs)
        for row, (name, position) in enumerate(self._dealt(step, rows)):
            if name in self._starts:
                start = self.batches[name].start(position)
                is_start[row] = self._starts[name][start : start + seq_len]
        columns = np.arange(seq_len)
        latest_start = np.maximum.accumulate(np.where(is_start, columns, 0), axis=1)
        return Rows(inputs, targets, columns - latest_start)

    def rows(self, step: int, rows: range) -> NDArray[np.int64]:
        """[rows, seq_len + 1], with the complement of each token that is not scored."""
        dealt = self._dealt(step, rows)
        return np.array([self.batches[name].window(position) for name, position in dealt], np.int64)

    def windows_seen(self, steps: int) -> dict[str, int]:
        rows = steps * self._batch_size
        stable_rows = rows if self._switch is None else min(rows, self._switch)
        phases = self.stable.counts(stable_rows), self.decay.counts(rows - stable_rows)
        return {name: sum(counts.get(name, 0) for counts in phases) for name in self.batches}

    def epochs(self, steps: int) -> dict[str, float]:
        return {
            name: n / self.batches[name].windows for name, n in self.windows_seen(steps).items()
        }

    def _dealt(self, step: int, rows: range) -> Iterator[tuple[str, int]]:
        for row in ((step - 1) * self._batch_size + row for row in rows):
            if self._switch is None or row < self._switch:
                yield self.stable.deal(row)
            else:
                name, position = self.decay.deal(row - self._switch)
                yield name, self._before_switch.get(name, 0) + position

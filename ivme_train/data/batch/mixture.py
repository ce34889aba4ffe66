"""The batch of each step: a pure function of the seed, the step and the sources' weights.

Rows are dealt out to the sources in proportion, never drawn by chance, so the shares hold at
every step.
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
    """Rows of a batch. The inputs are ids[:, :-1], and the targets are the scored ids[:, 1:]."""

    ids: NDArray[np.int64]  # [rows, seq_len + 1]
    loss_mask: NDArray[np.bool_]  # [rows, seq_len + 1]
    # [rows, seq_len], counted from 0 in each packed conversation. None if no source has any.
    positions: NDArray[np.int64] | None


class Dealer:
    """Deals rows out to sources. It halves the sources, and divides the rows between the halves."""

    def __init__(self, weights: dict[str, Fraction]) -> None:
        self._names = list(weights)
        self.shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        if len(weights) > 1:
            middle = len(weights) // 2
            first, second = self._names[:middle], self._names[middle:]
            self._first = Dealer({name: weights[name] for name in first})
            self._second = Dealer({name: weights[name] for name in second})
            first_share = sum(self.shares[name] for name in first)
            self._numerator, self._denominator = first_share.as_integer_ratio()

    def deal(self, row: int) -> tuple[str, int]:
        """Return a row's source, and how many earlier rows that source has had."""
        if len(self._names) == 1:
            return self._names[0], row
        earlier = self._in_first_half(row)
        if self._in_first_half(row + 1) > earlier:
            return self._first.deal(earlier)
        return self._second.deal(row - earlier)

    def counts(self, rows: int) -> dict[str, int]:
        """Return how many of the first `rows` rows each source gets."""
        if len(self._names) == 1:
            return {self._names[0]: rows}
        first = self._in_first_half(rows)
        return self._first.counts(first) | self._second.counts(rows - first)

    def _in_first_half(self, rows: int) -> int:
        """Return the first half's share of `rows`, rounded to the nearest row."""
        return (2 * rows * self._numerator + self._denominator) // (2 * self._denominator)


class Mixture:
    """The batches of a run, drawn from its sources by their weights."""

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
        self.stable = Dealer(config.shares(False, data.train_tokens))
        self.decay = Dealer(config.shares(True, data.train_tokens))
        self.batches = {
            name: Batches(
                own.tokens("train"), seq_len, seed, config.shift_windows, own.loss_mask("train")
            )
            for name, own in data.sources.items()
        }
        self._batch_size = batch_size
        self._switch_row = None if switch is None else switch * batch_size
        self._before_switch = self.stable.counts(self._switch_row or 0)
        self._starts = {
            name: starts for name, own in data.sources.items() if (starts := own.starts("train"))
        }

    def batch(self, step: int, rows: range) -> Rows:
        """Return these rows of a step's batch. Steps count from 1."""
        dealt = list(self._dealt(step, rows))
        windows = [self.batches[name].window(position) for name, position in dealt]
        ids = np.array([window.ids for window in windows], np.int64)
        loss_mask = np.array([window.loss_mask for window in windows])
        positions = self._positions(dealt, ids.shape[1] - 1) if self._starts else None
        return Rows(ids, loss_mask, positions)

    def windows_seen(self, steps: int) -> dict[str, int]:
        """Return how many windows of each source the first `steps` steps read."""
        rows = steps * self._batch_size
        stable_rows = rows if self._switch_row is None else min(rows, self._switch_row)
        phases = self.stable.counts(stable_rows), self.decay.counts(rows - stable_rows)
        return {name: sum(counts.get(name, 0) for counts in phases) for name in self.batches}

    def epochs(self, steps: int) -> dict[str, float]:
        """Return how often the first `steps` steps go through each source."""
        seen = self.windows_seen(steps)
        return {name: seen[name] / batches.windows for name, batches in self.batches.items()}

    def _dealt(self, step: int, rows: range) -> Iterator[tuple[str, int]]:
        """Yield each row's source, and the row's position among that source's windows."""
        for row_in_batch in rows:
            row = (step - 1) * self._batch_size + row_in_batch
            if self._switch_row is None or row < self._switch_row:
                yield self.stable.deal(row)
            else:
                name, position = self.decay.deal(row - self._switch_row)
                yield name, self._before_switch.get(name, 0) + position

    def _positions(self, dealt: list[tuple[str, int]], seq_len: int) -> NDArray[np.int64]:
        """Return each input's distance from the start of its conversation, or of its row."""
        is_start = np.zeros((len(dealt), seq_len), bool)
        for row, (name, position) in enumerate(dealt):
            if name in self._starts:
                start = self.batches[name].start(position)
                is_start[row] = self._starts[name][start : start + seq_len]
        columns = np.arange(seq_len)
        latest_start = np.maximum.accumulate(np.where(is_start, columns, 0), axis=1)
        return np.asarray(columns - latest_start, np.int64)

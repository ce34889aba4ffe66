"""The optimizer of n-gram tables, for stored runs that use it."""

from __future__ import annotations

import torch
from torch.optim.optimizer import ParamsT


class RowwiseAdagrad(torch.optim.Optimizer):
    """Divides each row's gradient by the root of its summed mean squares.

    The sum fades by `beta` whenever its row is used. Rows without a gradient are left alone.
    """

    def __init__(self, params: ParamsT, lr: float, beta: float) -> None:
        super().__init__(params, {"lr": lr, "beta": beta, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update the rows that the batch used."""
        for group in self.param_groups:
            for table in group["params"]:
                sums = self.state[table].setdefault("row_squares", table.new_zeros(len(table)))
                rows = table.grad.any(dim=1).nonzero().flatten()
                gradient = table.grad[rows]
                sums[rows] = sums[rows] * group["beta"] + gradient.square().mean(1)
                table[rows] *= 1 - group["lr"] * group["weight_decay"]
                table[rows] -= group["lr"] * gradient / (sums[rows].sqrt() + 1e-12)[:, None]

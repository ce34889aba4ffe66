"""An optimizer for large tables, whose step costs in proportion to the rows that were used."""

from __future__ import annotations

import torch
from torch.optim.optimizer import ParamsT


class RowwiseAdagrad(torch.optim.Optimizer):
    """Divides a row's gradient by the root of its summed mean squares.

    So a rare row takes a full step when it is first used, and a common one settles like a running
    average. The sum fades by `beta` at each use, which keeps common rows learning.
    """

    def __init__(self, params: ParamsT, beta: float, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": 0.0, "beta": beta, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for table in (table for table in group["params"] if table.grad is not None):
                state = self.state[table]
                if not state:
                    state["row_squares"] = table.new_zeros(len(table))
                gradient = table.grad.to_sparse(1).coalesce()
                rows, values = gradient.indices()[0], gradient.values()
                squares = state["row_squares"][rows] * group["beta"] + values.square().mean(1)
                state["row_squares"][rows] = squares
                if group["weight_decay"]:
                    table[rows] *= 1 - group["lr"] * group["weight_decay"]
                table.index_add_(
                    0, rows, values * (-group["lr"] / (squares.sqrt() + 1e-12))[:, None]
                )

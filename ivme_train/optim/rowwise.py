"""An optimizer for large tables, whose step costs in proportion to the rows that were used."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from ivme_train.optim.groups import Group


class RowwiseAdagrad(torch.optim.Optimizer):
    """Divides a row's gradient by the root of its summed mean squares.

    So a rare row takes a full step when it is first used, and a common one settles like a running
    average. The sum fades by `beta` at each use, which keeps common rows learning.
    """

    found_inf: Tensor | None = None  # as for torch's fused optimizers: 1 on the device skips a step

    def __init__(self, params: ParamsT, beta: float, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": 0.0, "beta": beta, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for table in group["params"]:
                if table.grad is not None:
                    if not self.state[table]:
                        self.state[table]["row_squares"] = table.new_zeros(len(table))
                    update = self._update_used_rows if table.is_cpu else self._update_all_rows
                    update(table, table.grad, self.state[table]["row_squares"], group)

    def _update_used_rows(
        self, table: Tensor, gradient: Tensor, sums: Tensor, group: dict[str, Any]
    ) -> None:
        gradient = gradient.to_sparse(1).coalesce()
        rows, values = gradient.indices()[0], gradient.values()
        sums[rows] = squares = sums[rows] * group["beta"] + values.square().mean(1)
        if group["weight_decay"]:
            table[rows] *= 1 - group["lr"] * group["weight_decay"]
        table.index_add_(0, rows, values * (-group["lr"] / (squares.sqrt() + 1e-12))[:, None])

    def _update_all_rows(
        self, table: Tensor, gradient: Tensor, sums: Tensor, group: dict[str, Any]
    ) -> None:
        """The same with a mask, because listing the used rows would wait for a GPU."""
        if self.found_inf is not None:
            gradient = torch.where(self.found_inf > 0, 0, gradient)
        squares = torch.linalg.vector_norm(gradient, dim=1).square() / table.size(1)
        used = squares > 0
        sums.copy_(torch.where(used, sums * group["beta"] + squares, sums))
        if group["weight_decay"]:
            table *= torch.where(used, 1 - group["lr"] * group["weight_decay"], 1)[:, None]
        table.addcmul_(gradient, (-group["lr"] / (sums.sqrt() + 1e-12))[:, None])


def use_sparse_gradients(model: nn.Module, groups: list[Group]) -> None:
    """On a CPU, the gradient of a table that this optimizer steps lists only the rows used."""
    own = {p for g in groups if g.rule.optimizer == "rowwise" for p in g.parameters.values()}
    for module in model.modules():
        if isinstance(module, nn.EmbeddingBag):
            module.sparse = module.weight in own and module.weight.is_cpu


def sparse_parameters(model: nn.Module) -> list[Tensor]:
    return [m.weight for m in model.modules() if isinstance(m, nn.EmbeddingBag) and m.sparse]

"""Where the kernels put gradients: in a weight's own, or in a list of a table's rows."""

from __future__ import annotations

import torch
from torch import Tensor

from ivme_train.runtime.kernels import call


def table_gradient(
    table: Tensor, ids: Tensor, d_rows: Tensor, scale: float, dtype: torch.dtype
) -> Tensor:
    """Return a table's sparse gradient times `scale`, given the gradient of its rows at `ids`."""
    size, width = table.shape
    ids = ids.contiguous()
    distinct = torch.empty(size, dtype=torch.int64)
    place_of = torch.empty(size, dtype=torch.int32)
    count = call("distinct_rows", dtype, ids.numel(), ids, size, distinct, place_of)
    sums = torch.empty(count, width)
    rows = (ids.numel(), width, ids, d_rows.contiguous(), d_rows.dtype == torch.float32)
    call("sum_rows", dtype, *rows, scale, place_of, count, sums)
    return torch.sparse_coo_tensor(
        distinct[None, :count], sums, (size, width), is_coalesced=True, check_invariants=False
    )


def dense_gradient(weight: Tensor | None) -> Tensor | None:
    """Return the gradient to which a kernel adds, or None for a weight that is frozen or absent."""
    if weight is None or not weight.requires_grad:
        return None
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad

"""Muon's update: momentum, orthogonalised.

A weight matrix's gradient is dominated by a few directions. Setting all singular values of the
update to about 1 lets the weak directions learn as fast as the strong ones.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ivme_train.optim.newton_schulz import orthogonality_error, zeropower_via_newtonschulz5

ROW_MOMENTUM = 0.95


def muon_update(
    weights: list[Tensor],
    states: list[dict[str, Tensor]],
    group: dict[str, Any],
    skip: Tensor | None,
    errors: dict[Tensor, Tensor] | None,
) -> None:
    """Steps matrices of one shape together. `errors` receives each one's orthogonality error."""
    grads = [weight.grad for weight in weights if weight.grad is not None]
    momenta = [state["momentum_buffer"] for state in states]
    (rows, cols), lr, decay = weights[0].shape, group["lr"], group["momentum"]
    if skip is not None:  # with no gradient, decay or rate, nothing changes
        grads = list(torch.where(skip, 0, torch.stack(grads)).unbind())
        lr, decay = torch.where(skip, 0, lr), torch.where(skip, 1, decay)

    torch._foreach_mul_(momenta, decay)
    torch._foreach_add_(momenta, grads)
    if group["nesterov"]:
        momenta = list(torch._foreach_add(grads, momenta, alpha=group["momentum"]))
    stack = torch.stack(momenta) if len(weights) > 1 else momenta[0]
    dtype = group["dtype"] and getattr(torch, group["dtype"])
    updates = zeropower_via_newtonschulz5(stack, group["ns_steps"], dtype=dtype)
    if errors is not None:
        errors.update(zip(weights, orthogonality_error(updates).reshape(-1), strict=True))
    updates = updates.to(weights[0].dtype).reshape(-1, rows, cols)
    if group["normalize_rows"]:
        _normalize_rows(updates, [state["row_squares"] for state in states], skip)

    by_shape = group["scale"] == "shape"
    scale = math.sqrt(max(1, rows / cols)) if by_shape else 0.2 * math.sqrt(max(rows, cols))
    if group["weight_decay"]:
        torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
    if isinstance(lr, Tensor):
        torch._foreach_sub_(weights, (updates * (lr * scale)).unbind())
    else:
        torch._foreach_add_(weights, updates.unbind(), alpha=-lr * scale)


def _normalize_rows(updates: Tensor, running: list[Tensor], skip: Tensor | None) -> None:
    """Divides each row by its running size, and keeps each matrix's norm (NorMuon)."""
    squares = torch.linalg.vector_norm(updates, dim=-1, keepdim=True).square()
    if skip is not None:
        squares = torch.where(skip, torch.stack(running), squares)
    torch._foreach_lerp_(running, squares.unbind(), 1 - ROW_MOMENTUM)
    factors = (torch.stack(running).float() + 1e-20).rsqrt()
    before, after = (part.sum(1, keepdim=True) for part in (squares, squares * factors**2))
    updates *= factors * (before / (after + 1e-20)).sqrt()

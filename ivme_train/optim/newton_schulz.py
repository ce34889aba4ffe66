"""The Newton-Schulz iteration, which orthogonalises a matrix with matrix products alone.

Each step applies the odd polynomial a x + b x^3 + c x^5 to every singular value and leaves the
singular vectors alone. The coefficients are Keller Jordan's (github.com/KellerJordan/Muon). They
lift small values quickly, at the price of landing between about 0.7 and 1.2 and not on 1.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ivme_train.errors import InputError
from ivme_train.runtime.cores import fastest_dtype

A, B, C = 3.4445, -4.7750, 2.0315


@torch.no_grad()
def zeropower_via_newtonschulz5(
    G: Tensor, steps: int = 5, *, dtype: torch.dtype | None = None
) -> Tensor:
    """Return G with its singular values pushed towards 1. G is a matrix or a stack of matrices.

    The work and the result are in `dtype`: by default bf16 where it is native, else fp32.
    """
    if G.ndim not in (2, 3):
        raise InputError(f"Newton-Schulz needs a matrix, not a tensor of shape {tuple(G.shape)}.")
    if steps < 1:
        raise InputError(f"Newton-Schulz needs at least 1 step, not {steps}.")
    G = G.to(torch.promote_types(G.dtype, torch.float32))
    # The Frobenius norm bounds every singular value, so they all start in [0, 1].
    x: Tensor = G / (torch.linalg.vector_norm(G, dim=(-2, -1), keepdim=True) + 1e-7)
    x = x.to(dtype or fastest_dtype(G.device))
    is_tall = x.size(-2) > x.size(-1)
    if is_tall:  # The Gram matrix x x^T is then the smaller of the two.
        x = x.mT
    # A wide matrix takes its steps two at a time, which costs less and gives the same result.
    pairs = steps // 2 if x.size(-1) > 1.5 * x.size(-2) else 0
    for _ in range(pairs):
        x = _two_steps(x)
    for _ in range(steps - 2 * pairs):
        x = _add_product(A, x, _polynomial(x @ x.mT), x)  # a x + (b S + c S^2) x, with S = x x^T
    return x.mT.contiguous() if is_tall else x


def _two_steps(x: Tensor) -> Tensor:
    """Take two steps with two products that involve the wide matrix, instead of four.

    A step multiplies x by a polynomial in its small Gram matrix, so the next Gram matrix follows
    without x (github.com/Dao-AILab/gram-newton-schulz). Chaining more than two steps this way
    is less accurate in bf16 than the plain iteration.
    """
    gram = x @ x.mT
    first = _polynomial(gram)
    half = _add_product(A, gram, gram, first)
    second = _polynomial(_add_product(A, half, first, half))
    first.diagonal(dim1=-2, dim2=-1).add_(A)
    return _add_product(A, first, second, first) @ x


def _polynomial(gram: Tensor) -> Tensor:
    """Return b S + c S^2 for the Gram matrix S."""
    return _add_product(B, gram, gram, gram, C)


def _add_product(beta: float, z: Tensor, left: Tensor, right: Tensor, alpha: float = 1) -> Tensor:
    """Return beta * z + alpha * left @ right, rounded only once."""
    fused = torch.addmm if z.ndim == 2 else torch.baddbmm
    return fused(z, left, right, beta=beta, alpha=alpha)


def orthogonality_error(x: Tensor) -> Tensor:
    """Return |X X^T - I| / sqrt(size) on the short side: 0 if X is orthogonal, 1 if it is zero."""
    x = x.mT if x.size(-2) > x.size(-1) else x
    gram = (x @ x.mT).float()
    gram.diagonal(dim1=-2, dim2=-1).sub_(1)
    error: Tensor = torch.linalg.matrix_norm(gram) / gram.size(-1) ** 0.5
    return error

"""The Newton-Schulz iteration, which orthogonalises a matrix with matrix products alone.

Each step applies the odd polynomial a x + b x^3 + c x^5 to every singular value and leaves the
singular vectors alone. The choice of (a, b, c) decides how quickly small values are lifted, and how
near to 1 they land.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ivme_train.config.checks import check
from ivme_train.config.optim import Coefficients
from ivme_train.errors import InputError
from ivme_train.runtime.cores import fastest_dtype

Triple = tuple[float, float, float]

# Keller Jordan's (github.com/KellerJordan/Muon), the same at every step. They lift small values
# quickly, at the price of landing between about 0.7 and 1.2 and not on 1.
QUINTIC = (3.4445, -4.7750, 2.0315)

# Polar Express (Amsel, Persson, Musco and Gower, arXiv:2505.16932). Each polynomial is the best one
# for the range of values that the steps before it leave. The last is repeated, and converges to 1.
POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
# Rounding can push a value just past a polynomial's range, from where it would grow without limit.
# As in the paper, the matrix and the input of each polynomial but the last are divided by this.
POLAR_EXPRESS_SAFETY = 1.01


def coefficients_by_step(coefficients: Coefficients, steps: int) -> list[Triple]:
    """Return the (a, b, c) of each step. A list of them has its own length, whatever `steps` is."""
    if coefficients == "quintic":
        return [QUINTIC] * steps
    if coefficients != "polar_express":
        return list(check(Coefficients, coefficients, "coefficients"))
    *early, final = POLAR_EXPRESS
    triples = [_on_smaller_input(triple) for triple in early] + [final] * steps
    return [_on_smaller_input(triples[0]), *triples[1:steps]]


def _on_smaller_input(triple: Triple) -> Triple:
    """Return the coefficients of p(x / POLAR_EXPRESS_SAFETY), given those of p(x)."""
    a, b, c = triple
    return a / POLAR_EXPRESS_SAFETY, b / POLAR_EXPRESS_SAFETY**3, c / POLAR_EXPRESS_SAFETY**5


@torch.no_grad()
def zeropower_via_newtonschulz5(
    G: Tensor,
    steps: int = 5,
    *,
    dtype: torch.dtype | None = None,
    coefficients: Coefficients = "quintic",
) -> Tensor:
    """Return G with its singular values pushed towards 1. G is a matrix or a stack of matrices.

    The work and the result are in `dtype`: by default bf16 where it is native, else fp32.
    `coefficients` is "quintic", "polar_express", or a list with the (a, b, c) of each step.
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
    triples = coefficients_by_step(coefficients, steps)
    # A wide matrix takes its steps two at a time, which costs less and gives the same result.
    # Steeper polynomials than the quintic would magnify the rounding of 16 bits too much for that.
    is_precise = coefficients == "quintic" or x.dtype.itemsize > 2
    pairs = len(triples) // 2 if is_precise and x.size(-1) > 1.5 * x.size(-2) else 0
    for pair in range(pairs):
        x = _two_steps(x, triples[2 * pair], triples[2 * pair + 1])
    for a, b, c in triples[2 * pairs :]:
        gram = x @ x.mT
        x = _add_product(a, x, _add_product(b, gram, gram, gram, c), x)  # a x + (b S + c S^2) x
    return x.mT.contiguous() if is_tall else x


def _two_steps(x: Tensor, first_step: Triple, second_step: Triple) -> Tensor:
    """Take two steps with two products that involve the wide matrix, instead of four.

    A step multiplies x by a polynomial in its small Gram matrix, so the next Gram matrix follows
    without x (github.com/Dao-AILab/gram-newton-schulz). Chaining more than two steps this way
    is less accurate in bf16 than the plain iteration.
    """
    a1, b1, c1 = first_step
    a2, b2, c2 = second_step
    gram = x @ x.mT
    first = _add_product(b1, gram, gram, gram, c1)
    half = _add_product(a1, gram, gram, first)
    next_gram = _add_product(a1, half, first, half)
    second = _add_product(b2, next_gram, next_gram, next_gram, c2)
    first.diagonal(dim1=-2, dim2=-1).add_(a1)
    return _add_product(a2, first, second, first) @ x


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

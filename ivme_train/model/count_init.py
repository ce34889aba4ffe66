"""First weights that are computed from counts of the training text, instead of drawn at random.

A smoothed bigram model has the logits log p(next) + log(1 + count / expected count), up to a
constant for each row. The second term is a sparse matrix, and its truncated SVD gives an embedding
and a head whose product is close to it. So the network starts as a bigram model, in which tokens
that are used alike lie close together (compare Levy and Goldberg, NeurIPS 2014).

An induction head predicts what followed the current token earlier in the window (arXiv:2209.11895).
A small model takes millions of tokens to learn one, so we wire one in from the start. It needs
short vectors that identify a token, which we call codes. The residual stream is then laid out as:

    | R channels: the bigram model | N: the previous token's code | N: the copied token's code |

Shapes: V vocabulary, R the bigram model's channels, N the channels of a code.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ivme_train.config.model import ModelConfig

SMOOTHING = 0.37  # A pair counts as rare below this share of its expected count.
PSEUDO_COUNTS = 100  # These are added to each token's count, so that a rare token claims little.
FREQUENCY_POWER = 0.25  # This sets how much more closely the SVD fits the common tokens.
POWER_ITERATIONS = 2  # Of the randomized SVD.
SPARE_RANK = 16  # The randomized SVD finds this many more directions than it keeps.
CONSTANT = 0.3  # The size of the embedding's constant channel, relative to a row's length.
# The embedding's root mean square. At much less, the blocks' first updates would drown it.
EMBEDDING_SCALE = 0.15
CODE_SHARE = 3 / 16  # The share of the width that one code takes.
COPY_LOGIT = 3.0  # What the logit of a copied token gains.
SHARPNESS = 1.15  # The first gain of the norms on the queries and the keys.

Weights = dict[str, Tensor]
Product = Callable[[Tensor], Tensor]  # Multiplies some fixed matrix with the one that it is given.


def start_from_counts(
    weights: Weights, config: ModelConfig, tokens: Tensor, induction_head: bool, seed: int
) -> None:
    """Turn random `weights` into a bigram model of `tokens`, in place.

    `tokens` is a sample of the training text, on any device.
    """
    generator = torch.Generator().manual_seed(seed)
    counts = torch.bincount(tokens, minlength=config.vocab_size) + 0.5
    code_size = 0
    if induction_head:
        # A code must fit in the half of a head that RoPE turns most slowly, in whole pairs.
        code_size = 2 * int(min(CODE_SHARE * config.width, config.head_dim / 2) / 2)
    rank = config.width - 2 * code_size
    embedding, head = bigram_tables(tokens, counts, rank, generator)
    # The final norm lengthens a row that is zero in the codes' channels, so the head shrinks.
    weights["lm_head.weight"] = F.pad(head * (rank / config.width) ** 0.5, (0, 2 * code_size))
    weights["embed.weight"] = F.pad(EMBEDDING_SCALE * embedding, (0, 2 * code_size))
    if code_size:
        keys, values = _code_projections(embedding, counts.cpu(), code_size, generator)
        _add_induction_head(weights, config, embedding, keys, values)


def bigram_tables(
    tokens: Tensor, counts: Tensor, width: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return an embedding and a head, each [V, R], whose product gives the bigram logits.

    The embedding's mean square is about 1.
    """
    vocab_size = len(counts)
    unigram = counts / counts.sum()

    # Count each pair of neighbours, and compare that with what chance would give.
    # The host counts, because MPS gets the counts of a long tensor wrong (pytorch#111173).
    codes = (tokens[:-1].long() * vocab_size + tokens[1:]).cpu()
    pairs, seen = (part.to(tokens.device) for part in torch.unique(codes, return_counts=True))
    first, second = pairs // vocab_size, pairs % vocab_size
    expected = (counts[first] + PSEUDO_COUNTS) * unigram[second]
    importance = unigram**FREQUENCY_POWER
    values = torch.log1p(seen / (SMOOTHING * expected)) * importance[first] * importance[second]

    # Factor that matrix, and undo the weighting by importance.
    matrix = _sparse_matrix(first, second, values, vocab_size)
    transposed = _sparse_matrix(second, first, values, vocab_size)
    factors = _low_rank(matrix, transposed, vocab_size, width - 1, generator)
    unigram, importance = unigram.cpu(), importance.cpu()
    left, right = (factor / importance[:, None] for factor in factors)

    # The final norm gives every row of the embedding one length, so the head takes over its scale.
    right = (right - unigram @ right) * (unigram @ left.square().mean(1)).sqrt()
    left = F.normalize(left, dim=1) * width**0.5

    # The first channel is constant, and carries the unigram's logits as a bias would.
    constant = CONSTANT * width**0.5
    bias = unigram.log() - unigram.log().mean()
    embedding = F.pad(left, (1, 0), value=constant)
    head = torch.cat([bias[:, None] / constant, right], dim=1)
    return embedding, head


def _sparse_matrix(rows: Tensor, columns: Tensor, values: Tensor, size: int) -> Product:
    """Return the product with a sparse matrix. It uses embedding_bag, which every device has."""
    rows, order = rows.sort(stable=True)
    starts = torch.searchsorted(rows, torch.arange(size, device=rows.device))
    columns, values = columns[order], values[order]
    return lambda dense: F.embedding_bag(
        columns, dense.to(values.device).contiguous(), starts, mode="sum", per_sample_weights=values
    ).cpu()


def _low_rank(
    matrix: Product, transposed: Product, size: int, rank: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return two [size, rank] factors of a square matrix, by randomized SVD (arXiv:0909.4061)."""
    product = torch.randn(size, rank + SPARE_RANK, generator=generator)
    for _ in range(1 + POWER_ITERATIONS):
        basis = torch.linalg.qr(matrix(product)).Q
        product = transposed(basis)
    right, singular, rotation = torch.linalg.svd(product, full_matrices=False)
    factors = (side * singular.sqrt() for side in (basis @ rotation.T, right))
    left, right = (F.pad(side, (0, rank - side.size(1))) for side in factors)
    return left, right


def _code_projections(
    embedding: Tensor, counts: Tensor, size: int, generator: torch.Generator
) -> list[Tensor]:
    """Return two [N, R] projections that turn a token's embedding into a code.

    They are random directions after whitening, which keeps similar tokens from sharing a code.
    """
    importance = counts.sqrt() / counts.sqrt().sum()
    mean = importance @ embedding[:, 1:]
    centred = embedding[:, 1:] - mean
    variances, axes = torch.linalg.eigh(centred.T @ (importance[:, None] * centred))
    directions = torch.linalg.qr(torch.randn(len(axes), 2 * size, generator=generator)).Q
    # A tiny text leaves some axes without variance, and those must not be magnified.
    projection = (axes * variances.clamp(min=0.01).rsqrt()) @ directions
    centring = -mean @ projection / embedding[0, 0]  # The constant channel supplies this.
    return list(torch.cat([centring[None], projection]).T.chunk(2))


def _add_induction_head(
    weights: Weights, config: ModelConfig, embedding: Tensor, keys: Tensor, values: Tensor
) -> None:
    """Wire the first convolution and the attention after it into an induction head.

    `keys` gives the code by which tokens are matched, and `values` the code that is copied.
    """
    size, rank = keys.shape
    own, previous, copied = slice(rank), slice(rank, rank + size), slice(rank + size, None)
    identity = torch.eye(size)
    undo_norm = (rank / config.width) ** 0.5  # The norm lengthens rows whose codes are still zero.
    kinds = config.layer_kinds
    convolution = f"blocks.{kinds.index('c')}.conv"
    attention = f"blocks.{kinds.index('a', kinds.index('c'))}.attn"

    # The convolution writes the previous token's code. The constant channel holds its gates open.
    for gate in ("in_gate", "out_gate"):
        weights[f"{convolution}.{gate}.weight"][:size, 0] += undo_norm / embedding[0, 0]
    weights[f"{convolution}.value.weight"][:size, own] += undo_norm * keys
    weights[f"{convolution}.taps.weight"][:, 0, :size] = torch.tensor([[0], [1], [0]])
    weights[f"{convolution}.out.weight"][previous, :size] += EMBEDDING_SCALE * identity

    # The first head looks for positions whose previous token is the current one. It uses the
    # dimensions that RoPE turns most slowly, so that a match counts at any distance.
    slowest = torch.arange(config.head_dim).view(2, -1)[:, -size // 2 :].flatten()
    weights[f"{attention}.q.weight"][slowest, own] += keys
    weights[f"{attention}.k.weight"][slowest, previous] += identity
    for norm in ("q_norm", "k_norm"):
        weights[f"{attention}.{norm}.weight"] *= SHARPNESS

    # It writes the code of the token that it finds there, and the output head reads that code.
    weights[f"{attention}.v.weight"][:size, own] += values
    weights[f"{attention}.out.weight"][copied, :size] += EMBEDDING_SCALE * identity
    codes = F.normalize(embedding @ values.T, dim=1)
    weights["lm_head.weight"][:, copied] = COPY_LOGIT / size**0.5 * codes

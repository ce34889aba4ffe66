"""First weights that count: the bigrams of the training text, and those of the window so far.

A smoothed bigram model has the logits log p(next) + log(1 + count / expected count), up to a
constant for each row. The second term is a sparse matrix, and its truncated SVD gives an embedding
and a head whose product is close to it. So the network starts as a bigram model, in which tokens
that are used alike lie close together (compare Levy and Goldberg, NeurIPS 2014).

An induction head predicts what followed the current token earlier in the window (arXiv:2209.11895).
A small model takes millions of tokens to find one, so it starts with one instead.

Shapes: V vocabulary, C width, D head dimension, R the bigram model's channels, N those of a code.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ivme_train.config.model import ModelConfig

SMOOTHING = 0.37  # the share of its expected count below which a pair counts as rare
PSEUDO_COUNTS = 100  # that are added to each token's count, so that a rare one claims little
FREQUENCY_POWER = 0.25  # how much more closely the SVD fits common tokens
POWER_ITERATIONS, SPARE_RANK = 2, 16
CONSTANT = 0.3  # the length of the embedding's constant channel, beside that of the others
# The embedding's size. Much less, and the first updates of the blocks would drown it.
EMBEDDING_SCALE = 0.15
CODE_SHARE = 3 / 16  # of the width
COPY_LOGIT = 3.0  # that a copied token gains
SHARPNESS = 1.15  # the first gain of the queries and the keys

Weights = dict[str, Tensor]
Product = Callable[[Tensor], Tensor]  # of some matrix with the one that is passed in


def start_from_counts(
    weights: Weights, config: ModelConfig, tokens: Tensor, copies: bool, seed: int
) -> None:
    """Changes random `weights` in place. `tokens` may be on any device."""
    generator = torch.Generator().manual_seed(seed)
    counts = torch.bincount(tokens, minlength=config.vocab_size) + 0.5
    # The code must fit in the half of a head that RoPE turns most slowly, which is whole pairs.
    size = 2 * int(min(CODE_SHARE * config.width, config.head_dim / 2) / 2) if copies else 0
    rank = config.width - 2 * size
    embedding, head = bigram_tables(tokens, counts, rank, generator)
    # The final norm lengthens a row that is zero in the other channels, so the head shrinks.
    weights["lm_head.weight"] = F.pad(head * (rank / config.width) ** 0.5, (0, 2 * size))
    weights["embed.weight"] = F.pad(EMBEDDING_SCALE * embedding, (0, 2 * size))
    if size:
        keys, values = _codes(embedding, counts.cpu(), size, generator)
        _add_induction_head(weights, config, embedding, keys, values)


def bigram_tables(
    tokens: Tensor, counts: Tensor, width: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """An embedding whose mean square is about 1, and a head, each [V, R]."""
    size, unigram = len(counts), counts / counts.sum()
    pairs, seen = torch.unique(tokens[:-1].long() * size + tokens[1:], return_counts=True)
    first, second = pairs // size, pairs % size
    expected = (counts[first] + PSEUDO_COUNTS) * unigram[second]
    importance = unigram**FREQUENCY_POWER
    values = torch.log1p(seen / (SMOOTHING * expected)) * importance[first] * importance[second]
    matrix = _sparse_matrix(first, second, values, size)
    transposed = _sparse_matrix(second, first, values, size)
    factors = _low_rank(matrix, transposed, size, width - 1, generator)
    unigram, importance = unigram.cpu(), importance.cpu()
    left, right = (factor / importance[:, None] for factor in factors)
    # The final norm gives every row of the embedding one length, so the head takes over its scale.
    right = (right - unigram @ right) * (unigram @ left.square().mean(1)).sqrt()
    left = F.normalize(left, dim=1) * width**0.5
    # The first channel is constant, and carries the unigram's logits as a bias would.
    constant, bias = CONSTANT * width**0.5, unigram.log() - unigram.log().mean()
    embedding = F.pad(left, (1, 0), value=constant)
    return embedding, torch.cat([bias[:, None] / constant, right], dim=1)


def _sparse_matrix(rows: Tensor, columns: Tensor, values: Tensor, size: int) -> Product:
    """Multiplies on the entries' device, with a kernel that every device has."""
    rows, order = rows.sort(stable=True)
    starts = torch.searchsorted(rows, torch.arange(size, device=rows.device))
    columns, values = columns[order], values[order]
    return lambda dense: F.embedding_bag(
        columns, dense.to(values.device).contiguous(), starts, mode="sum", per_sample_weights=values
    ).cpu()


def _low_rank(
    matrix: Product, transposed: Product, size: int, rank: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Two [size, rank] factors of a square matrix, by randomized SVD (arXiv:0909.4061)."""
    product = torch.randn(size, rank + SPARE_RANK, generator=generator)
    for _ in range(1 + POWER_ITERATIONS):
        basis = torch.linalg.qr(matrix(product)).Q
        product = transposed(basis)
    right, singular, rotation = torch.linalg.svd(product, full_matrices=False)
    factors = (side * singular.sqrt() for side in (basis @ rotation.T, right))
    left, right = (F.pad(side, (0, rank - side.size(1))) for side in factors)
    return left, right


def _codes(
    embedding: Tensor, counts: Tensor, size: int, generator: torch.Generator
) -> list[Tensor]:
    """Two [N, R] projections of the embedding, under which different tokens are unrelated.

    They are random directions after whitening, which keeps similar tokens from sharing a code.
    """
    importance = counts.sqrt() / counts.sqrt().sum()
    mean = importance @ embedding[:, 1:]
    centred = embedding[:, 1:] - mean
    variances, axes = torch.linalg.eigh(centred.T @ (importance[:, None] * centred))
    directions = torch.linalg.qr(torch.randn(len(axes), 2 * size, generator=generator)).Q
    # A tiny text leaves some axes without variance, and those must not be magnified.
    projection = (axes * variances.clamp(min=0.01).rsqrt()) @ directions
    centring = -mean @ projection / embedding[0, 0]  # which the constant channel supplies
    return list(torch.cat([centring[None], projection]).T.chunk(2))


def _add_induction_head(
    weights: Weights, config: ModelConfig, embedding: Tensor, keys: Tensor, values: Tensor
) -> None:
    """The residual stream's last channels hold two codes: the previous token's and the copy's."""
    (size, rank), kinds, head_dim = keys.shape, config.layer_kinds, config.head_dim
    own, previous, copied = slice(rank), slice(rank, rank + size), slice(rank + size, None)
    identity, unnormed = torch.eye(size), (rank / config.width) ** 0.5
    convolution = f"blocks.{kinds.index('c')}.conv"
    attention = f"blocks.{kinds.index('a', kinds.index('c'))}.attn"

    # The convolution writes the previous token's code. The constant channel holds its gates open.
    for gate in ("in_gate", "out_gate"):
        weights[f"{convolution}.{gate}.weight"][:size, 0] += unnormed / embedding[0, 0]
    weights[f"{convolution}.value.weight"][:size, own] += unnormed * keys
    weights[f"{convolution}.taps.weight"][:, 0, :size] = torch.tensor([[0], [1], [0]])
    weights[f"{convolution}.out.weight"][previous, :size] += EMBEDDING_SCALE * identity

    # The first head looks for positions whose previous token is the current one. It uses the
    # dimensions that RoPE turns most slowly, so that a match counts at any distance.
    slowest = torch.arange(head_dim).view(2, -1)[:, -size // 2 :].flatten()
    weights[f"{attention}.q.weight"][slowest, own] += keys
    weights[f"{attention}.k.weight"][slowest, previous] += identity
    for norm in ("q_norm", "k_norm"):
        weights[f"{attention}.{norm}.weight"] *= SHARPNESS

    # It writes the code of the token that it finds there, and the output head reads that code.
    weights[f"{attention}.v.weight"][:size, own] += values
    weights[f"{attention}.out.weight"][copied, :size] += EMBEDDING_SCALE * identity
    codes = F.normalize(embedding @ values.T, dim=1)
    weights["lm_head.weight"][:, copied] = COPY_LOGIT / size**0.5 * codes

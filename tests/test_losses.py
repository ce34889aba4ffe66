"""The training losses and their gradients, against torch's cross-entropy in float64."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL, config_of
from test_counts import markov_text

from ivme_train.training.batch import IGNORE_INDEX, Batch
from ivme_train.training.losses.cross_entropy import CrossEntropy, chunk_loss
from ivme_train.training.losses.sampled_softmax import SampledSoftmax

TEXT = markov_text(20_000, 320)[0]
WINDOWS = TEXT[:99].view(3, 33)
TARGETS = WINDOWS[:, 1:].masked_fill(torch.arange(32) > 28, IGNORE_INDEX)
BATCH = Batch({"ids": WINDOWS[:, :-1]}, {"ids": TARGETS}, {})
GENERATOR = torch.Generator().manual_seed(1)
HEAD = (0.2 * torch.randn(320, 16, generator=GENERATOR)).requires_grad_()
HIDDEN = torch.randn(3, 32, 16, generator=GENERATOR).requires_grad_()


def sampled(samples, neighbors, text=TEXT, *overrides):
    settings = [f"softmax_samples={samples}", f"counts.neighbors={neighbors}", *overrides]
    return SampledSoftmax(text, torch.ones_like(text).bool(), config_of(*SMALL, *settings))


def loss_and_gradients(objective, step=1, rows=slice(None), transform=None):
    model = SimpleNamespace(head=HEAD, transform_logits=transform)
    loss = objective.loss(model, HIDDEN[rows], objective.prepare(BATCH.rows(rows), step))
    return loss, torch.autograd.grad(loss, [HIDDEN, HEAD])


def plain(targets, transform=None):
    logits = (HIDDEN.double() @ HEAD.double().T).flatten(0, 1)
    logits = transform(logits) if transform else logits
    ignored = {} if targets.is_floating_point() else {"ignore_index": IGNORE_INDEX}
    loss = F.cross_entropy(logits, targets.flatten(0, 1), reduction="sum", **ignored)
    return loss.float(), torch.autograd.grad(loss, [HIDDEN, HEAD])


@pytest.mark.parametrize("transform", [None, torch.tanh])
def test_with_every_token_and_no_neighbors_both_losses_are_cross_entropy(transform, monkeypatch):
    monkeypatch.setattr("ivme_train.training.losses.cross_entropy.CPU_CHUNK_TOKENS", 40)
    for objective in (CrossEntropy(), sampled(320, 0)):
        found = loss_and_gradients(objective, transform=transform)
        torch.testing.assert_close(found, plain(TARGETS, transform), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("transform", [None, torch.tanh])
def test_soft_targets_give_the_gradient_and_the_true_tokens_the_value(transform):
    objective = sampled(320, 16)
    loss, gradients = loss_and_gradients(objective, transform=transform)
    tokens, weights = objective.targets(objective.prepare(BATCH, 1))
    assert torch.allclose(weights.sum(-1), (TARGETS != IGNORE_INDEX).float())
    assert weights[..., 1:].sum(-1).max() > 0.5
    dense = torch.zeros(3, 32, 320).scatter_add(2, tokens, weights).double()
    torch.testing.assert_close(gradients, plain(dense, transform)[1], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(loss, plain(TARGETS, transform)[0])


def test_the_neighbors_share_has_halved_after_a_quarter_of_an_epoch():
    objective = sampled(320, 16)
    first, later = (
        objective.targets(objective.prepare(BATCH, step))[1][..., 1:].sum()
        for step in (1, 1 + len(TEXT) // 4 // 128)
    )
    assert later / first == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("neighbors", [0, 16])
def test_sampled_gradients_average_to_the_exact_one_however_the_batch_is_divided(neighbors):
    objective, whole = sampled(96, neighbors), sampled(320, neighbors)
    steps = range(1, 41)
    errors = torch.stack(
        [loss_and_gradients(objective, s)[1][1] - loss_and_gradients(whole, s)[1][1] for s in steps]
    )
    assert errors.mean(0).norm() < 0.3 * errors[0].norm()
    parts = [loss_and_gradients(objective, 1, rows)[1][1] for rows in (slice(0, 1), slice(1, 3))]
    torch.testing.assert_close(sum(parts), loss_and_gradients(objective)[1][1])


@pytest.mark.parametrize("neighbors", [0, 16])
def test_a_long_sequence_samples_each_span_and_still_estimates_the_true_loss(neighbors):
    text, generator = markov_text(20_000, 640)[0], torch.Generator().manual_seed(1)
    hidden = torch.randn(2, 512, 8, generator=generator)
    head = 0.3 * torch.randn(640, 8, generator=generator)
    objective = sampled(256, neighbors, text, "model.vocab_size=640")
    batch = Batch({"ids": text[:1024].view(2, -1)}, {"ids": text[1:1025].view(2, -1)}, {})
    model = SimpleNamespace(head=head, transform_logits=None)
    exact = F.cross_entropy(hidden.flatten(0, 1) @ head.T, text[1:1025], reduction="sum")
    loss = objective.loss(model, hidden, objective.prepare(batch, 1))
    assert loss.item() == pytest.approx(exact.item(), rel=0.005)


def test_in_fp16_the_heads_gradient_does_not_overflow_in_a_gpus_chunk():
    hidden = torch.tensor([3.0, -40.0]).expand(2**17, 2)
    head, d_head = torch.zeros(2, 2), torch.zeros(2, 2)
    chunk_loss(hidden.half(), head.half(), d_head, torch.zeros(2**17, dtype=torch.int64))
    torch.testing.assert_close(d_head, 2**16 * torch.tensor([[-3.0, 40.0], [3.0, -40.0]]))

import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL, config_of, outcome, prose, records, summary, written
from hypothesis import given
from hypothesis import strategies as st
from test_distributed import on_ranks

from ivme_train.config.run import Config
from ivme_train.data.batch.sample import SPAN_TOKENS, training_sample
from ivme_train.data.tokenize.chats import FILLER
from ivme_train.model.build import model_from_weights, new_model, weights_of
from ivme_train.model.count_init import start_from_counts
from ivme_train.training.losses.protocol import PADDING, Batch
from ivme_train.training.losses.soft_targets import CONTEXT_TOKENS, Contexts, SoftTargets

QUICK = ["recipe=quick", *SMALL, "softmax_samples=16", "steps=8"]


def markov_text(length, vocab_size, seed=0):
    """The tokens, and the chain's true log probabilities."""
    generator = torch.Generator().manual_seed(seed)
    left, right = torch.randn(2, vocab_size, 6, generator=generator)
    table = (0.6 * left @ right.T).log_softmax(-1)
    tokens = [torch.randint(vocab_size, [100], generator=generator)]
    for _ in range(length // 100):
        tokens.append(table[tokens[-1]].exp().multinomial(1, generator=generator)[:, 0])
    return torch.stack(tokens).T.flatten(), table


@given(st.lists(st.integers(0, 2), min_size=30, max_size=60), st.sampled_from([3, 300, 200_000]))
def test_neighbors_are_the_other_positions_with_the_longest_shared_context(text, vocab_size):
    def shared(one, other):
        padded = [0] * CONTEXT_TOKENS + text
        same = [padded[one + 6 - age] == padded[other + 6 - age] for age in range(CONTEXT_TOKENS)]
        return [*same, False].index(False)

    ids, count = torch.tensor([text[:-1]]), len(text) - 1
    contexts, uniform = Contexts(torch.tensor(text), vocab_size), torch.full(ids.shape, 0.5)
    tokens, lengths = contexts.neighbors(ids, torch.arange(count), uniform)
    _, nearest = contexts.neighbors(ids, torch.tensor([-1, 1]), uniform)
    for own in range(count):
        found = sorted(zip(lengths[0, own].tolist(), tokens[0, own].tolist(), strict=True))
        assert found == sorted((shared(own, other), text[other + 1]) for other in range(count))
        assert nearest[0, own].max() == max(shared(own, o) for o in range(count) if o != own)


def test_a_token_that_is_not_scored_is_context_but_never_a_target():
    sample = torch.tensor([~5, ~6, 7, ~5, ~6, 8, ~9])
    tokens, shared = Contexts(sample, 10).neighbors(
        torch.tensor([[5, 6]]), torch.arange(4), torch.zeros(1, 2)
    )
    assert set(tokens.flatten().tolist()) == {7, 8} and shared[0, 1].min() >= 2


@pytest.fixture(scope="module")
def softly():
    text, generator = markov_text(20_000, 320)[0], torch.Generator().manual_seed(1)
    head = (0.2 * torch.randn(320, 16, generator=generator)).requires_grad_()
    hidden = torch.randn(3, 32, 16, generator=generator).requires_grad_()
    windows = text[:99].view(3, 33)
    targets = windows[:, 1:].masked_fill(torch.arange(32) > 28, PADDING)
    config = config_of(*QUICK)

    def softly(samples, seed=0, transform=None):
        model = SimpleNamespace(head=head, transform_logits=transform)
        objective = SoftTargets(text, Config.of(config, softmax_samples=samples, seed=seed))

        def at(step, rows=slice(None)):
            batch = Batch({"ids": windows[:, :-1]}, {"ids": targets}, {})
            batch = objective.prepare(batch.rows(rows), step)
            loss = objective.loss(model, hidden[rows], batch)
            return loss, torch.autograd.grad(loss, [hidden, head]), objective.targets(batch)

        return at

    return softly, hidden, head, targets


@pytest.mark.parametrize("transform", [None, torch.tanh])
def test_the_gradient_is_that_of_the_soft_targets_and_the_value_that_of_the_true_ones(
    softly, transform
):
    softly, hidden, head, targets = softly
    loss, gradients, (tokens, weights) = softly(320, transform=transform)(1)
    logits = (hidden.double() @ head.double().T).flatten(0, 1)
    logits = transform(logits) if transform else logits
    dense = torch.zeros(3, 32, 320).scatter_add(2, tokens, weights).flatten(0, 1).double()
    assert torch.allclose(weights.sum(-1), (targets != PADDING).float())
    assert weights[..., 1:].sum(-1).max() > 0.5
    exact = torch.autograd.grad(F.cross_entropy(logits, dense, reduction="sum"), [hidden, head])
    torch.testing.assert_close(gradients, exact, atol=1e-5, rtol=1e-4)
    true = F.cross_entropy(logits, targets.flatten(), ignore_index=PADDING, reduction="sum")
    assert loss.item() == pytest.approx(true.item(), rel=1e-5)
    after_a_quarter_epoch = softly(320)(1 + 20_100 // 4 // 128)[2][1]
    faded = after_a_quarter_epoch[..., 1:].sum() / weights[..., 1:].sum()
    assert faded == pytest.approx(0.5, abs=0.01)


def test_sampled_gradients_average_to_the_exact_one_however_the_batch_is_divided(softly):
    sampled, exact = softly[0](96), softly[0](320)(1)[1][1]
    gradients = torch.stack([softly[0](96, seed)(1)[1][1] for seed in range(40)])
    assert (gradients.mean(0) - exact).norm() < 0.1 * exact.norm() < (gradients[0] - exact).norm()
    parts = sampled(1, slice(0, 1))[1][1] + sampled(1, slice(1, 3))[1][1]
    torch.testing.assert_close(parts, gradients[0])


def test_a_long_sequence_samples_each_span_and_still_estimates_the_true_loss():
    text, generator = markov_text(20_000, 640)[0], torch.Generator().manual_seed(1)
    hidden, head = (
        torch.randn(2, 512, 8, generator=generator),
        0.3 * torch.randn(640, 8, generator=generator),
    )
    objective = SoftTargets(
        text, config_of("recipe=quick", "model.vocab_size=640", "softmax_samples=256")
    )
    batch = Batch({"ids": text[:1024].view(2, -1)}, {"ids": text[1:1025].view(2, -1)}, {})
    model = SimpleNamespace(head=head, transform_logits=None)
    exact = F.cross_entropy(hidden.flatten(0, 1) @ head.T, text[1:1025], reduction="sum")
    loss = objective.loss(model, hidden, objective.prepare(batch, 1))
    assert loss.item() == pytest.approx(exact.item(), rel=0.005)


def started(text, *overrides):
    config = config_of("recipe=quick", *overrides)
    weights = weights_of(new_model(config.model, 0))
    start_from_counts(weights, config.model, text, config.counts.induction_head, 0)
    return model_from_weights(config.model, weights).requires_grad_(False)


def test_the_first_weights_are_nearly_the_bigram_model():
    text, table = markov_text(100_000, 64)
    model = started(text, *SMALL, "model.vocab_size=64", "counts.induction_head=false")
    logits = model(torch.arange(64)[:, None])[:, 0]
    ours, best = F.cross_entropy(logits[text[:-1]], text[1:]), -table[text[:-1], text[1:]].mean()
    unigram = -(torch.bincount(text) / len(text)).log()[text].mean()
    assert ours - best < 0.3 * (unigram - best)


@pytest.mark.parametrize("text", [[3] * 40, [1, 2] * 20, list(range(40))])
def test_any_text_gives_finite_first_weights_even_wider_than_the_vocabulary(text):
    model = started(torch.tensor(text), "model.vocab_size=48")
    assert model(torch.tensor([text])).abs().max() < 100


@pytest.mark.parametrize("layers", [2, 3])
def test_the_first_weights_copy_a_passage_from_far_back_in_the_window(layers):
    text = markov_text(50_000, 512)[0]
    ids = torch.cat([text[:200], text[:57]])[None]

    def gain(*overrides):
        model = started(text, "model.vocab_size=512", f"model.layers={layers}", *overrides)
        losses = F.cross_entropy(model(ids[:, :-1])[0], ids[0, 1:], reduction="none")
        return losses[:56].mean() - losses[200:].mean()

    assert gain() > 1 and abs(gain("counts.induction_head=false")) < 0.1


def test_the_sample_is_bounded_spread_over_the_text_and_in_the_mixtures_shares():
    sources = {"a": np.arange(10**6), "b": np.full(10**6, ~5), "c": np.array([FILLER, ~7] * 50)}
    mixture = SimpleNamespace(
        stable=SimpleNamespace(shares={"a": 0.6, "b": 0.2, "c": 0.2}),
        batches={name: SimpleNamespace(tokens=tokens) for name, tokens in sources.items()},
    )
    sample = training_sample(mixture, 20 * SPAN_TOKENS)
    counts = [(sample >= 0).sum(), (sample == ~5).sum(), (sample == ~7).sum(), len(sample)]
    assert counts == [12 * SPAN_TOKENS, 4 * SPAN_TOKENS, 50, 16 * SPAN_TOKENS + 50]
    assert sample.max() > 900_000


def test_validation_text_changes_no_weight_and_a_resume_is_exact(cli):
    text = [*QUICK, f"data.path={written('train.txt', prose(1500))}"]
    for name, held_out in {"a": prose(300, 1), "b": "quite other words " * 100}.items():
        cli(*text, f"data.val_path={written(f'{name}.txt', held_out)}", f"out={name}")
    assert summary("a")["weights_sha256"] == summary("b")["weights_sha256"]
    assert records("a")[0]["loss"] < 0.7 * np.log(320)  # random weights give the logarithm
    cli(*text, "data.val_path=a.txt", "steps=6", "warmup=2", "save_every=1", "out=short")
    cli("resume", "short", "steps=8")
    cli(*text, "data.val_path=a.txt", "warmup=2", "out=whole")
    assert outcome("short")[:3] == outcome("whole")[:3]


def test_two_ranks_train_a_mixture_with_chats_as_one_process_does(cli):
    rng = random.Random(0)
    chats = [
        [{"role": role, "content": rng.choice(["cat", "a dog"])} for role in ("user", "assistant")]
        for _ in range(200)
    ]
    written("chats.jsonl", "\n".join(json.dumps({"messages": chat}) for chat in chats))
    written("prose.txt", prose(1500))
    command = [*QUICK, "data.sources={a:{path:prose.txt,weight:2},b:{path:chats.jsonl,weight:1}}"]
    cli(*command, "out=one")
    on_ranks(2, *command, "out=two")
    one, two = ([record["loss"] for record in records(run)] for run in ("one", "two"))
    assert one == pytest.approx(two, rel=1e-3) and len(one) == 8


@pytest.mark.parametrize(
    ("setting", "fix"),
    [
        ("model.tie_embeddings=true", "counts.init=false"),
        ("softmax_samples=null", "neighbors=0"),
        ("model.pattern=ac", "induction_head=false"),
    ],
)
def test_a_setting_that_counts_cannot_work_with_is_refused(cli, setting, fix):
    assert fix in cli(*QUICK, setting, "out=run", code=2).err and not Path("run").exists()

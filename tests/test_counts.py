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

from ivme_train.data.batch.sample import SPAN_TOKENS, training_sample
from ivme_train.data.batch.windows import Batches
from ivme_train.data.dataset import PADDING_ID
from ivme_train.model.build import model_from_weights, new_model, weights_of
from ivme_train.model.count_init import start_from_counts
from ivme_train.training.losses.soft_targets import CONTEXT_TOKENS, Contexts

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
    contexts = Contexts(torch.tensor(text), torch.ones(len(text), dtype=torch.bool), vocab_size)
    uniform = torch.full(ids.shape, 0.5)
    tokens, lengths = contexts.neighbors(ids, torch.arange(count), uniform)
    _, nearest = contexts.neighbors(ids, torch.tensor([-1, 1]), uniform)
    for own in range(count):
        found = sorted(zip(lengths[0, own].tolist(), tokens[0, own].tolist(), strict=True))
        assert found == sorted((shared(own, other), text[other + 1]) for other in range(count))
        assert nearest[0, own].max() == max(shared(own, o) for o in range(count) if o != own)


def test_a_token_that_is_not_scored_is_context_but_never_a_target():
    ids = torch.tensor([5, 6, 7, 5, 6, 8, 9])
    tokens, shared = Contexts(ids, (ids == 7) | (ids == 8), 10).neighbors(
        torch.tensor([[5, 6]]), torch.arange(4), torch.zeros(1, 2)
    )
    assert set(tokens.flatten().tolist()) == {7, 8} and shared[0, 1].min() >= 2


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
    ids = {"a": np.arange(10**6) + 10, "b": np.full(10**6, 5), "c": np.array([PADDING_ID, 7] * 50)}
    masks = {"a": None, "b": np.zeros(10**6), "c": np.zeros(100)}
    mixture = SimpleNamespace(
        stable=SimpleNamespace(shares={"a": 0.6, "b": 0.2, "c": 0.2}),
        batches={name: Batches(ids[name], 9, seed=0, loss_mask=masks[name]) for name in ids},
    )
    sample, loss_mask = training_sample(mixture, 20 * SPAN_TOKENS)
    counts = [loss_mask.sum(), (sample == 5).sum(), (sample == 7).sum(), len(sample)]
    assert counts == [12 * SPAN_TOKENS, 4 * SPAN_TOKENS, 50, 16 * SPAN_TOKENS + 50]
    assert sample.max() > 900_000 and (loss_mask == (sample >= 10)).all()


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


@pytest.mark.integration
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

"""The repetition penalty and min-p, against transformers."""

import pytest
import torch
from helpers import loud_model
from transformers.generation import logits_process as theirs

from ivme_train.inference.sampling import Sampling, choose, generate


@pytest.mark.parametrize("penalty", [0.7, 1.3, 5.0])
def test_greedy_text_with_a_penalty_is_that_of_transformers(penalty):
    model, prompt = loud_model().eval(), [3, 5, 3, 9]
    allowed = torch.ones(model.config.vocab_size, dtype=torch.bool)
    ours = list(generate(model, prompt, Sampling(25, 0, repetition_penalty=penalty), allowed))
    assert ours != list(generate(model, prompt, Sampling(25, 0), allowed))

    ids, processor = torch.tensor([prompt]), theirs.RepetitionPenaltyLogitsProcessor(penalty)
    for _ in range(25):
        scores = processor(ids, model(ids)[:, -1].detach())
        ids = torch.cat([ids, scores.argmax(-1, keepdim=True)], 1)
    assert ours == ids[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 50, 1.0, 0.1), (2.5, 20, 0.9, 0.3), (0.5, 50, 0.99, 0.01), (1.0, 50, 1.0, 1.0)],
)
def test_min_p_leaves_the_distribution_of_transformers(
    monkeypatch, temperature, top_k, top_p, min_p
):
    logits = 2 * torch.randn(50, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    warpers = [theirs.TemperatureLogitsWarper(temperature), theirs.TopKLogitsWarper(top_k)]
    warpers += [theirs.TopPLogitsWarper(top_p), theirs.MinPLogitsWarper(min_p)]
    expected = theirs.LogitsProcessorList(warpers)(None, logits[None]).softmax(-1)[0]

    drawn_from, real = [], torch.multinomial
    monkeypatch.setattr(torch, "multinomial", lambda p, *a, **k: drawn_from.append(p) or real(p, 1))
    choose(logits, Sampling(1, temperature, top_k, top_p, min_p=min_p), torch.Generator())
    (weights,) = drawn_from
    torch.testing.assert_close(weights / weights.sum(), expected.topk(top_k).values)

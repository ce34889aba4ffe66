import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import config_of, loud_model

from ivme_train.interop.llama import llama_name, to_llama_config
from ivme_train.model import loss as loss_module
from ivme_train.model.attention import BlockedAttention
from ivme_train.model.loss import PADDING, NextTokenLoss
from ivme_train.model.transformer import KVCache, empty_model

IDS = torch.randint(320, (3, 31), generator=torch.Generator().manual_seed(0))
OPTIONS = [
    [],
    ["model.tie_embeddings=false"],
    ["model.kv_heads=2"],
    ["model.qk_norm=true", "model.kv_heads=1"],
]


@pytest.mark.parametrize(
    ("preset", "size"),
    [("tiny", 1_377_408), ("p1", 3_228_928), ("base", 23_846_784), ("xl", 125_553_408)],
)
def test_preset_sizes(preset, size):
    def count(*overrides):
        return sum(p.numel() for p in empty_model(config_of(*overrides).model).parameters())

    assert count(f"model={preset}") == size
    assert count(f"model={preset}", "recipe=fast") == pytest.approx(size, rel=0.001)


@pytest.mark.parametrize("options", OPTIONS)
def test_logits_loss_and_gradients_match_transformers(options, monkeypatch):
    from transformers import AutoConfig, AutoModelForCausalLM

    monkeypatch.setattr(loss_module, "CPU_CHUNK_TOKENS", 16)
    ours = loud_model(*options)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**to_llama_config(ours.config)))
    theirs.load_state_dict({llama_name(k): v for k, v in ours.state_dict().items()}, strict=False)
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)

    targets = IDS[:, 1:].clone()
    targets[0, -5:] = PADDING
    logits = theirs(IDS[:, :-1]).logits.flatten(0, 1)
    expected = F.cross_entropy(logits, targets.flatten(), ignore_index=PADDING, reduction="sum") / 7
    actual = NextTokenLoss(torch.float32, compiled=False)(ours, IDS[:, :-1], targets) / 7
    torch.testing.assert_close(actual, expected)
    (actual + expected).backward()
    for name, parameter in ours.named_parameters():
        assert (
            parameter.grad - theirs.get_parameter(llama_name(name)).grad
        ).norm() < 1e-4 * parameter.grad.norm()


@pytest.mark.parametrize("options", [*OPTIONS, ["model.xsa=true", "model.kv_heads=2"]])
def test_causality_and_the_cache(options):
    model, changed = loud_model(*options), IDS.clone()
    changed[:, 20] = (changed[:, 20] + 1) % 320
    assert torch.equal(model(IDS)[:, :20], model(changed)[:, :20])
    assert not torch.allclose(model(IDS)[:, 21:], model(changed)[:, 21:])
    caches = [KVCache() for _ in model.blocks]
    parts = [model(part, caches) for part in IDS.split([10, 1, 20], dim=1)]
    torch.testing.assert_close(torch.cat(parts, 1), model(IDS), atol=1e-4, rtol=0)


def test_xsa_subtracts_the_component_along_the_own_value():
    plain = loud_model().double().blocks[0].attn
    plain.out.weight.data = torch.eye(32, dtype=torch.float64)
    exclusive = copy.deepcopy(plain)
    exclusive.xsa = True
    x, rope = torch.randn(2, 9, 32).double(), torch.randn(2, 9, 4).double()
    y, v = plain(x, rope, None).view(2, 9, 4, 8), plain.v(x).view(2, 9, 4, 8)
    expected = y - (y * v).sum(-1, keepdim=True) / (v * v).sum(-1, keepdim=True) * v
    torch.testing.assert_close(exclusive(x, rope, None).view(2, 9, 4, 8), expected)


@pytest.mark.parametrize("time", [1, 64, 150, 301])
def test_blocked_attention_matches_torch_in_float64(time):
    q, k, v, d_out = (
        torch.randn(3, time, 8, dtype=torch.float64, requires_grad=True) for _ in range(4)
    )
    outputs = (
        BlockedAttention.apply(q, k, v),
        F.scaled_dot_product_attention(q, k, v, is_causal=True),
    )
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(o, (q, k, v), d_out) for o in outputs), atol=1e-5, rtol=0
    )

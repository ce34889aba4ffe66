import contextlib
import copy
import dataclasses
import json
from typing import Literal, get_args, get_origin

import pytest
import torch
import torch.nn.functional as F
from helpers import EVERY_OPTION, config_of, loud_model, written
from ivme_train.training.losses.protocol import PADDING, Batch

from ivme_train.config.checks import check, field_types
from ivme_train.config.model import ModelConfig
from ivme_train.errors import InputError
from ivme_train.hf.llama import llama_name, stock_weights, to_llama_config
from ivme_train.hf.modeling_source import NAME, modeling_source
from ivme_train.model.attention import BlockedAttention
from ivme_train.model.build import empty_model
from ivme_train.model.cache import Cache
from ivme_train.model.dropout import drop, dropout_keys
from ivme_train.model.size import flops_per_token, parameter_count
from ivme_train.model.stock import stock_class
from ivme_train.training.losses.cross_entropy import CrossEntropy
from ivme_train.training.losses.sampled_softmax import (
    MaskedSampledSoftmax,
    SampledSoftmax,
    sample_candidates,
)

IDS = torch.randint(320, (3, 31), generator=torch.Generator().manual_seed(0))
LLAMAS = [
    [],
    ["model.tie_embeddings=false"],
    ["model.kv_heads=2"],
    ["model.qk_norm=true", "model.kv_heads=1"],
]
OPTIONS = [
    *LLAMAS,
    ["model.xsa=true", "model.kv_heads=2"],
    ["model.pattern=ca", "model.layers=3"],
    ["model.pattern=c"],
    ["model.pattern=ma"],
    ["model.activation=relu2"],
    ["model.mixing=4"],
    ["model.ngrams=4", "model.ngram_rows=1000"],
    EVERY_OPTION,
]


def loss_of(objective, model, inputs, targets):
    batch = objective.prepare(Batch({"ids": inputs}, {"ids": targets}, {}), step=0)
    return objective.loss(model, model.hidden_states(inputs), batch)


@pytest.mark.parametrize(
    ("preset", "size"),
    [("tiny", 1_377_408), ("p1", 3_228_928), ("base", 23_846_784), ("xl", 125_553_408)],
)
def test_preset_sizes(preset, size):
    def count(*overrides):
        return parameter_count(config_of(*overrides).model)

    assert count(f"model={preset}") == size


@pytest.mark.parametrize("options", LLAMAS)
def test_logits_loss_and_gradients_match_transformers(options, monkeypatch):
    from transformers import AutoConfig, AutoModelForCausalLM

    monkeypatch.setattr("ivme_train.training.losses.chunks.CPU_CHUNK_TOKENS", 16)
    ours = loud_model(*options)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**to_llama_config(ours.config)))
    theirs.load_state_dict({llama_name(k): v for k, v in ours.state_dict().items()}, strict=False)
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)

    targets = IDS[:, 1:].clone()
    targets[0, -5:] = PADDING
    logits = theirs(IDS[:, :-1]).logits.flatten(0, 1)
    expected = F.cross_entropy(logits, targets.flatten(), ignore_index=PADDING, reduction="sum") / 7
    actual = loss_of(CrossEntropy(), ours, IDS[:, :-1], targets) / 7
    torch.testing.assert_close(actual, expected)
    (actual + expected).backward()
    for name, parameter in ours.named_parameters():
        assert (
            parameter.grad - theirs.get_parameter(llama_name(name)).grad
        ).norm() < 1e-4 * parameter.grad.norm()


@pytest.mark.parametrize("options", OPTIONS)
def test_causality_and_the_cache(options):
    model, changed = loud_model(*options), IDS.clone()
    changed[:, 20] = (changed[:, 20] + 1) % 320
    assert torch.equal(model(IDS)[:, :20], model(changed)[:, :20])
    assert not torch.allclose(model(IDS)[:, 21:], model(changed)[:, 21:])
    cache = Cache()
    parts = [model(part, cache) for part in IDS.split([1, 9, 1, 20], dim=1)]
    torch.testing.assert_close(torch.cat(parts, 1), model(IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", OPTIONS)
def test_packed_sequences_do_not_see_each_other(options):
    model, lengths = loud_model(*options), [1, 9, 2, 19]
    positions = torch.cat([torch.arange(length) for length in lengths]).expand(3, -1)
    alone = torch.cat([model.hidden_states(part) for part in IDS.split(lengths, dim=1)], dim=1)
    torch.testing.assert_close(model.hidden_states(IDS, positions), alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", OPTIONS)
def test_only_known_shapes_pass_as_stock(options):
    assert bool(stock_class(loud_model(*options).config)) == (options in LLAMAS)


def test_flops_are_those_of_the_palm_paper():
    config = config_of("model=xl").model
    gains = 25 * 768
    assert flops_per_token(config, 512) == 6 * (125_553_408 - gains) + 12 * 12 * 768 * 512


def test_a_deep_model_is_counted_from_two_shallow_ones():
    config = config_of("model.layers=35", "model.pattern=mca").model
    assert parameter_count(config) == sum(p.numel() for p in empty_model(config).parameters())


def test_input_beyond_the_context_gets_a_warning():
    model, cache = loud_model(), Cache()
    model(IDS, cache)
    for arguments in ([IDS.repeat(1, 2)], [IDS[:, :2], cache]):
        with pytest.warns(UserWarning, match="context of 32"):
            model(*arguments)


def other_values(name, value):
    """Guessed from the type alone, so that a new option is tried without an edit here."""
    kind = field_types(ModelConfig)[name]
    literals = get_args(kind) if get_origin(kind) is Literal else ()
    numbers = [2 * value] if isinstance(value, int | float) and value else [2, 0.5]
    return [*literals, not value, *numbers, "ca", (4, 1, 4, 16)]


@pytest.mark.parametrize(
    "name", sorted(field_types(ModelConfig).keys() - {"_target_", "arguments"})
)
def test_every_option_exports_to_equal_logits(name):
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    usual, options = dataclasses.asdict(loud_model().config), []
    for value in other_values(name, usual[name]):
        with contextlib.suppress(InputError):
            if getattr(check(ModelConfig, usual | {name: value}), name) != usual[name]:
                options.append(f"model.{name}={json.dumps(value, separators=',:')}")
    ours = loud_model(options[0], *(["model.ngrams=2"] if name == "ngram_rows" else []))
    written("hf/config.json", json.dumps(to_llama_config(ours.config)))
    written(f"hf/{NAME}", modeling_source())
    save_file(stock_weights(ours.config, ours.state_dict()), "hf/model.safetensors")
    theirs = AutoModelForCausalLM.from_pretrained("hf", trust_remote_code=True)
    torch.testing.assert_close(theirs(IDS).logits, ours(IDS), atol=1e-4, rtol=0)


def test_a_convolution_layer_is_lfm2s():
    from transformers import AutoConfig, AutoModelForCausalLM

    ours = loud_model("model.pattern=ca", "model.layers=3", "model.qk_norm=true")
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**to_llama_config(ours.config)))
    theirs.load_state_dict(stock_weights(ours.config, ours.state_dict()), strict=False)
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)


def test_a_table_row_follows_from_the_last_tokens_alone():
    tables = loud_model("model.ngrams=3", "model.ngram_rows=5003").ngrams
    rows = tables(torch.tensor([[1, 2, 3, 9, 1, 2, 3, 2, 3, 3, 2, 1]]), None, None)[0]
    assert torch.equal(rows[2], rows[6]) and len(rows.unique(dim=0)) == 11
    bigram = (4 * 1_000_003 + 3) * 48_271 % (2**31 - 1) % 5003
    trigram = ((4 * 1_000_003 + 3) * 1_000_003 + 2) * 48_271 % (2**31 - 1) % 5003
    torch.testing.assert_close(rows[2], tables.weight[bigram] + tables.weight[5003 + trigram])


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        (SampledSoftmax(320, 20, seed=0), []),
        (MaskedSampledSoftmax(320, 20, seed=0), []),
        (MaskedSampledSoftmax(320, 20, seed=0), ["model.logit_softcap=2"]),
        (CrossEntropy(), ["model.logit_softcap=2"]),
    ],
)
def test_each_loss_and_its_gradients_follow_its_formula(objective, options):
    model, inputs, targets = loud_model(*options).double(), IDS[:, :-1], IDS[:, 1:]
    logits, among = model(inputs).flatten(0, 1), targets
    if isinstance(objective, SampledSoftmax):
        ids, offsets, places = sample_candidates(targets, 320, 20, seed=0, step=0)
        logits, among = logits[:, ids] + offsets, places[targets]
        assert len(set(ids.tolist())) == len(ids) == 128 and torch.equal(ids[among], targets)
    expected = F.cross_entropy(logits, among.flatten(), reduction="sum")
    actual = loss_of(objective, model, inputs, targets)
    gradients = [torch.autograd.grad(value, model.parameters()) for value in (actual, expected)]
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_on_average_a_sampled_softmax_counts_each_token_once():
    drawn = [sample_candidates(IDS, 320, 20, seed=0, step=step) for step in range(400)]
    weight = sum(torch.zeros(320).index_add(0, s.ids, s.offsets.exp()) for s in drawn) / 400
    assert weight.tolist() == pytest.approx([1] * 320, abs=0.3)
    assert torch.equal(sample_candidates(IDS, 320, 999, 0, 0).ids.sort()[0], torch.arange(320))


def test_dropout_drops_its_share_anew_for_each_step_row_and_mask():
    config, ones = (
        loud_model("model.dropout=0.25", "model.width=128").config,
        torch.ones(4, 64, 128),
    )

    def dropped(step, rows=range(4), mask=0):
        return drop(ones[: len(rows)], dropout_keys(config, 64, 0, step, rows), mask)

    mask = dropped(1) == 0
    assert mask.float().mean() == pytest.approx(0.25, abs=0.01) == 1 - 1 / dropped(1).max()
    assert torch.equal(dropped(1)[2:], dropped(1, range(2, 4)))
    for other in (dropped(2) == 0, dropped(1, mask=1) == 0, *(mask.roll(1, d) for d in range(3))):
        assert (mask & other).float().mean() == pytest.approx(0.25**2, abs=0.01)


def test_xsa_subtracts_the_component_along_the_own_value():
    plain = loud_model().double().blocks[0].attn
    plain.out.weight.data = torch.eye(32, dtype=torch.float64)
    exclusive = copy.deepcopy(plain)
    exclusive.xsa = True
    x, rope = torch.randn(2, 9, 32).double(), torch.randn(2, 9, 4).double()
    y, v = plain(x, rope, None, None).view(2, 9, 4, 8), plain.v(x).view(2, 9, 4, 8)
    expected = y - (y * v).sum(-1, keepdim=True) / (v * v).sum(-1, keepdim=True) * v
    torch.testing.assert_close(exclusive(x, rope, None, None).view(2, 9, 4, 8), expected)


def test_the_option_for_blocked_attention_uses_it_and_keeps_the_logits(monkeypatch):
    ids = torch.randint(50, (2, 16))
    fused = loud_model().double()(ids)
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    torch.testing.assert_close(loud_model("model.blocked_attention=true").double()(ids), fused)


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

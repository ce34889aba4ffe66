import contextlib
import copy
import dataclasses
import functools
import json
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
import torch
import torch.nn.functional as F
from helpers import EVERY_OPTION, config_of, loud_model

from ivme_train.config.checks import check, field_types
from ivme_train.config.model import ModelConfig
from ivme_train.errors import InputError
from ivme_train.hf.export_hf import write_model
from ivme_train.hf.stock import llama_name, stock_class, stock_settings, stock_weights
from ivme_train.model.attention import BlockedAttention, attention_mask, causal_attention
from ivme_train.model.build import empty_model
from ivme_train.model.cache import Cache
from ivme_train.model.dropout import draw_keys, drop
from ivme_train.model.size import flops_per_token, parameter_count
from ivme_train.training.batch import IGNORE_INDEX, Batch
from ivme_train.training.losses.cross_entropy import CrossEntropy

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

    monkeypatch.setattr("ivme_train.training.losses.cross_entropy.CPU_CHUNK_TOKENS", 16)
    ours = loud_model(*options)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**stock_settings(ours.config)))
    theirs.load_state_dict({llama_name(k): v for k, v in ours.state_dict().items()}, strict=False)
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)

    targets = IDS[:, 1:].clone()
    targets[0, -5:] = IGNORE_INDEX
    logits = theirs(IDS[:, :-1]).logits.flatten(0, 1)
    expected = (
        F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORE_INDEX, reduction="sum") / 7
    )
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
    config = config_of("model.layers=35", "model.pattern=cca").model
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
    from transformers import AutoModelForCausalLM

    usual, options = dataclasses.asdict(loud_model().config), []
    for value in other_values(name, usual[name]):
        with contextlib.suppress(InputError):
            if getattr(check(ModelConfig, usual | {name: value}), name) != usual[name]:
                options.append(f"model.{name}={json.dumps(value, separators=',:')}")
    ours = loud_model(options[0])
    Path("hf").mkdir()
    write_model(ours, Path("hf"), {})
    theirs = AutoModelForCausalLM.from_pretrained("hf", trust_remote_code=True)
    torch.testing.assert_close(theirs(IDS).logits, ours(IDS), atol=1e-4, rtol=0)


def test_a_convolution_layer_is_lfm2s():
    from transformers import AutoConfig, AutoModelForCausalLM

    ours = loud_model("model.pattern=ca", "model.layers=3", "model.qk_norm=true")
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**stock_settings(ours.config)))
    theirs.load_state_dict(stock_weights(ours.config, ours.state_dict()), strict=False)
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)


def test_dropout_drops_its_share_anew_for_each_step_row_and_mask():
    config, ones = (
        loud_model("model.dropout=0.25", "model.width=128").config,
        torch.ones(4, 64, 128),
    )

    def dropped(step, rows=range(4), mask=0):
        return drop(ones[: len(rows)], draw_keys(config, 64, 0, step, rows), mask)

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


def test_a_cpu_computes_attention_in_blocks_up_to_a_length(monkeypatch):
    model = loud_model().double()
    with monkeypatch.context() as patch:
        patch.delattr(F, "scaled_dot_product_attention")
        in_blocks = model(IDS)
    monkeypatch.setattr("ivme_train.model.attention.MAX_BLOCKED_TIME", IDS.size(1) - 1)
    monkeypatch.delattr(BlockedAttention, "forward")
    torch.testing.assert_close(model(IDS), in_blocks)


def packed_positions(time):
    """Two rows, of which the first holds three sequences if it is long enough."""
    lengths = [time // 3, time // 2, time - time // 3 - time // 2]
    return torch.stack([torch.cat([torch.arange(n) for n in lengths]), torch.arange(time)])


def plain_attention(q, k, v, positions):
    """The oracle, which gives each query head a copy of its keys and numbers the sequences."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    sequence = (positions == 0).cumsum(1)
    visible = (sequence[:, :, None] == sequence[:, None]).tril()[:, None]
    return (q @ k.mT / q.size(-1) ** 0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("time", [1, 64, 301])
@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("blocked", [False, True])
def test_attention_and_its_gradients_follow_the_formula(
    time, key_heads, packed, blocked, monkeypatch
):
    monkeypatch.setattr("ivme_train.model.attention.MAX_BLOCKED_TIME", 1024 if blocked else 0)
    torch.manual_seed(0)
    q, k, v, d_out = (
        torch.randn(2, heads, time, 8, dtype=torch.float64, requires_grad=True)
        for heads in (4, key_heads, key_heads, 4)
    )
    positions = packed_positions(time) if packed else torch.arange(time).expand(2, -1)
    mask = attention_mask(positions, 0, positions if packed else None, q.dtype, flex=False)
    outputs = causal_attention(q, k, v, mask), plain_attention(q, k, v, positions)
    torch.testing.assert_close(*outputs)
    gradients = (torch.autograd.grad(output, (q, k, v), d_out) for output in outputs)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_keeps_packed_sequences_apart():
    """A CPU has no backward pass for it."""
    q, k, v = (torch.randn(2, heads, 150, 16) for heads in (4, 2, 2))
    positions = packed_positions(150)
    mask = attention_mask(positions, 0, positions, q.dtype, flex=True)
    assert not isinstance(mask, torch.Tensor)
    torch.testing.assert_close(causal_attention(q, k, v, mask), plain_attention(q, k, v, positions))


@pytest.mark.parametrize("blocked", [False, True])
def test_layers_share_one_mask_and_never_copy_grouped_keys(blocked, monkeypatch):
    monkeypatch.setattr("ivme_train.model.attention.MAX_BLOCKED_TIME", 1024 if blocked else 0)
    model, saved = loud_model("model.layers=3", "model.kv_heads=1"), {}

    def record(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        model.hidden_states(IDS[:2], packed_positions(31))
    shapes = [tuple(tensor.shape) for tensor in saved.values()]
    assert shapes.count((2, 1, 31, 31)) == (0 if blocked else 1)
    of_one_head = shapes.count((2, 1, 31, 8)) + shapes.count((2, 31, 8))
    assert of_one_head >= 2 * 3  # Each layer keeps its keys and values as they were.


@pytest.mark.integration
def test_a_block_with_a_mask_and_grouped_keys_compiles_as_one_graph():
    model = loud_model("model.kv_heads=2", "model.xsa=true")
    compile = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    inputs = IDS[:2], packed_positions(31)
    outputs = model.for_training(torch.float32, compile)(*inputs), model.hidden_states(*inputs)
    gradients = (torch.autograd.grad(output.sum(), model.embed.weight) for output in outputs)
    torch.testing.assert_close(*gradients)

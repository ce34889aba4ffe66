import copy
import functools
import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ivme_train import Muon, build_optimizers, zeropower_via_newtonschulz5
from ivme_train.optim import muon as muon_module
from ivme_train.optim.newton_schulz import POLAR_EXPRESS, orthogonality_error


def by_svd(matrix, steps=5):
    """The oracle: the polynomial applied to each singular value, in float64."""
    u, s, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / (s.norm() + 1e-7)
    for _ in range(steps):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s) @ v


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 7), st.integers(0, 99))
def test_newton_schulz_is_the_polynomial_of_the_singular_values(rows, cols, steps, seed):
    matrix = noise(rows, cols, seed=seed)
    actual = zeropower_via_newtonschulz5(matrix.double(), steps, dtype=torch.float64)
    assert error(actual, by_svd(matrix, steps)) < 1e-9


@pytest.mark.parametrize(
    ("power", "plain_bf16_error"), [(0, 0.021), (0.5, 0.022), (1, 0.046), (2, 0.294)]
)
def test_bf16_is_as_accurate_as_the_plain_iteration(power, plain_bf16_error):
    u, _, v = torch.linalg.svd(noise(384, 1024), full_matrices=False)
    matrix = (u * torch.arange(1.0, 385) ** -power) @ v
    actual = zeropower_via_newtonschulz5(matrix, dtype=torch.bfloat16)
    assert error(actual, by_svd(matrix)) <= plain_bf16_error


@pytest.mark.parametrize("shape", [(64, 256), (256, 64)])
def test_singular_values_land_near_one(shape):
    values = torch.linalg.svdvals(zeropower_via_newtonschulz5(noise(*shape)).float())
    assert values.min() > 0.65 and values.max() < 1.25


def test_orthogonality_error_is_zero_when_perfect_and_one_when_empty():
    assert orthogonality_error(torch.linalg.qr(noise(9, 4))[0]) < 1e-6
    assert orthogonality_error(zeropower_via_newtonschulz5(torch.zeros(4, 9))) == 1


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("scale", ["shape", "adamw_rms"])
@pytest.mark.parametrize("stack_room", [1, 2**26], ids=["one by one", "stacked"])
def test_muon_follows_the_formula(nesterov, scale, stack_room, monkeypatch):
    monkeypatch.setattr(muon_module, "CPU_STACK_ELEMENTS", stack_room)
    shapes = [(8, 24), (8, 24), (24, 8), (24, 8), (12, 12)]
    weights = [nn.Parameter(noise(*shape, seed=i)) for i, shape in enumerate(shapes)]
    expected = [weight.detach().double() for weight in weights]
    momenta = [torch.zeros_like(weight) for weight in expected]
    muon = Muon(weights, 0.1, 0.9, nesterov, weight_decay=0.2, scale=scale, dtype=torch.float32)
    for step in range(3):
        for i, (rows, cols) in enumerate(shapes):
            grad = weights[i].grad = noise(rows, cols, seed=10 * step + i + 10)
            momenta[i] = 0.9 * momenta[i] + grad
            update = by_svd(grad + 0.9 * momenta[i] if nesterov else momenta[i])
            size = max(1, rows / cols) ** 0.5 if scale == "shape" else 0.2 * max(rows, cols) ** 0.5
            expected[i] = expected[i] * (1 - 0.1 * 0.2) - 0.1 * size * update
        muon.step()
    assert max(error(w.detach(), e) for w, e in zip(weights, expected, strict=True)) < 1e-5


@pytest.mark.parametrize(
    "bad", [{"lr": -1}, {"momentum": 2}, {"ns_steps": 0}, {"scale": "x"}, {"weight_decay": -1}]
)
def test_muon_refuses_bad_settings(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Muon([nn.Parameter(noise(2, 2))], **bad)


def test_row_normalisation_follows_the_formula():
    weight = nn.Parameter(torch.zeros(24, 8))
    muon = Muon([weight], lr=1, momentum=0, normalize_rows=True, dtype=torch.float32)
    expected, running = 0, 0
    for step in range(3):
        weight.grad = noise(24, 8, seed=step) * torch.arange(1, 25)[:, None]
        update = by_svd(weight.grad)
        running = 0.95 * running + 0.05 * update.square().mean(1, keepdim=True)
        even = update / running.sqrt()
        expected -= 3**0.5 * even * update.norm() / even.norm()
        muon.step()
    assert error(weight.detach(), expected) < 1e-4


def test_muon_refuses_a_vector():
    with pytest.raises(ValueError, match="matrices"):
        Muon([nn.Parameter(noise(3))])


def test_an_infinite_gradient_leaves_no_trace():
    hit, spared = (nn.Parameter(noise(4, 6)) for _ in range(2))
    for weight, poisons in ((hit, [False, True, False]), (spared, [False, False])):
        muon = Muon([weight])
        for poison in poisons:
            weight.grad = noise(4, 6, seed=1)
            weight.grad[0, 0] = torch.inf if poison else 1
            muon.step()
    assert torch.equal(hit, spared) and not torch.equal(hit, noise(4, 6))


def test_closure_and_state_dict():
    layer = nn.Linear(6, 4, bias=False)
    muon = Muon(layer.parameters())

    def closure():
        loss = layer(noise(3, 6)).square().sum()
        loss.backward()
        return loss

    assert muon.step(closure) > 0
    twin = Muon(copy.deepcopy(layer).parameters())
    twin.load_state_dict(muon.state_dict())
    (state,) = twin.state.values()
    assert torch.equal(state["momentum_buffer"], layer.weight.grad)


def test_build_optimizers_knows_tables_by_type_and_by_tie():
    model = nn.ModuleDict(
        {
            "wte": nn.Embedding(9, 4),
            "body": nn.Linear(4, 4),
            "out": nn.Linear(4, 9),
            "lm_head": nn.Linear(4, 9),
        }
    )
    model["out"].weight = model["wte"].weight
    muon, adamw = build_optimizers(model)
    assert [id(p) for p in muon.param_groups[0]["params"]] == [id(model["body"].weight)]
    assert len(adamw.param_groups[0]["params"]) == 5
    defaults = [p.default for p in inspect.signature(build_optimizers).parameters.values()]
    assert defaults[1:5] == [0.02, 3e-4, 0.1, (0.9, 0.95)]


@pytest.mark.parametrize("model", [nn.Linear(3, 3, bias=False), nn.LayerNorm(3)])
def test_either_optimizer_may_be_empty(model):
    before = model.weight.detach().clone()
    model(noise(5, 3)).square().sum().backward()
    for optimizer in build_optimizers(model):
        optimizer.step()
    assert not torch.equal(before, model.weight)


def polar_express(values, steps):
    """The paper's Algorithm 1, on singular values that are already divided by their norm."""
    values = values / 1.01
    for step in range(steps):
        a, b, c = POLAR_EXPRESS[min(step, 7)]
        x = values / 1.01 if step < 7 else values
        values = a * x + b * x**3 + c * x**5
    return values


def with_singular_values(matrix, function):
    u, s, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    return (u * function(s / (s.norm() + 1e-7))) @ v


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 10), st.integers(0, 99))
def test_other_coefficients_are_their_polynomials(rows, cols, steps, seed):
    matrix = noise(rows, cols, seed=seed).double()
    run = functools.partial(zeropower_via_newtonschulz5, matrix, steps, dtype=torch.float64)
    expected = with_singular_values(matrix, lambda s: polar_express(s, steps))
    assert error(run(coefficients="polar_express"), expected) < 1e-8

    def listed(s):
        s = 2 * s - 1.5 * s**3 + 0.5 * s**5
        s = 1.5 * s - 0.5 * s**3
        return 1.875 * s - 1.25 * s**3 + 0.375 * s**5

    triples = [[2, -1.5, 0.5], [1.5, -0.5, 0], [1.875, -1.25, 0.375]]
    assert error(run(coefficients=triples), with_singular_values(matrix, listed)) < 1e-9


def test_polar_express_converges_where_the_quintic_does_not():
    """This holds the table to what the paper proves, for values from a thousandth of the norm."""
    values = torch.logspace(-3, 0, 200, dtype=torch.float64)
    assert (polar_express(values, 5) - 1).abs().max() < 0.2
    assert (polar_express(values, 9) - 1).abs().max() < 1e-6


@pytest.mark.parametrize("shape", [(64, 256), (64, 64)])
@pytest.mark.parametrize("power", [0, 1, 2, 8])
def test_polar_express_is_stable_in_bf16(shape, power):
    u, _, v = torch.linalg.svd(noise(*shape), full_matrices=False)
    matrix = (u * torch.arange(1.0, 65) ** -power) @ v
    result = zeropower_via_newtonschulz5(matrix, dtype=torch.bfloat16, coefficients="polar_express")
    assert 0.85 < torch.linalg.matrix_norm(result.float(), 2) < 1.2


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("on_device", [False, True], ids=["numbers", "as on a GPU"])
def test_cautious_decay_and_the_warm_up_follow_their_formulas(nesterov, on_device):
    weights = [nn.Parameter(noise(6, 10, seed=seed)) for seed in range(2)]
    expected = [weight.detach().double() for weight in weights]
    momenta, counts = [0, 0], [0, 0]
    settings = {"weight_decay": 0.5, "cautious_decay": True, "momentum_warmup": 4}
    muon = Muon(weights, 0.1, 0.95, nesterov, dtype=torch.float32, **settings)
    if on_device:
        muon.param_groups[0]["lr"] = torch.tensor(0.1)
    for step in range(8):
        is_skipped = on_device and step == 2
        muon.found_inf = torch.tensor(float(is_skipped)) if on_device else None
        for i, weight in enumerate(weights):
            weight.grad = None if (i, step) == (1, 1) else noise(6, 10, seed=10 * step + i + 10)
            if weight.grad is not None and not is_skipped:
                beta = [0.85, 0.875, 0.9, 0.925, 0.95][min(counts[i], 4)]
                counts[i] += 1
                momenta[i] = beta * momenta[i] + weight.grad.double()
                update = by_svd(weight.grad + beta * momenta[i] if nesterov else momenta[i])
                expected[i] -= 0.1 * (update + 0.5 * (update * expected[i] >= 0) * expected[i])
        muon.step()
    assert max(error(w.detach(), e) for w, e in zip(weights, expected, strict=True)) < 1e-5


def test_a_state_dict_without_the_later_settings_loads():
    weight = nn.Parameter(noise(3, 4))
    saved = Muon([weight]).state_dict()
    for name in ("coefficients", "cautious_decay", "momentum_warmup"):
        del saved["param_groups"][0][name]
    muon = Muon([weight])
    muon.load_state_dict(saved)
    weight.grad = noise(3, 4, seed=1)
    muon.step()
    assert not torch.equal(weight, noise(3, 4))


def small_network(dtype):
    network = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.LayerNorm(8))
    for seed, parameter in enumerate(network.parameters()):
        parameter.data = noise(*parameter.shape, seed=seed).bfloat16().to(dtype)
    return network


def take_steps(network, optimizers, steps):
    """With tiny gradients that every type holds exactly, and that lean one way."""
    for step in steps:
        for seed, parameter in enumerate(network.parameters()):
            signs = (noise(*parameter.shape, seed=seed) + noise(*parameter.shape, seed=step)).sign()
            parameter.grad = (signs * 2**-14).to(parameter.dtype)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_follow_float32_ones_and_resume(dtype):
    """Each step here is too small to change a bf16 weight, and its square underflows in fp16."""
    exact, narrow, resumed = map(small_network, (torch.float32, dtype, dtype))
    build = functools.partial(build_optimizers, muon_lr=1e-3, adamw_lr=3e-4)
    take_steps(exact, build(exact), range(100, 160))
    optimizers = build(narrow)
    take_steps(narrow, optimizers, range(100, 130))
    resumed.load_state_dict(narrow.state_dict())
    twins = build(resumed)
    for twin, optimizer in zip(twins, optimizers, strict=True):
        twin.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    take_steps(narrow, optimizers, range(130, 160))
    take_steps(resumed, twins, range(130, 160))
    for name, weight in exact.state_dict().items():
        for network in (narrow, resumed):
            assert torch.equal(network.state_dict()[name], weight.to(dtype))
    assert all(p.dtype == p.grad.dtype == dtype for p in narrow.parameters())


def test_frozen_parts_get_no_gradients_and_stay():
    network = small_network(torch.float32)
    network[2].requires_grad_(False)
    network(torch.arange(20)).square().sum().backward()
    optimizers = build_optimizers(network, rules={"table": {"match": "0.*", "optimizer": "frozen"}})
    for _ in range(2):
        network(torch.arange(20)).pow(3).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert all(parameter.grad is None for parameter in network.parameters())
    before = small_network(torch.float32).state_dict()
    moved = [name for name, p in network.named_parameters() if not torch.equal(p, before[name])]
    assert moved == ["1.weight", "1.bias"]

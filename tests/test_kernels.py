"""The CPU's kernels against the PyTorch code, which runs in float64."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import EVERY_OPTION, config_of, loud_model

from ivme_train.optim.fused import FusedAdamW, FusedMuon
from ivme_train.optim.muon import Muon
from ivme_train.runtime import devices, kernels
from ivme_train.runtime.compiler import eager
from ivme_train.runtime.cores import using_threads
from ivme_train.training.batch import IGNORE_INDEX, Batch
from ivme_train.training.fused.gradients import table_gradient
from ivme_train.training.fused.losses import FusedSampledSoftmax, token_losses
from ivme_train.training.fused.transformer import fused_forward
from ivme_train.training.losses.sampled_softmax import SampledSoftmax
from ivme_train.training.scoring import Row, score_rows

pytestmark = pytest.mark.integration
DTYPES = (torch.float32, torch.bfloat16)
# No size is a multiple of a vector, of a block of rows or of a block of queries.
ODD = ["model.width=40", "model.ffn=37", "model.context=150"]
# These fill whole panels, which are packed in another way.
ROUND = ["model.width=64", "model.heads=1", "model.ffn=160", "model.context=150"]
ALL_OPTIONS = [*EVERY_OPTION, "model.dropout=0.2", "model.kv_heads=2"]


def outputs_and_gradients(model, forward, packed=False):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(320, (3, 150), generator=generator)
    inputs = model.step_inputs(0, 1, range(3), 150)
    if packed:
        lengths = [[150], [1, 2, 70, 77], [64, 85, 1]]
        rows = [torch.cat([torch.arange(length) for length in row]) for row in lengths]
        inputs["positions"] = torch.stack(rows)
    hidden = forward(ids, **inputs)
    model.zero_grad()
    (hidden * torch.randn(hidden.shape, generator=generator)).sum().backward()
    gradients = [p.grad.to_dense() for p in model.parameters() if p.grad is not None]
    return [hidden.detach(), *gradients]


def worst_error(actual, exact):
    return max(float((a - b).norm() / b.norm()) for a, b in zip(actual, exact, strict=True))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("options", [ODD, ROUND, ODD + ALL_OPTIONS])
def test_the_fused_transformer_gives_the_models_gradients(options, packed):
    model = loud_model(*options)
    double = copy.deepcopy(model).double()
    exact = outputs_and_gradients(double, double.for_training(torch.float64, eager), packed)
    fp32, bf16 = (outputs_and_gradients(model, fused_forward(model, t), packed) for t in DTYPES)
    plain_bf16 = outputs_and_gradients(model, model.for_training(torch.bfloat16, eager), packed)
    assert worst_error(fp32, exact) < 1e-4
    assert worst_error(bf16, exact) < 1.5 * worst_error(plain_bf16, exact)


@pytest.mark.parametrize("processor", ["haswell", "nehalem"])
def test_narrower_vectors_give_the_same_gradients(processor, monkeypatch):
    if not torch.cpu._is_avx2_supported():
        pytest.skip("needs an x86 processor")
    flags = kernels._flags
    monkeypatch.setattr(kernels, "_flags", lambda dtype: [*flags(dtype), f"-march={processor}"])
    monkeypatch.setattr(kernels, "library", functools.cache(kernels.library.__wrapped__))
    model = loud_model(*ROUND, "model.pattern=ca")
    dtype, tolerance = (torch.float32, 1e-4) if processor == "haswell" else (torch.bfloat16, 0.1)
    exact = outputs_and_gradients(model, model.for_training(torch.float32, eager))
    assert worst_error(outputs_and_gradients(model, fused_forward(model, dtype)), exact) < tolerance


def test_frozen_weights_get_no_gradient_and_change_no_other():
    model = loud_model(*ODD, *ALL_OPTIONS)
    outputs_and_gradients(model, fused_forward(model, torch.float32))
    whole = {name: p.grad.to_dense() for name, p in model.named_parameters() if p.grad is not None}
    frozen = list(whole)[::2]
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    outputs_and_gradients(model, fused_forward(model, torch.float32))
    for name, expected in whole.items():
        gradient = model.get_parameter(name).grad
        assert gradient is None if name in frozen else torch.equal(gradient.to_dense(), expected)


def test_the_threads_change_no_bit():
    model, results = loud_model(*ODD, *ALL_OPTIONS), []
    for threads in (1, 3):
        with using_threads(threads):
            results.append(outputs_and_gradients(model, fused_forward(model, torch.bfloat16)))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(("rows", "width", "size"), [(70, 9, 101), (700, 64, 320)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_the_fused_loss_is_the_cross_entropy(rows, width, size, dtype, tolerance):
    generator = torch.Generator().manual_seed(0)
    hidden, head = (torch.randn(n, width, generator=generator).to(dtype) for n in (rows, size))
    targets = torch.randint(size, (rows,), generator=generator)
    targets[3] = IGNORE_INDEX

    exact = [tensor.double().requires_grad_() for tensor in (hidden, head)]
    logits = exact[0] @ exact[1].T
    losses = F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="none")
    losses.sum().backward()
    gradients = [torch.empty_like(hidden), torch.zeros(size, width)]
    actual = token_losses(hidden, head.float(), targets, *gradients)
    expected = [losses.detach(), exact[0].grad, exact[1].grad]
    assert worst_error([actual, *gradients], expected) < tolerance


@pytest.mark.parametrize(("samples", "neighbors"), [(31, 6), (31, 0), (400, 6)])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 3e-2)])
def test_the_fused_sampled_loss_draws_and_gives_the_same(samples, neighbors, precision, tolerance):
    generator = torch.Generator().manual_seed(0)
    model = loud_model(*ODD)
    sampling = [f"softmax_samples={samples}", f"counts.neighbors={neighbors}"]
    config = config_of("model.vocab_size=320", f"precision={precision}", *sampling)
    text = (320 * torch.rand(5000, generator=generator) ** 6).long()
    windows = text[: 3 * 151].view(3, 151)
    labels = windows[:, 1:].clone()
    labels[1, :9] = IGNORE_INDEX
    states = torch.randn(3, 150, 40, generator=generator).bfloat16()

    results = []
    for kind, dtype in [(SampledSoftmax, "fp32"), (FusedSampledSoftmax, precision)]:
        objective = kind(text, torch.ones_like(text).bool(), config)
        batch = objective.prepare(Batch({"ids": windows[:, :-1]}, {"ids": labels}, {}), step=1)
        hidden = states.to(devices.DTYPES[dtype], copy=True).requires_grad_()
        model.zero_grad()
        loss = objective.loss(model, hidden, batch)
        (loss / 7).backward()
        tokens, weights = objective.targets(batch)
        gradients = (hidden.grad, model.head.grad.to_dense())
        results.append([tokens, weights, loss.detach(), *gradients])
    (plain_tokens, *plain), (fused_tokens, *fused) = results
    assert torch.equal(fused_tokens, plain_tokens)
    assert worst_error(fused, plain) < tolerance


def weights_after_steps(new_optimizer, shapes, dtype, gradient_of=lambda dense: dense):
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    first = [weight.clone() for weight in weights]
    optimizer = new_optimizer(weights)
    for _ in range(4):
        optimizer.measured_errors = {}
        for weight in weights:
            weight.grad = gradient_of(torch.randn(weight.shape, generator=generator).to(dtype))
        optimizer.step()
    errors = [optimizer.measured_errors[w] for w in weights if w in optimizer.measured_errors]
    return [weight - before for weight, before in zip(weights, first, strict=True)] + errors


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nesterov": False, "scale": "adamw_rms", "coefficients": "polar_express", "ns_steps": 3},
        {"normalize_rows": True, "weight_decay": 0.3},
    ],
)
def test_fused_muon_takes_muons_steps(settings, dtype, tolerance):
    shapes = [(64, 96), (96, 64), (37, 21), (21, 37), (40, 40)]
    plain = functools.partial(Muon, dtype=torch.float64, **settings)
    fused = functools.partial(FusedMuon, dtype=dtype, **settings)
    exact = weights_after_steps(plain, shapes, torch.float64)
    assert worst_error(weights_after_steps(fused, shapes, torch.float32), exact) < tolerance


@pytest.mark.parametrize("variant", [{"cautious_decay": True}, {"momentum_warmup": 3}])
def test_fused_muon_leaves_other_variants_to_muon(variant):
    settings = variant | {"dtype": torch.float32, "weight_decay": 0.3}
    plain, fused = (
        weights_after_steps(functools.partial(kind, **settings), [(8, 12)], torch.float32)
        for kind in (Muon, FusedMuon)
    )
    assert all(map(torch.equal, plain, fused))


def test_fused_adamw_takes_torchs_steps_from_dense_and_sparse_gradients():
    def with_few_rows(gradient):
        return gradient * (gradient[:, :1] > 0.5) if gradient.ndim == 2 else gradient

    def as_list_of_rows(gradient):
        if gradient.ndim != 2:
            return gradient
        ids = (gradient[:, 0] > 0.5).nonzero()[:, 0].flip(0).repeat(2)
        return table_gradient(gradient, ids, gradient[ids], 0.5, torch.float32)

    shapes, settings = [(1100, 9), (7,), (3, 1, 5)], {"lr": 0.1, "weight_decay": 0.2}
    plain = functools.partial(torch.optim.AdamW, **settings)
    exact = weights_after_steps(plain, shapes, torch.float64, with_few_rows)
    fused = functools.partial(FusedAdamW, dtype=torch.float32, **settings)
    for form in (with_few_rows, as_list_of_rows):
        assert worst_error(weights_after_steps(fused, shapes, torch.float32, form), exact) < 1e-5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_reaches_the_loss_so_the_step_is_skipped(dtype, bad):
    for name in ("blocks.0.attn.q.weight", "blocks.0.mlp.gate.weight", "embed.weight"):
        model = loud_model()
        model.get_parameter(name).data[5, 3] = bad
        hidden = fused_forward(model, dtype)(torch.arange(20)[None]).detach()[0]
        assert not token_losses(hidden, model.head, torch.ones(20).long()).sum().isfinite()


def test_the_model_traces_whole_for_a_gpus_compiler():
    def compile(function, fullgraph=True):
        return torch.compile(function, dynamic=False, fullgraph=fullgraph, backend="aot_eager")

    model = loud_model(*ODD, *EVERY_OPTION, "model.dropout=0.2")
    exact = outputs_and_gradients(model, model.for_training(torch.float32, eager))
    traced = outputs_and_gradients(model, model.for_training(torch.float32, compile))
    assert worst_error(traced, exact) < 1e-4


@pytest.mark.parametrize("options", [[], ["model.logit_softcap=2"]])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.2)])
def test_fused_scoring_gives_the_models_losses(options, dtype, error):
    model, ids = loud_model(*ODD, *options), torch.arange(150) * 7 % 320
    ((_, found),) = score_rows(model, [(0, Row.of(ids, ids > 0))], dtype, fused=True)
    exact = F.cross_entropy(model.double()(ids[None, :-1])[0], ids[1:], reduction="none")
    assert abs(found.losses - exact.detach().numpy()).mean() < error
    hidden, head = torch.tensor([[1], [torch.nan]], dtype=dtype), torch.tensor([[0.0], [200], [0]])
    far_off, broken = token_losses(hidden, head, torch.tensor([0, 0]))
    assert far_off == 200 and broken.isnan()

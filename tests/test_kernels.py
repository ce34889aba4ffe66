"""The CPU's kernels against the PyTorch code, which runs in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import EVERY_OPTION, loud_model

from ivme_train.runtime.compiler import eager
from ivme_train.runtime.cores import using_threads
from ivme_train.training.fused import operations
from ivme_train.training.fused.transformer import fused_forward
from ivme_train.training.scoring import Row, score_rows

pytestmark = pytest.mark.integration
# No size is a multiple of a vector, of a group of rows or of a block of queries.
ODD = ["model.width=40", "model.ffn=37", "model.context=150"]


def outputs_and_gradients(model, forward):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(320, (3, 150), generator=generator)
    hidden = forward(ids, **model.step_inputs(0, 1, range(3), 150))
    model.zero_grad()
    (hidden * torch.randn(hidden.shape, generator=generator)).sum().backward()
    return [hidden.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]


def worst_error(actual, exact):
    return max(float((a - b).norm() / b.norm()) for a, b in zip(actual, exact, strict=True))


@pytest.mark.parametrize("options", [[], [*EVERY_OPTION, "model.dropout=0.2", "model.kv_heads=2"]])
def test_the_fused_transformer_gives_the_models_gradients(options):
    model = loud_model(*ODD, *options)
    double = copy.deepcopy(model).double()
    exact = outputs_and_gradients(double, double.for_training(torch.float64, eager))
    fp32, bf16 = (
        outputs_and_gradients(model, fused_forward(model, dtype))
        for dtype in (torch.float32, torch.bfloat16)
    )
    plain_bf16 = outputs_and_gradients(model, model.for_training(torch.bfloat16, eager))
    assert worst_error(fp32, exact) < 1e-4
    assert worst_error(bf16, exact) < 1.5 * worst_error(plain_bf16, exact)


def test_the_threads_change_no_bit():
    generator = torch.Generator().manual_seed(0)
    x, branch = torch.randn(2, 3, 150, 40, generator=generator)
    gradients = []
    for threads in (1, 3):
        weight = torch.ones(40, requires_grad=True)
        with using_threads(threads):
            operations.AddAndNorm.apply(x, branch, None, weight, 1e-6)[1].square().sum().backward()
        gradients.append(weight.grad)
    assert torch.equal(*gradients)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_the_fused_loss_is_the_weighted_cross_entropy(dtype, tolerance):
    generator = torch.Generator().manual_seed(0)
    hidden, head = (torch.randn(n, 9, generator=generator).to(dtype) for n in (70, 101))
    offsets, weights = (torch.rand(*shape, generator=generator) for shape in ([101], [70, 5]))
    targets = torch.randint(101, (70, 5), generator=generator)
    weights[3] = 0

    exact = [tensor.double().requires_grad_() for tensor in (hidden, head)]
    losses = -(exact[0] @ exact[1].T + offsets).log_softmax(-1).gather(1, targets)
    (losses * weights).sum().backward()
    d_head = torch.zeros(101, 9)
    actual = operations.cross_entropy(hidden, head, d_head, offsets, targets, weights)
    expected = [losses[:, 0].detach(), exact[0].grad, exact[1].grad]
    assert worst_error([*actual, d_head], expected) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_reaches_the_loss_so_the_step_is_skipped(dtype, bad):
    for name in ("blocks.0.attn.q.weight", "blocks.0.mlp.gate.weight", "embed.weight"):
        model = loud_model()
        model.get_parameter(name).data[5, 3] = bad
        hidden = fused_forward(model, dtype)(torch.arange(20)[None]).detach()[0]
        head, targets = model.head.detach().to(dtype), torch.ones(20, 1, dtype=torch.int64)
        arguments = (torch.zeros(head.shape), torch.zeros(len(head)), targets, targets.float())
        assert not operations.cross_entropy(hidden, head, *arguments)[0].sum().isfinite()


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
    logits = torch.tensor([[0, 200, 0], [0, torch.nan, 0]], dtype=dtype)
    far_off, broken = operations.token_losses(logits, torch.tensor([0, 0]))
    assert far_off == 200 and broken.isnan()

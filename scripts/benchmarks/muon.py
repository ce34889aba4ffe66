"""One Muon step over a preset's matrices, and Newton-Schulz's error against float64."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.common import Row, configured, peer_muon_step
from benchmarks.turns import Entrant, Pause, take_turns
from ivme_train import Muon, zeropower_via_newtonschulz5
from ivme_train.config.run import RunSpec
from ivme_train.model.build import empty_model
from ivme_train.optim.newton_schulz import QUINTIC
from ivme_train.runtime.devices import applied


def measure(arguments: Namespace) -> list[Row]:
    return [_row(name, arguments) for name in (arguments.models or "tiny,base").split(",")]


def _row(name: str, arguments: Namespace) -> Row:
    config = configured(f"model={name}", *arguments.overrides)
    timings = take_turns(
        [Entrant(_ours, config, True), Entrant(_peer, config, False)], 3, arguments.size or 20
    )
    ours, peer = (1000 * timing.step_seconds for timing in timings)
    row = {
        "model": name,
        "device": config.device,
        "ours_ms": ours,
        "peer_ms": peer,
        "speedup": peer / ours,
    }

    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(
        torch.randn(config.model.width, config.model.ffn), full_matrices=False
    )
    for power in (0, 0.5, 1, 2):  # singular values fall as i^-power
        matrix = (u * torch.arange(1.0, len(v) + 1) ** -power) @ v
        exact, on_device = _plain(matrix.double()), matrix.to(config.device)
        results = {
            "ours": zeropower_via_newtonschulz5(on_device),
            "plain_bf16": _plain(on_device.bfloat16()),
        }
        for method, result in results.items():
            row[f"{method}_error_p{power}"] = ((result.cpu() - exact).norm() / exact.norm()).item()
    return row


def _ours(config: RunSpec, after_step: Pause) -> None:
    _step_for_ever(lambda weights: Muon(weights).step, config, after_step)


def _peer(config: RunSpec, after_step: Pause) -> None:
    _step_for_ever(peer_muon_step, config, after_step)


def _step_for_ever(
    make_step: Callable[[list[nn.Parameter]], Pause], config: RunSpec, after_step: Pause
) -> None:
    shapes = [
        p.shape
        for p in empty_model(config.model).get_submodule("blocks").parameters()
        if p.ndim == 2
    ]
    with applied(config) as device:
        weights = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        step = make_step(weights)
        while True:
            step()
            after_step()


def _plain(x: Tensor) -> Tensor:
    """The textbook iteration, rounding after every operation."""
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        a, b, c = QUINTIC
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x

"""Each rank's part of the Muon step, timed in turn on one core, so that ranks do not compete."""

from __future__ import annotations

from argparse import Namespace
from statistics import median

import torch

from benchmarks.common import Row, configured, seconds
from ivme_train.model.build import new_model
from ivme_train.optim.groups import split_parameters
from ivme_train.optim.hybrid import HybridOptimizer
from ivme_train.runtime.devices import DTYPES, applied
from ivme_train.runtime.world import World
from ivme_train.training.distributed import MuonShards

RANKS = (1, 2, 4, 8)


def measure(arguments: Namespace) -> list[Row]:
    config = configured(f"model={arguments.models or 'base'}", "threads=1", *arguments.overrides)
    with applied(config) as device:
        model = new_model(config.model, config.seed).to(device)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        groups, dtype = split_parameters(model, config.optim.groups), DTYPES[config.precision]
        worlds = [World(rank, size) for size in RANKS for rank in range(size)]
        optimizers = {
            world: HybridOptimizer(
                groups, config.optim, config.peak_rates, dtype, MuonShards(groups, world).elsewhere
            )
            for world in worlds
        }
        rounds = [
            {world: seconds(optimizers[world].muon.step, config.device) for world in worlds}
            for _ in range(arguments.size or 10)
        ]
    shares = {world: median(took[world] / took[World()] for took in rounds) for world in worlds}
    state = {w: sum(t.nbytes for t in o.muon_tensors().values()) for w, o in optimizers.items()}
    return [
        {
            "ranks": size,
            "time_share": max(shares[w] for w in worlds if w.size == size),
            "state_share": max(state[w] for w in worlds if w.size == size) / state[World()],
        }
        for size in RANKS
    ]

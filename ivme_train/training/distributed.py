"""What ranks send each other in a step: gradients to all, and each Muon matrix from its owner."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ivme_train.optim.groups import Group
from ivme_train.optim.muon import cost
from ivme_train.runtime.world import World


def _views(flat: Tensor, like: list[nn.Parameter]) -> list[Tensor]:
    """Cut a flat tensor into views with the shapes of these parameters."""
    parts = flat.split([parameter.numel() for parameter in like])
    return [part.view_as(parameter) for part, parameter in zip(parts, like, strict=True)]


class GradientAllReduce:
    """Sums each block's gradients over the ranks while the backward pass goes on below it.

    DistributedDataParallel regroups its buckets after its first step. That changes the order of
    the sums, so a resumed run would not equal an unbroken one. These buckets never change.
    """

    def __init__(self, model: nn.Module) -> None:
        trained = [(n, p) for n, p in model.named_parameters() if p.requires_grad][::-1]
        by_block = itertools.groupby(trained, key=lambda item: item[0].split(".")[:2])
        self._members = [[parameter for _, parameter in block] for _, block in by_block]
        self._buckets = [m[0].new_zeros(sum(p.numel() for p in m)) for m in self._members]
        self._waiting: list[int] = []  # for each bucket, the gradients that are still to come
        self._sent: list[Any] = []
        for index, members in enumerate(self._members):
            for parameter in members:
                parameter.register_post_accumulate_grad_hook(functools.partial(self._ready, index))

    def zero(self) -> None:
        """Clear the buckets, and make each parameter's gradient a view into its bucket."""
        self._waiting, self._sent = [], []
        for bucket, members in zip(self._buckets, self._members, strict=True):
            for parameter, view in zip(members, _views(bucket.zero_(), members), strict=True):
                parameter.grad = view

    def before_last_micro_batch(self) -> None:
        """From now on, send each bucket as soon as its gradients are complete."""
        self._waiting = [len(members) for members in self._members]

    def finish(self) -> None:
        """Send the buckets in which some parameter got no gradient, and wait for all the sums."""
        self._waiting = [0] * len(self._buckets)
        self._send()
        for work in self._sent:
            work.wait()

    def _ready(self, index: int, _parameter: Tensor) -> None:
        if self._waiting:
            self._waiting[index] -= 1
            self._send()

    def _send(self) -> None:
        """Send the complete buckets, always in one order, because collectives pair up by order."""
        for index in range(len(self._sent), len(self._buckets)):
            if self._waiting[index]:
                return
            self._sent.append(dist.all_reduce(self._buckets[index], async_op=True))


def divide_by_cost(matrices: dict[str, nn.Parameter], ranks: int) -> list[list[str]]:
    """Return each rank's matrices. The costliest goes first, to the rank with the least work."""
    shares: list[list[str]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for name in sorted(matrices, key=lambda name: -cost(matrices[name])):
        rank = loads.index(min(loads))
        shares[rank].append(name)
        loads[rank] += cost(matrices[name])
    return shares


class MuonShards:
    """Each matrix has one owner, which keeps its momentum, updates it and sends it round."""

    def __init__(self, groups: list[Group], world: World) -> None:
        muon_groups = [group for group in groups if group.rule.optimizer == "muon"]
        matrices = {name: p for group in muon_groups for name, p in group.parameters.items()}
        shares = divide_by_cost(matrices, world.size)
        self.elsewhere = set(matrices) - set(shares[world.rank])  # those that other ranks own
        self._flat_weights: dict[int, Tensor] = {}
        for rank, names in enumerate(shares):
            if names and world.size > 1:  # an owner's matrices lie together, to travel as one
                owned = [matrices[name] for name in names]
                flat = torch.cat([parameter.detach().flatten() for parameter in owned])
                self._flat_weights[rank] = flat
                for parameter, view in zip(owned, _views(flat, owned), strict=True):
                    parameter.data = view

    def share_weights(self) -> None:
        """Send each owner's updated matrices to the other ranks."""
        sent = [dist.broadcast(w, rank, async_op=True) for rank, w in self._flat_weights.items()]
        for work in sent:
            work.wait()

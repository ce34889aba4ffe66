"""What ranks send each other in a step: gradients to all, and each Muon matrix from its owner."""

from __future__ import annotations

import functools
import itertools
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ivme_train.optim.groups import Group
from ivme_train.optim.muon import cost
from ivme_train.runtime.world import World


def _views(flat: Tensor, like: list[nn.Parameter]) -> list[Tensor]:
    parts = flat.split([parameter.numel() for parameter in like])
    return [part.view_as(parameter) for part, parameter in zip(parts, like, strict=True)]


def _sum_of_rows(gradient: Tensor) -> Tensor:
    rows, values = gradient.indices()[0], gradient.values()
    most = rows.new_tensor(len(rows))
    dist.all_reduce(most, dist.ReduceOp.MAX)
    # Ranks must send equal sizes. Zeros for a row that is listed already change nothing.
    spare = int(most) - len(rows)
    gathered = []
    for own in (torch.cat([rows, rows[:1].expand(spare)]), F.pad(values, (0, 0, 0, spare))):
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, own)
        gathered.append(torch.cat(parts))
    return torch.sparse_coo_tensor(
        gathered[0][None], gathered[1], gradient.shape, check_invariants=False
    )


class GradientAllReduce:
    """Sums each block's gradients over the ranks while the backward pass goes on below it.

    DistributedDataParallel regroups its buckets after its first step. That changes the order of
    the sums, so a resumed run would not equal an unbroken one. These buckets never change.
    """

    def __init__(self, model: nn.Module, tables: list[Tensor]) -> None:
        """Of `tables`, whose gradients are sparse, only the rows that were used travel."""
        self._tables = tables
        trained = [(n, p) for n, p in model.named_parameters() if p.requires_grad][::-1]
        trained = [(n, p) for n, p in trained if all(p is not table for table in tables)]
        by_block = itertools.groupby(trained, key=lambda item: item[0].split(".")[:2])
        self._members = [[parameter for _, parameter in block] for _, block in by_block]
        self._buckets = [m[0].new_zeros(sum(p.numel() for p in m)) for m in self._members]
        self._waiting: list[int] = []
        self._sent: list[Any] = []
        for index, members in enumerate(self._members):
            for parameter in members:
                parameter.register_post_accumulate_grad_hook(functools.partial(self._ready, index))

    def zero(self) -> None:
        self._waiting, self._sent = [], []
        for bucket, members in zip(self._buckets, self._members, strict=True):
            for parameter, view in zip(members, _views(bucket.zero_(), members), strict=True):
                parameter.grad = view

    def before_last_micro_batch(self) -> None:
        self._waiting = [len(members) for members in self._members]

    def finish(self) -> None:
        """Also sends the buckets in which some parameter got no gradient."""
        self._waiting = [0] * len(self._buckets)
        self._send()
        for work in self._sent:
            work.wait()
        for table in self._tables:
            table.grad = _sum_of_rows(cast(Tensor, table.grad).coalesce())

    def _ready(self, index: int, _parameter: Tensor) -> None:
        if self._waiting:
            self._waiting[index] -= 1
            self._send()

    def _send(self) -> None:
        """Always in the same order, because collectives pair up by order."""
        while (index := len(self._sent)) < len(self._buckets) and not self._waiting[index]:
            self._sent.append(dist.all_reduce(self._buckets[index], async_op=True))


def divide_by_cost(matrices: dict[str, nn.Parameter], ranks: int) -> list[list[str]]:
    """The costliest matrix goes first, each to the rank with the least work so far."""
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
        self.elsewhere = set(matrices) - set(shares[world.rank])
        self._flat_weights: dict[int, Tensor] = {}
        for rank, names in enumerate(shares):
            if names and world.size > 1:  # an owner's matrices lie together, to travel as one
                owned = [matrices[name] for name in names]
                flat = self._flat_weights[rank] = torch.cat([p.detach().flatten() for p in owned])
                for parameter, view in zip(owned, _views(flat, owned), strict=True):
                    parameter.data = view

    def share_weights(self) -> None:
        sent = [dist.broadcast(w, rank, async_op=True) for rank, w in self._flat_weights.items()]
        for work in sent:
            work.wait()

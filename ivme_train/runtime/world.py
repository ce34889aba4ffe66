"""The processes that train together. With one process, every method here does nothing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous

from ivme_train.errors import IvmeError
from ivme_train.runtime.launch import process_count

T = TypeVar("T")
STEP_TIMEOUT = timedelta(minutes=10)
# The others wait this long while the leader prepares data or writes a checkpoint.
LEADER_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    patient_group: Any = None

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def sum_number(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(total, group=self.patient_group)
        return total.item()

    def leaders(self, number: int) -> int:
        """The leader's number, on every rank."""
        return round(self.sum_number(number * self.is_leader))

    def share(self, total: int) -> range:
        """This rank's part of range(total). Parts differ in size by at most one."""
        return range(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def from_leader(self, work: Callable[[], T]) -> T:
        """Runs `work` on the leader alone. Every rank gets its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_leader:
            try:
                outcome[0] = work()
            except (IvmeError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, src=0, group=self.patient_group)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def everywhere(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank, however long it takes. If one fails, all raise its error."""
        if self.size == 1:
            return work()
        failure = None
        try:
            result = work()
        except IvmeError as error:
            failure = error
        failures: list[Any] = [None] * self.size
        dist.all_gather_object(failures, failure, group=self.patient_group)
        for rank, failure in enumerate(failures):
            if failure:
                raise type(failure)(f"Rank {rank}: {failure}")
        return result

    def merged_on_leader(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.size == 1:
            return tensors
        parts: list[Any] | None = [None] * self.size if self.is_leader else None
        on_cpu = {name: tensor.cpu() for name, tensor in tensors.items()}
        dist.gather_object(on_cpu, parts, dst=0, group=self.patient_group)
        return {name: tensor for part in parts or [] for name, tensor in part.items()}


@contextlib.contextmanager
def join_world(device: str) -> Iterator[World]:
    if process_count() == 1:
        yield World()
        return
    store, rank, size = next(rendezvous("env://", timeout=STEP_TIMEOUT))
    # torchrun keeps its store over a restart, and the dead ranks' addresses with it.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"attempt-{attempt}", store)  # type: ignore[attr-defined]
    # With device=auto, a resumed run may yet turn out to be a CPU run.
    backend = "cpu:gloo,cuda:nccl" if device != "cpu" and torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=STEP_TIMEOUT)
    try:
        yield World(rank, size, dist.new_group(backend="gloo", timeout=LEADER_TIMEOUT))
    finally:
        dist.destroy_process_group()

"""The processes that train together. With one process, every method here does nothing."""

from __future__ import annotations

import contextlib
import time
import uuid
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
    """This process's rank among those that train together, and what they can do together."""

    rank: int = 0
    size: int = 1
    slow_group: Any = None  # on the CPU, with the leader's long timeout

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0, which alone writes to the run's folder and the screen."""
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks in place, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def sum_numbers(self, values: list[float]) -> list[float]:
        """Return each value's sum over the ranks. It goes between the hosts, so no GPU waits."""
        if self.size == 1:
            return values
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self.slow_group)
        return totals.tolist()

    def any(self, *flags: object) -> list[bool]:
        """Return for each flag whether it is set on some rank."""
        return [total > 0 for total in self.sum_numbers([float(bool(flag)) for flag in flags])]

    def broadcast(self, number: int) -> int:
        """Return the leader's number on every rank."""
        return round(self.sum_numbers([number if self.is_leader else 0])[0])

    def share(self, total: int) -> range:
        """Return this rank's part of range(total). Parts differ in size by at most one."""
        return range(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def from_leader(self, work: Callable[[], T]) -> T:
        """Run `work` on the leader alone. Every rank gets its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]  # the result, and the error
        if self.is_leader:
            try:
                outcome[0] = work()
            except (IvmeError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, src=0, group=self.slow_group)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def everywhere(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank, however long it takes. If one fails, all raise its error."""
        if self.size == 1:
            return work()
        failure = None
        try:
            result = work()
        except IvmeError as error:
            failure = error
        failures: list[Any] = [None] * self.size
        dist.all_gather_object(failures, failure, group=self.slow_group)
        for rank, failure in enumerate(failures):
            if failure:
                raise type(failure)(f"Rank {rank}: {failure}")
        return result

    def merged_on_leader(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return all the ranks' tensors on the leader, and none on the others."""
        if self.size == 1:
            return tensors
        parts: list[Any] | None = [None] * self.size if self.is_leader else None
        on_cpu = {name: tensor.cpu() for name, tensor in tensors.items()}
        dist.gather_object(on_cpu, parts, dst=0, group=self.slow_group)
        return {name: tensor for part in parts or [] for name, tensor in part.items()}


def _attempt(store: Any, rank: int, size: int) -> str:
    """Return a name for this attempt at the run, on which the live ranks agree.

    torchrun keeps its store over a restart, and the dead ranks' addresses with it. Each machine
    counts its own restarts, so that count cannot be the name. Instead each rank posts a random
    request, and the leader replies with its own random name until every rank has acknowledged it.
    """
    fresh = uuid.uuid4().hex
    if rank:
        store.set(f"ivme/question/{rank}", fresh)
        name = str(store.get(f"ivme/answer/{fresh}").decode())
        store.set(f"ivme/heard/{name}/{rank}", "")
        return name
    waiting = set(range(1, size))
    deadline = time.monotonic() + STEP_TIMEOUT.total_seconds()
    while waiting:
        if time.monotonic() > deadline:
            raise IvmeError(f"Rank {min(waiting)} has not joined. See what its machine printed.")
        for question in (f"ivme/question/{r}" for r in waiting):
            if store.check([question]):
                store.set(f"ivme/answer/{store.get(question).decode()}", fresh)
        time.sleep(0.02)
        waiting = {r for r in waiting if not store.check([f"ivme/heard/{fresh}/{r}"])}
    return fresh


@contextlib.contextmanager
def join_world(device: str) -> Iterator[World]:
    """Connect to the other processes that torchrun started, if any, and leave them afterwards."""
    if process_count() == 1:
        yield World()
        return
    store, rank, size = next(rendezvous("env://", timeout=STEP_TIMEOUT))
    store = dist.PrefixStore(_attempt(store, rank, size), store)  # type: ignore[attr-defined]
    # With device=auto, a resumed run may yet turn out to be a CPU run.
    backend = "gloo"  # which also carries CUDA tensors, on Windows, where there is no NCCL
    if device != "cpu" and torch.cuda.is_available() and dist.is_nccl_available():
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=STEP_TIMEOUT)
    try:
        yield World(rank, size, dist.new_group(backend="gloo", timeout=LEADER_TIMEOUT))
    finally:
        dist.destroy_process_group()

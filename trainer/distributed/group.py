"""The job's processes, and the few things that they do together on the CPU."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer import torch_compat
from trainer.data.trees import is_dense
from trainer.distributed.first_exchange import FirstExchange, dist_backend
from trainer.distributed.rendezvous import open_store
from trainer.hardware.launch import Launch
from trainer.messages import UserError
from trainer.watchdog.stacks import register_collectives
from trainer.watchdog.watchdog import Watchdog

T = TypeVar("T")
TIMEOUT = timedelta(days=1)  # The watchdog ends a hang long before this, and says who caused it.
BROADCAST_BUFFER_BYTES = 256 << 20
PAUSE_BEFORE_FORK_SECONDS = 0.003

register_collectives(__file__)  # A rank that stands still here is waiting, and isn't the cause of a hang.


@dataclass(frozen=True)
class Group:
    """The ranks of a job. `Group()` is a job of one process, in which nothing is sent.

    Every method but `collective_count` is a collective: all ranks must call it, in the same order.
    """

    rank: int = 0
    size: int = 1
    store: dist.Store | None = None
    cpu: Any = None  # gloo, so that agreeing on something never waits for a GPU

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in the order of the ranks. It must be picklable."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.cpu)
        return values

    def barrier(self) -> None:
        """Wait until every rank has got here."""
        self.gather(None)

    def broadcast(self, value: T, source: int = 0) -> T:
        """The `value` of rank `source`. It must be picklable."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source, group=self.cpu)
        return box[0]

    def largest(self, values: Sequence[float]) -> list[float]:
        """For each position in `values`, the maximum over the ranks."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.cpu)
        return tensor.tolist()

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on some rank."""
        return bool(self.largest([flag])[0])

    def total(self, value: float) -> float:
        """The sum of `value` over the ranks."""
        if self.size == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(tensor, group=self.cpu)
        return tensor.item()

    def collective_count(self) -> int:
        """How many have run in torch's default group, which is the one that a recipe's own would use."""
        return torch_compat.collectives_so_far() if self.size > 1 else 0

    def copy_from_first(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite `tensors` with rank 0's. Sparse ones, which can't be broadcast, stay as each rank built them."""
        if self.size == 1:
            return
        dense = [tensor.detach() for tensor in tensors if is_dense(tensor)]
        if dense:
            torch_compat.broadcast_coalesced(dist.group.WORLD, dense, BROADCAST_BUFFER_BYTES, 0)


@contextmanager
def join(launch: Launch, strategy: str, device: torch.device, watchdog: Watchdog) -> Iterator[Group]:
    """Wait for the other ranks, connect to them, and check that the link works."""
    if strategy not in ("ddp", "fsdp"):
        yield Group()
        return
    if sys.platform == "win32":
        raise UserError(
            f"{strategy.upper()} needs Linux, which WSL 2 provides. On Windows itself, train in one process."
        )
    if launch.world_size > 1:
        group = _connect(launch, device, watchdog)
    else:
        group = _init_process_groups(launch, device, dist.HashStore())
    yield group
    # Not in a `finally`: after an error the other ranks may never come.
    dist.barrier(group.cpu)
    dist.destroy_process_group()


def _let_gloo_finish() -> None:
    """Just after a collective, gloo's thread enters Python to free the tensors, and locks the list of threads.

    On Python 3.11, a child that is forked at that moment waits for the lock forever.
    """
    if dist.is_initialized():
        time.sleep(PAUSE_BEFORE_FORK_SECONDS)


if sys.version_info < (3, 12) and hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_let_gloo_finish)


def _connect(launch: Launch, device: torch.device, watchdog: Watchdog) -> Group:
    exchange = FirstExchange(launch, device, watchdog)
    store = open_store(launch)
    watchdog.connect(store)
    with exchange.connecting():
        group = _init_process_groups(launch, device, store)
        work = exchange.start(group.cpu)
    exchange.finish(work)
    return group


def _init_process_groups(launch: Launch, device: torch.device, store: dist.Store) -> Group:
    dist.init_process_group(
        dist_backend(device), store=store, rank=launch.rank, world_size=launch.world_size, timeout=TIMEOUT
    )
    cpu_group = dist.new_group(backend="gloo", timeout=TIMEOUT)
    return Group(launch.rank, launch.world_size, store, cpu_group)

"""A run changes its process, which is the caller's when it is started from Python. This puts things back."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import threadpoolctl
import torch
import torch.distributed as dist

from trainer import messages
from trainer.data.order import save_cpu_generators
from trainer.hardware.cpu import THREAD_VARIABLES, bind_to

_SWITCHES = (
    (torch.backends.cudnn, "benchmark"),
    (torch.backends.cudnn, "allow_tf32"),
    (torch.backends.cuda.matmul, "allow_tf32"),
)
_left_groups: list[object] = []  # by a run that failed


@contextmanager
def restoring_process_state() -> Iterator[None]:
    """Otherwise the next run would take this one's thread limit for the user's, and list its notices as its own.

    And the caller's random search would draw the same numbers after each run, since a run seeds the generators.
    """
    # Not right after the failure: leaving a group can wait for ranks that never come. Those that call again are alive.
    if _left_groups and _left_groups.pop() is dist.group.WORLD:
        dist.destroy_process_group()
    had_group = dist.is_initialized()
    with ExitStack() as stack:
        _restore_generators_later(stack)
        stack.callback(_free_memory, was_frozen=gc.get_freeze_count() > 0)
        _restore_cores_later(stack)
        for owner, name in _SWITCHES:
            stack.callback(setattr, owner, name, getattr(owner, name))
        messages.notices.clear()
        try:
            yield
        finally:
            if dist.is_initialized() and not had_group:
                _left_groups.append(dist.group.WORLD)


def _restore_cores_later(stack: ExitStack) -> None:
    if hasattr(os, "sched_getaffinity"):
        stack.callback(_bind_again, os.sched_getaffinity(0))
    for name in THREAD_VARIABLES:
        stack.callback(_set_variable, name, os.environ.get(name))
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    stack.enter_context(threadpoolctl.threadpool_limits(None))


def _restore_generators_later(stack: ExitStack) -> None:
    stack.callback(save_cpu_generators())
    if torch.cuda.is_initialized():
        stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())


def _bind_again(cores: set[int]) -> None:
    if os.sched_getaffinity(0) != cores:
        bind_to(tuple(cores))


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _free_memory(was_frozen: bool) -> None:
    """The next run plans by the memory that is free, and torch compiles one function only so many times."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    if not was_frozen:
        gc.unfreeze()  # Capturing a CUDA graph froze the run's objects.
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()

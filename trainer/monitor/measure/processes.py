"""Finds the processes that a rank has started, which are mostly its loader's workers."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from trainer.hardware.cpu import read_text


def child_pids(pid: int, thread: int) -> list[int]:
    """The children that the process's first thread or `thread` started. `thread` is a native id."""
    listings = [Path(f"/proc/{pid}/task/{task}/children") for task in {pid, thread}]
    if Path(f"/proc/self/task/{os.getpid()}/children").exists():  # psutil would read every process on the host.
        return [int(child) for listing in listings for child in read_text(listing).split()]
    with suppress(psutil.Error):
        return [child.pid for child in psutil.Process(pid).children()]
    return []


def is_another_rank(pid: int) -> bool:
    """Whether that child trains too, and so is no worker. Under Lightning, rank 0 starts the others."""
    with suppress(psutil.Error, OSError):
        theirs = psutil.Process(pid).environ().get("LOCAL_RANK")
        own = os.environ.get("LOCAL_RANK", "0")
        own_at_start = psutil.Process().environ().get("LOCAL_RANK")  # A forked worker shows this one.
        return theirs not in (None, own, own_at_start)
    return False

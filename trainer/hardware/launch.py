"""How this process was started, and what the ranks of one node can share without a process group."""

import fcntl
import hashlib
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from trainer.files import replacing

T = TypeVar("T")


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    user_threads: int | None = None


def read_launch() -> Launch:
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if threads == "1" and local_size > 1 and not _torchrun_was_given("OMP_NUM_THREADS"):
        threads = ""
    return Launch(
        rank=int(os.environ.get("RANK", 0)),
        world_size=int(os.environ.get("WORLD_SIZE", 1)),
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        local_size=local_size,
        user_threads=int(threads) if threads.isdigit() and int(threads) else None,
    )


def attempt_folder() -> Path | None:
    """torchrun's scratch folder for this node's current attempt. Its parent outlives restarts."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return error_file.parents[1] if error_file.name == "error.json" else None


def once_per_node(key: str, build: Callable[[], T]) -> T:
    """Call `build` in the first rank of this node that gets here, and give the others its result."""
    folder = attempt_folder()
    if folder is None or os.environ.get("LOCAL_WORLD_SIZE", "1") == "1":
        return build()
    result = folder / hashlib.sha256(os.fsencode(key)).hexdigest()
    with result.with_suffix(".lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if result.exists():
            with result.open("rb") as file:
                return pickle.load(file)
        value = build()
        with replacing(result) as partial:
            pickle.dump(value, partial, protocol=pickle.HIGHEST_PROTOCOL)
        return value


def _torchrun_was_given(variable: str) -> bool:
    # torchrun sets its default after it starts, and /proc shows only the environment that it started with.
    try:
        return variable in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return False

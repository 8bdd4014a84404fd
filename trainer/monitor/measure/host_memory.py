"""The host memory that this rank and its workers hold, and how much more they could get."""

import os
import re
import threading
from contextlib import suppress
from pathlib import Path
from time import perf_counter, thread_time

import psutil

from trainer.hardware.cpu import free_memory, memory_limit, read_text
from trainer.monitor.measure.processes import child_pids, is_another_rank

# An exact count walks the page tables, 10 ms or more for a process that has imported torch.
EXACT_COUNT_SHARE = 0.002  # of one core
LONE_COUNT_SHARE = 0.0001  # without workers, which copy shared pages where no counter shows it
_PROC = Path("/proc")
_KILOBYTES = re.compile(r"^(\w+):\s+(\d+) kB", re.MULTILINE)
_COUNTERS = re.compile(r"\n(RssAnon|RssShmem|VmSwap):\s+(\d+) kB")
_MAPPING = re.compile(r"^[0-9a-f]+-[0-9a-f]+ \S+ \S+ \S+ \d+ *(.*)$", re.MULTILINE)
_NOT_ON_DISK = ("/dev/shm/", "/dev/zero", "/memfd:", "/SYSV")


class HostMemoryReader:
    """Each call gives these readings, in GB:

    host_memory_gb     what this process and its workers hold. A page that they share counts once.
    worker_memory_gb   the part of that which only one worker has
    host_free_gb       how much more they could get, within any limit of a cgroup or of `ulimit`
    host_limit_gb      the tightest of those limits, or else all the host's memory

    Mapped files are left out, since the kernel drops their pages when it needs room. Between two exact counts, each
    process's own counter says how much it has grown.
    """

    def __init__(self, training_thread: int | None = None) -> None:
        """`training_thread` is the native id of the thread that starts the workers. By default it is this one."""
        self._thread = training_thread or threading.get_native_id()
        self._limit = memory_limit()
        self._has_cgroup_limit = self._limit < psutil.virtual_memory().total
        self._most_children = 0
        self._count_exactly()

    def __call__(self) -> dict[str, float]:
        has_more_workers = len(child_pids(os.getpid(), self._thread)) > self._most_children
        if has_more_workers or perf_counter() >= self._next_count_at:
            self._count_exactly()
        growth = {pid: (_counter(pid) or before) - before for pid, before in self._counters.items()}
        total = self._total + sum(growth.values())
        workers = self._workers + sum(growth.values()) - growth[os.getpid()]

        free = free_memory() if self._has_cgroup_limit else psutil.virtual_memory().available
        limit = self._limit
        for process_limit, used in _process_limits():
            free = min(free, process_limit - used)
            limit = min(limit, process_limit)
        readings = {"host_memory_gb": total, "worker_memory_gb": workers, "host_free_gb": free, "host_limit_gb": limit}
        return {name: max(0, size) / 1e9 for name, size in readings.items()}

    def _count_exactly(self) -> None:
        began = thread_time()
        children = child_pids(os.getpid(), self._thread)
        self._most_children = max(len(children), self._most_children)
        self._total = self._workers = 0
        self._counters: dict[int, int] = {}
        for pid in [os.getpid(), *_workers_among(children)]:
            self._counters[pid] = _counter(pid)
            share, private = _share_and_private(pid)
            self._total += share
            if pid != os.getpid():
                self._workers += private
        share_of_core = EXACT_COUNT_SHARE if self._most_children else LONE_COUNT_SHARE
        self._next_count_at = perf_counter() + (thread_time() - began) / share_of_core


def _workers_among(children: list[int]) -> list[int]:
    """With their descendants, since a fork server stands between a rank and its workers."""
    workers = []
    for pid in children:
        if not is_another_rank(pid):
            workers += [pid, *_workers_among(child_pids(pid, pid))]
    return workers


def _counter(pid: int) -> int:
    """Bytes that are cheap to read, and that grow as the process does. It is 0 for one that has ended."""
    status = _sizes(read_text(_PROC / f"{pid}/status"), _COUNTERS)
    if "RssAnon" not in status:
        return _resident(pid)
    # Each worker would count the same shared pages again.
    shared = status.get("RssShmem", 0) if pid == os.getpid() else 0
    return status["RssAnon"] + status.get("VmSwap", 0) + shared


def _share_and_private(pid: int) -> tuple[int, int]:
    """The process's proportional share (PSS), which divides each page among those that have it, and its own bytes."""
    sizes = _sizes(read_text(_PROC / f"{pid}/smaps_rollup"))
    if "Pss_Anon" in sizes:
        return sizes["Pss_Anon"] + sizes["Pss_Shmem"] + sizes.get("SwapPss", 0), sizes["Private_Dirty"]

    _, *names_and_texts = _MAPPING.split(read_text(_PROC / f"{pid}/smaps"))  # Before Linux 5.3.
    if not names_and_texts:  # On Windows and macOS workers are spawned, and share little.
        resident = _resident(pid)
        return resident, resident
    share = private = 0
    for name, text in zip(names_and_texts[::2], names_and_texts[1::2], strict=True):
        if not name.startswith("/") or name.startswith(_NOT_ON_DISK):
            sizes = _sizes(text)
            share += sizes.get("Pss", 0)
            private += sizes.get("Private_Dirty", 0)
    return share, private


def _resident(pid: int) -> int:
    with suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return getattr(memory, "private", memory.rss - getattr(memory, "shared", 0))  # Windows has the first.
    return 0


def _sizes(text: str, pattern: re.Pattern[str] = _KILOBYTES) -> dict[str, int]:
    return {name: 1024 * int(kilobytes) for name, kilobytes in pattern.findall(text)}


def _process_limits() -> list[tuple[int, int]]:
    """The limits of `ulimit -v` and `ulimit -d` that are set, each with the bytes that count against it."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return []
    import resource  # which Windows lacks

    limits = []
    for kind, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            limits.append((limit, getattr(psutil.Process().memory_info(), field)))
    return limits

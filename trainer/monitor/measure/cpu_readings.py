"""CPU use of this rank and its workers, as rates between one call and the next."""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from time import perf_counter

import psutil

from trainer.hardware.cpu import allowed_cores, cgroup_folders, core_seconds, read_text
from trainer.monitor.measure.processes import child_pids, is_another_rank

MIN_WANTED_CORES = 0.25  # Cores that mostly sleep are often late to wake, which costs the job nothing.


class CpuReader:
    """Each call gives these readings for the time since the call before, as far as the system has them:

    process_cores     cores that this process kept busy
    worker_cores      the same for its children, the loader's workers
    idle_cores        cores of the node that had nothing to do
    busy_cores        of the cores that this rank may run on, those that were at work, for any program
    thread_queued     the share of the time in which the training thread was ready to run, with no core free
    worker_queued     the same, summed over the workers
    threads_queued    the same, summed over this process's threads; only with `all_threads`
    cpu_stolen        the share of the CPU time asked for that a hypervisor gave to other guests
    quota_throttled   the share of its periods in which a cgroup's CPU quota stopped the job
    """

    def __init__(self, training_thread: int, all_threads: bool, node_cores: int = 0) -> None:
        """`training_thread` is a native id, and `node_cores` is how many all the ranks of this node have."""
        self._node_cores = node_cores
        self._all_threads = all_threads
        self._training_thread = training_thread
        self._training_task = Path(f"/proc/self/task/{training_thread}")
        self._is_another_rank = cache(is_another_rank)
        stat_files = [folder / "cpu.stat" for folder in cgroup_folders("cpu")]
        self._cgroup_stats = [file for file in stat_files if file.exists()]
        # Workers and threads stay in these after they have ended, so that the totals never drop.
        self._queued_by_worker: dict[int, float] = {}
        self._queued_by_thread: dict[str, float] = {}
        self._read_at = perf_counter()
        self._totals = self._read_totals()

    def __call__(self) -> dict[str, float]:
        now = perf_counter()
        totals = self._read_totals()
        elapsed = now - self._read_at
        growth = {name: max(0.0, total - self._totals[name]) for name, total in totals.items() if name in self._totals}
        rates = {name: amount / elapsed for name, amount in growth.items() if not name.startswith("cgroup")}

        stolen = rates.pop("stolen_cores")
        wanted = stolen + rates["busy_cores"]
        if totals["stolen_cores"]:  # Only a virtual machine under Linux ever counts any.
            rates["cpu_stolen"] = stolen / wanted if wanted >= MIN_WANTED_CORES else 0.0
        # A rank that is bound to a part of the node sees only that part, which then stands for the whole.
        rates["idle_cores"] *= max(1.0, self._node_cores / len(allowed_cores()))
        throttled = self._throttled_shares(growth)
        if throttled:
            rates["quota_throttled"] = max(throttled)

        self._read_at = now
        self._totals = totals
        return rates

    def _throttled_shares(self, growth: dict[str, float]) -> list[float]:
        """One for each level of the cgroup tree that has a quota."""
        shares = []
        for level in range(len(self._cgroup_stats)):
            periods = growth.get(f"cgroup{level}_periods")
            if periods:
                shares.append(growth[f"cgroup{level}_throttled"] / periods)
        return shares

    def _read_totals(self) -> dict[str, float]:
        """Running totals, in seconds or in a cgroup's periods, under the names of the rates that they give."""
        times = os.times()
        # Workers that have exited are in the children's times, so the total doesn't drop when an epoch ends.
        totals = {
            "process_cores": times.user + times.system,
            "worker_cores": times.children_user + times.children_system,
        }
        for pid in self._workers():
            with suppress(psutil.Error):
                totals["worker_cores"] += sum(psutil.Process(pid).cpu_times()[:4])  # with programs that it ran
            last_known = self._queued_by_worker.get(pid, 0.0)
            self._queued_by_worker[pid] = _queued_seconds(Path(f"/proc/{pid}")) or last_known
        totals |= self._queued_totals()
        for kind, seconds in core_seconds().items():
            totals[f"{kind}_cores"] = seconds
        for level, file in enumerate(self._cgroup_stats):
            for name, count in re.findall(r"nr_(periods|throttled) (\d+)", read_text(file)):
                totals[f"cgroup{level}_{name}"] = float(count)
        return totals

    def _queued_totals(self) -> dict[str, float]:
        queued = _queued_seconds(self._training_task)
        if queued is None:
            return {}
        totals = {"thread_queued": queued, "worker_queued": sum(self._queued_by_worker.values())}
        if self._all_threads:
            for task in self._training_task.parent.iterdir():
                self._queued_by_thread[task.name] = _queued_seconds(task) or 0.0
            totals["threads_queued"] = sum(self._queued_by_thread.values())
        return totals

    def _workers(self) -> list[int]:
        children = child_pids(os.getpid(), self._training_thread)
        return [pid for pid in children if not self._is_another_rank(pid)]


def _queued_seconds(task: Path) -> float | None:
    """The time that a task in /proc has spent ready to run with no core free. None if the kernel doesn't count it."""
    fields = read_text(task / "schedstat").split()
    if len(fields) != 3:
        return None
    running_ns, queued_ns, _ = fields
    return int(queued_ns) / 1e9 if int(running_ns) else None

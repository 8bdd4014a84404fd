"""The cores and memory that this job may use: affinity, cgroup limits, Slurm's allocation and NUMA."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import threadpoolctl
import torch

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Cpu:
    allowed: tuple[int, ...]
    quota: float | None = None
    slurm: int | None = None
    numa: dict[int, tuple[int, ...]] = field(default_factory=dict)
    free_memory: int = 0

    def usable(self) -> tuple[int, str]:
        """The cores to plan with, and what limits them."""
        limits = [(len(self.allowed), "affinity"), (self.quota, "cgroup quota"), (self.slurm, "Slurm allocation")]
        cores, source = min(((cores, source) for cores, source in limits if cores), key=lambda limit: limit[0])
        return max(1, int(cores)), source


def read_cpu(root: Path = Path("/"), environ: Mapping[str, str] = os.environ) -> Cpu:
    slurm = re.match(r"\d+", environ.get("SLURM_CPUS_PER_TASK") or environ.get("SLURM_CPUS_ON_NODE", ""))
    nodes = root.glob("sys/devices/system/node/node[0-9]*")
    return Cpu(
        allowed=allowed_cores(),
        quota=min(_quotas(root), default=None),
        slurm=int(slurm[0]) if slurm else None,
        numa={int(node.name[4:]): _parse_list(read_text(node / "cpulist")) for node in nodes},
        free_memory=min([psutil.virtual_memory().available, *_memory_limits(root)]),
    )


def allowed_cores() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """This process's cgroup and its ancestors, v1 and v2. A limit on any of them applies."""
    mount = root / "sys/fs/cgroup"
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            bases = dict.fromkeys([mount / controllers, mount / controller]) if controllers else [mount]
            yield from (base / folder for base in bases for folder in (own, *own.parents))


def read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def limit_threads(threads: int) -> None:
    """Limit torch, OpenMP and BLAS, including the libraries and processes that start later."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
    threadpoolctl.threadpool_limits(threads)
    torch.set_num_threads(threads)


def bind_to(cores: tuple[int, ...]) -> None:
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def _quotas(root: Path) -> Iterator[float]:
    for folder in cgroup_folders("cpu", root):
        v1 = f"{read_text(folder / 'cpu.cfs_quota_us')} {read_text(folder / 'cpu.cfs_period_us')}"
        if quota := re.fullmatch(r"(\d+) (\d+)", read_text(folder / "cpu.max") or v1):
            yield int(quota[1]) / int(quota[2])


def _memory_limits(root: Path) -> Iterator[int]:
    for folder in cgroup_folders("memory", root):
        limit = read_text(folder / "memory.max") or read_text(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            yield int(limit)


def _parse_list(text: str) -> tuple[int, ...]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return tuple(core for first, last in spans for core in range(int(first), int(last or first) + 1))

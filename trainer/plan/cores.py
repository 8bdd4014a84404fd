"""One CPU budget, split among a node's ranks and then between each rank's threads and loader workers."""

from dataclasses import dataclass

from trainer.config.schema import Config
from trainer.hardware.cpu import Cpu
from trainer.hardware.gpu import Gpu
from trainer.plan.facts import BY_USER, Machine, Setting, Workload, choose

MOST_WORKERS = 32
MOST_READERS = 16  # Workers that only read files for the GPU decoder need little CPU.
MOST_GPU_THREADS = 4


@dataclass(frozen=True)
class CoreBudget:
    share: int
    bound_to: tuple[int, ...]  # empty when the rank isn't bound
    numa: Setting[bool]
    workers: Setting[int]
    threads: Setting[int]


def budget_cores(config: Config, machine: Machine, devices: tuple[int, ...], work: Workload, decode: str) -> CoreBudget:
    launch = machine.launch
    usable, source = machine.cpu.usable()
    share = max(1, usable // launch.local_size)
    origin = f"{usable} cores ({source})" + (f" over {launch.local_size} ranks" if launch.local_size > 1 else "")
    local, numa = _numa_cores(config, machine, devices, share)
    if local and len(local) < share:
        share, origin = len(local), f"{len(local)} NUMA-local cores"

    if work.kind == "tensors":
        workers = choose(config.data.workers, 0, "tensors are batched by indexing")
    elif work.kind == "shards":
        workers = choose(
            config.data.workers, 1 if devices else 0, "set more if the stream divides itself among workers"
        )
    elif not devices:
        workers = choose(config.data.workers, share // 4, f"{origin}; on a CPU the model needs most of them")
    elif decode == "gpu":
        workers = choose(config.data.workers, min(max(2, share - 1), MOST_READERS), f"{origin}; they mostly read files")
    else:
        workers = choose(config.data.workers, min(max(1, share - 1), MOST_WORKERS), f"{origin}, less one to train")
    if work.kind == "stream" and workers.value > 1:
        workers = Setting(1, "an iterable data set is read in order, by one worker")

    left = max(1, share - workers.value)
    if config.speed.threads == "auto" and launch.user_threads:
        threads = Setting(launch.user_threads, "your OMP_NUM_THREADS")
    elif devices:
        threads = choose(config.speed.threads, min(left, MOST_GPU_THREADS), f"{origin}; the GPU does the arithmetic")
    else:
        threads = choose(config.speed.threads, left, origin + (", less the workers" if workers.value else ""))
    return CoreBudget(share, local, numa, workers, threads)


def share_host(cpu: Cpu, gpus: tuple[Gpu, ...], jobs: int) -> list[tuple[int, ...]]:
    """The cores of each job that runs at once: one per GPU, next to it where there are enough."""
    usable = cpu.usable()[0]
    count = min(jobs, len(gpus) or usable)
    homes = [-1 if gpu.numa_node is None else gpu.numa_node for gpu in gpus[:count]] or [-1] * count
    pools = {home: sorted(set(cpu.allowed) & set(cpu.numa.get(home, ()))) for home in homes}
    if not all(len(pools[home]) >= homes.count(home) * max(1, usable // count) for home in homes):
        homes, pools = [0] * count, {0: list(cpu.allowed)}
    shares = []
    for job, home in enumerate(homes):
        pool, place = pools[home], homes[:job].count(home)
        shares.append(tuple(pool[place % len(pool) :: homes.count(home)][: max(1, usable // count)]))
    return shares


def _numa_cores(
    config: Config, machine: Machine, devices: tuple[int, ...], share: int
) -> tuple[tuple[int, ...], Setting[bool]]:
    launch, allowed = machine.launch, set(machine.cpu.allowed)
    nodes = {node: usable for node, cores in machine.cpu.numa.items() if (usable := sorted(allowed & set(cores)))}
    if config.speed.numa is False:
        return (), Setting(False, BY_USER)
    if len(nodes) < 2:
        return (), Setting(False, "one NUMA node")
    homes: list[int | None]
    if devices:
        homes = [
            machine.gpus[index].numa_node for index in (range(launch.local_size) if launch.local_size > 1 else devices)
        ]
    else:
        homes = [sorted(nodes)[rank * len(nodes) // launch.local_size] for rank in range(launch.local_size)]
    home = homes[launch.local_rank]
    if home is None or home not in nodes or (len(devices) > 1 and len(set(homes)) > 1):
        return (), Setting(False, "no single NUMA node is next to this rank's GPUs")
    neighbours = [rank for rank in range(launch.local_size) if homes[rank] == home]
    # Every nth core, so that a rank gets both hyper-threads of a core where Linux numbers them half a node apart.
    mine = tuple(nodes[home][neighbours.index(launch.local_rank) :: len(neighbours)])
    enough = min(share, MOST_WORKERS) if devices else share
    if not mine or (config.speed.numa == "auto" and len(mine) < enough):
        return (), Setting(False, f"NUMA node {home} has too few cores for its ranks")
    return mine, Setting(True, f"{len(mine)} cores of NUMA node {home}")

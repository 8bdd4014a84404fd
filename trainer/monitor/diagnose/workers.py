"""How a rank's loading uses the CPU, and how many workers would suit it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from trainer.monitor.diagnose.finding import step_ms
from trainer.monitor.diagnose.lines import sampled_load_seconds
from trainer.monitor.measure.records import RankRecord, RunRecord

MAX_IO_WORKERS = 32
HEADROOM = 1.25  # The advice is for this many times the workers that would just keep up.
BATCHES_AHEAD = 2  # that a worker keeps ready, by default
# What a loop pays once it has workers. The trainer's last for the whole run, and copy small tensors, which is quicker.
HANDOVER_MS = 1.5  # for each batch of a DataLoader; up to twice that in a virtual machine
TRAINERS_HANDOVER_MS = 0.3
WORKER_START_MS = 15.0  # for each worker of a DataLoader, at every epoch
CROWDED_SLOWDOWN = 1.3  # of work on cores that are all busy: they share caches, and often are halves of one core


class Gain(NamedTuple):
    """How many times as fast a fix would make the run."""

    low: float
    expected: float
    high: float
    crowds_threads: bool = False  # On a CPU, the workers would need cores that the step's threads have.


@dataclass(frozen=True)
class LoadingWork:
    """The work of loading, in seconds for each second of the run: 3.0 is three processes all the time."""

    occupied: float  # including waits for storage
    computing: float  # on a core
    is_cpu_bound: bool  # or else it mostly waits for storage or the network


def measure_loading(rank: RankRecord) -> LoadingWork | None:
    """The work of the rank's workers, or of its training thread if it has none. None until there are readings."""
    tally = rank.tally
    workers = rank.facts.workers
    if not workers:
        occupied = max(tally.count("data_host_seconds") / tally.wall, 1e-9)
        on_core = tally.count("data_cpu_seconds") / tally.wall
        queued = occupied * (tally.reading("thread_queued") or 0.0)
        return LoadingWork(occupied, on_core, is_cpu_bound=on_core + queued > occupied / 2)

    computing = tally.reading("worker_cores")
    if computing is None:
        return None
    queued = tally.reading("worker_queued") or 0.0
    loading = tally.count("load_seconds") / tally.wall
    if loading:
        # The trainer's own workers time themselves, which tells one that is blocked from one that has nothing to do.
        is_cpu_bound = tally.count("load_cpu_seconds") / tally.wall + queued > loading / 2
    else:
        is_cpu_bound = computing + queued > (sampled_load_seconds(rank) / tally.wall or workers) / 2
    return LoadingWork(float(workers), computing, is_cpu_bound)


def is_too_quick_for_workers(run: RunRecord, rank: RankRecord, work: LoadingWork) -> bool:
    """Whether a script loads its batches itself, in less time than a DataLoader may take to hand one over."""
    loads_itself = not run.facts.config and not rank.facts.workers
    return loads_itself and work.is_cpu_bound and work.occupied * step_ms(rank) < 2 * HANDOVER_MS


def best_workers(
    run: RunRecord, rank: RankRecord, wait_share: float, work: LoadingWork, stall_steps: float = 0.0
) -> tuple[int, Gain]:
    """The best number of workers for a rank that waits `wait_share` of its time, and the speed-up that they give.

    Times are in units of the present step. The new step takes the longest of three: the training itself, the loading
    divided among the workers, and all CPU work divided among the cores. If the wait comes in stalls that last
    `stall_steps`, the new workers must also have enough batches ready to outlast one.
    """
    training = max(1 - wait_share, 0.01)
    training_cpu = _training_cpu(rank, training, work)
    cores = _cores_to_plan_with(rank, work)
    shortest_step = max(training, (work.computing + training_cpu) / max(cores, 0.1))

    needed = math.ceil(HEADROOM * work.occupied / shortest_step)
    ready_steps = BATCHES_AHEAD * training  # that one worker has batches ready for
    needed = max(needed, rank.facts.workers + math.ceil(HEADROOM * stall_steps / ready_steps))
    spare_cores = max(1, round(cores - training_cpu / shortest_step))
    workers = min(needed, spare_cores if work.is_cpu_bound else MAX_IO_WORKERS)
    if run.facts.streaming:  # It has one reader at most, so all that can be gained is to overlap it with the training.
        workers = 1
    outlasted = min(1.0, (workers - rank.facts.workers) * ready_steps / stall_steps) if stall_steps else 1.0
    with_stalls = training + wait_share * (1 - outlasted)

    def gain(new_costs: float, slowdown: float) -> float:
        """If workers cost `new_costs` times the usual, and CPU work takes `slowdown` times as long."""
        handover, epoch_starts = _cost_of_having_workers(run, rank, workers, work)
        loading = work.occupied + (slowdown - 1) * work.computing
        all_cpu_work = slowdown * (work.computing + training_cpu) + new_costs * handover
        step = max(with_stalls + new_costs * handover, loading / workers, all_cpu_work / max(cores, 0.1))
        return 1 / (step + new_costs * epoch_starts)

    expected = gain(1, 1)
    # On a CPU, torch's threads move in step, so one that loses its core to a worker holds up all the others.
    crowds_threads = not rank.facts.devices and rank.facts.threads > max(1, cores - work.computing * expected + 0.1)
    low = 1.0 if crowds_threads else gain(2, CROWDED_SLOWDOWN)
    return workers, Gain(low, expected, gain(0, 1), crowds_threads)


def _cost_of_having_workers(run: RunRecord, rank: RankRecord, workers: int, work: LoadingWork) -> tuple[float, float]:
    """What the handover of batches and the starts of epochs would add, in units of the present step."""
    if rank.facts.workers:  # It pays both already.
        return 0.0, 0.0
    step = step_ms(rank)
    if run.facts.config:
        return TRAINERS_HANDOVER_MS / step, 0.0
    epochs_per_step = rank.tally.count("epoch_starts") / rank.tally.steps
    first_batch = work.occupied + workers * WORKER_START_MS / step
    return HANDOVER_MS / step, epochs_per_step * first_batch


def _training_cpu(rank: RankRecord, training: float, work: LoadingWork) -> float:
    """The CPU time of a step without its loading. With no reading, all of torch's threads are taken to be busy."""
    all_threads_busy = training * rank.facts.threads
    process = rank.tally.reading("process_cores")
    if process is None:
        return all_threads_busy
    if not rank.facts.workers:
        process -= work.computing
    return max(0.0, min(all_threads_busy, process))


def _cores_to_plan_with(rank: RankRecord, work: LoadingWork) -> float:
    """The rank's part of the node's cores, less those that other programs keep busy."""
    tally = rank.tally
    facts = rank.facts
    cores = facts.cores / facts.local_ranks
    process = tally.reading("process_cores")
    idle = tally.reading("idle_cores")
    if process is None or idle is None:
        return cores
    available = process + (tally.reading("worker_cores") or 0.0) + idle / facts.local_ranks
    if not work.is_cpu_bound:  # A job that mostly sleeps on its reads would still be given one.
        available = max(available, 1.0)
    return min(cores, available)

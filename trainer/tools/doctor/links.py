"""Times an all-reduce in child processes, so that a link that hangs can be given up on."""

import dataclasses
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from time import perf_counter

import torch
import torch.distributed as dist

from trainer.tools.doctor.readings import WRONG_SUMS, LinkReading
from trainer.tools.trials.children import Failure, call_in_children

WITHOUT_P2P = {"NCCL_P2P_DISABLE": "1"}
FLOAT_BYTES = 4
SMALLEST_BYTES = 1 << 20
LARGEST_BYTES = 128 << 20
LONG_ENOUGH_SECONDS = 0.15  # An all-reduce that takes this long shows the bandwidth.


def measure_local_link(ranks: int, on_gpu: bool, seconds: float, env: dict[str, str] | None = None) -> LinkReading:
    """Start `ranks` processes on this host, with `env` added, and time an all-reduce. Gives up after `seconds`."""
    with tempfile.TemporaryDirectory() as folder:
        open_store = partial(dist.FileStore, f"{folder}/store", ranks)
        calls = []
        for rank in range(ranks):
            gpu = rank if on_gpu else None
            calls.append(partial(probe_as_rank, open_store, rank, ranks, gpu, env or {}))
        return reading_of(call_in_children(calls, seconds), ranks, on_gpu)


def retrying_without_p2p(measure: Callable[[dict[str, str]], LinkReading]) -> LinkReading:
    """Measure a link, and if NCCL hangs, again without direct copies between cards, which are the usual cause.

    `measure` takes the environment variables to add.
    """
    first = measure({})
    if not first.hung or first.backend != "nccl":
        return first
    return dataclasses.replace(measure(WITHOUT_P2P), without_p2p=True)


def reading_of(result: list[LinkReading] | Failure, ranks: int, on_gpu: bool) -> LinkReading:
    """One reading from what the ranks' processes returned, also if they failed."""
    if isinstance(result, Failure):
        return LinkReading(ranks, "nccl" if on_gpu else "gloo", problem=result.reason, hung=result.hung)
    return result[0]


def probe_as_rank(
    open_store: Callable[[], dist.Store], rank: int, ranks: int, gpu: int | None, env: dict[str, str]
) -> LinkReading:
    """Join a new process group, check that its all-reduce sums correctly, and time it. Each rank's child runs this."""
    os.environ.update(env)
    torch.set_num_threads(1)
    if gpu is None:
        device = torch.device("cpu")
        backend = "gloo"
    else:
        device = torch.device("cuda", gpu)
        backend = "nccl"
        torch.cuda.set_device(device)
    store = open_store()
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    _check_sums(rank, ranks, device)
    if ranks == 1:
        return LinkReading(ranks, backend)

    gbps, latency_us = _bandwidth_and_latency(ranks, device)
    # A child is killed once it has answered, which must not cut off the others.
    store.set(f"done{rank}", "")
    store.wait([f"done{other}" for other in range(ranks)])
    return LinkReading(ranks, backend, gbps, latency_us)


def _check_sums(rank: int, ranks: int, device: torch.device) -> None:
    pattern = torch.arange(SMALLEST_BYTES // FLOAT_BYTES, device=device) % 251.0  # Small integers sum exactly.
    total = pattern * (rank + 1)
    dist.all_reduce(total)
    expected = pattern * (ranks * (ranks + 1) // 2)
    if not torch.equal(total, expected):
        raise RuntimeError(WRONG_SUMS)


def _bandwidth_and_latency(ranks: int, device: torch.device) -> tuple[float, float]:
    """In Gbit/s, and in microseconds per hop. A tiny all-reduce shows the latency, and a large one the bandwidth."""
    latency_seconds = _all_reduce_seconds(FLOAT_BYTES * ranks, device, repeats=15)
    size = SMALLEST_BYTES
    while size < LARGEST_BYTES and _all_reduce_seconds(size, device, repeats=1) < LONG_ENOUGH_SECONDS:
        size *= 2
    seconds = _all_reduce_seconds(size, device, repeats=3)

    hops = 2 * (ranks - 1)  # round the ring once to sum, and once to share the sums
    bits_sent = hops * size / ranks * 8
    transfer_seconds = max(seconds - latency_seconds, seconds / 2)  # A noisy latency may at most double the result.
    return bits_sent / transfer_seconds / 1e9, latency_seconds / hops * 1e6


def _all_reduce_seconds(size: int, device: torch.device, repeats: int) -> float:
    """The median time for `size` bytes. All ranks get the slowest one's figure, so that they decide alike."""
    tensor = torch.zeros(size // FLOAT_BYTES, device=device)
    times = []
    for _ in range(repeats + 1):
        start = perf_counter()
        dist.all_reduce(tensor)
        tensor[0].item()  # Waits for the GPU.
        times.append(perf_counter() - start)
    median = torch.tensor(statistics.median(times[1:]), device=device)  # The first is a warm-up.
    dist.all_reduce(median, dist.ReduceOp.MAX)
    return median.item()

"""Which probes doctor runs, and in what order. Each runs in a child process, so a crash or hang is just a result."""

import dataclasses
import socket
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from trainer.failures import NO_P2P
from trainer.hardware.cpu import Cpu, pool_cores, read_cpu
from trainer.hardware.launch import Launch, node_name
from trainer.shards.files import is_url
from trainer.tools.doctor import data_probe, gpu_checks, gpu_probes, host_checks, host_probes, links
from trainer.tools.doctor.check import Check, warn_if
from trainer.tools.doctor.nodes import Nodes
from trainer.tools.doctor.readings import HostReading
from trainer.tools.trials.children import Failure, call_in_children

T = TypeVar("T")
PROBE_SECONDS = 15.0
SECONDS_PER_GPU = 3.0
LOOK_AT_DRIVER = "Check that nvidia-smi answers, and look for Xid errors in dmesg."


def check_this_host(data_path: str | None) -> Iterator[Check]:
    """All checks when doctor runs alone: the machine, then an all-reduce over its GPUs, or over two CPU ranks."""
    host = _probe(host_probes.read_host, 2 * PROBE_SECONDS)
    yield from _check_machine(host, data_path)
    gpus = _working_gpus(host)
    ranks = gpus or 2
    measure = partial(links.measure_local_link, ranks, gpus > 0, PROBE_SECONDS + gpus * SECONDS_PER_GPU)
    yield gpu_checks.check_link(links.retrying_without_p2p(measure))


def check_all_nodes(nodes: Nodes, launch: Launch, data_path: str | None) -> Iterator[Check]:
    """All checks under torchrun: each node, by its first rank, and then the links. Every rank gets all of them."""
    cpu = _cores_of_node(nodes)
    host = _probe(host_probes.read_host, 2 * PROBE_SECONDS) if launch.local_rank == 0 else None
    torch_version = None
    if isinstance(host, HostReading):
        host = dataclasses.replace(host, cpu=cpu)
        torch_version = host.torch
    own_checks = list(_check_machine(host, data_path)) if host else []
    gpus = _working_gpus(host)
    if launch.lacks_gpus(gpus):
        text = f"{launch.local_size} ranks were started on a node with {gpus} GPU(s)"
        own_checks.append(Check("failure", "ranks", text, "Use --nproc-per-node=gpu."))

    own_result = {
        "checks": [dataclasses.asdict(check) | {"host": socket.gethostname()} for check in own_checks],
        "has_gpus": gpus > 0 and not launch.lacks_gpus(gpus),
        "torch": torch_version,
    }
    node_results = [result for result in nodes.gather(own_result) if result["checks"]]
    for result in node_results:
        yield from (Check(**check) for check in result["checks"])
    versions = sorted({result["torch"] for result in node_results if result["torch"]})
    text = f"torch {' and '.join(versions)}"
    yield warn_if(len(versions) > 1, "nodes", text, "Install the same version on all nodes.")

    on_gpu = all(result["has_gpus"] for result in node_results)
    yield from _check_links(nodes, launch, on_gpu)


def _check_links(nodes: Nodes, launch: Launch, on_gpu: bool) -> Iterator[Check]:
    seconds = PROBE_SECONDS + launch.local_size * SECONDS_PER_GPU
    if on_gpu:  # Training also uses gloo, for small messages. It has to work, but its speed doesn't matter.
        yield gpu_checks.check_link(nodes.measure_all(on_gpu=False, seconds=seconds))
    has_several_nodes = launch.world_size > launch.local_size
    for title, link in nodes.measure_links(on_gpu, seconds).items():
        yield gpu_checks.check_link(link, between_nodes=title if has_several_nodes else None)


def _check_machine(host: HostReading | Failure, data_path: str | None) -> Iterator[Check]:
    """Judge the host, and then probe and judge its cards and the data."""
    yield from _judge("host", host, host_checks.check_host, LOOK_AT_DRIVER)
    if isinstance(host, Failure):
        return
    seconds = PROBE_SECONDS + SECONDS_PER_GPU * len(host.gpus)
    if host.gpus:
        cards = _probe(partial(gpu_probes.read_cards, host.gpus), seconds)
        if host.missing_kernels and not isinstance(cards, Failure):  # An earlier line says why these cards fail.
            cards = [card for card in cards if not card.problem]
        yield from _judge("GPUs", cards, gpu_checks.check_cards, LOOK_AT_DRIVER)
    if _working_gpus(host) > 1:
        peers = _probe(partial(gpu_probes.read_peers, host.gpus), seconds)
        yield from _judge("peer copies", peers, gpu_checks.check_peers, NO_P2P)
    if data_path and is_url(data_path):
        cure = "A run's report says how long it waits for data. For a short one, add trial.seconds=20."
        yield Check("warning", "reading", "data.path is a URL, which doctor neither opens nor times", cure)
    elif data_path:
        data = _probe(partial(data_probe.read_data, data_path), 2 * PROBE_SECONDS)
        cure = "Check data.path, and that its storage answers."
        yield from _judge("data", data, partial(host_checks.check_data, host=host), cure)


def _working_gpus(host: HostReading | Failure | None) -> int:
    """0 if torch's build lacks kernels for any of them. Probes of the links would then fail, and blame the links."""
    if isinstance(host, HostReading) and not host.missing_kernels:
        return len(host.gpus)
    return 0


def _cores_of_node(nodes: Nodes) -> Cpu:
    """The cores of all ranks on this node. One rank judges the node, but the launcher may have bound it to a few."""
    own = read_cpu()
    ranks_here = []
    for node, allowed, slurm_task in nodes.gather([node_name(), own.allowed, own.slurm_task]):
        if node == node_name():
            ranks_here.append(dataclasses.replace(own, allowed=tuple(allowed), slurm_task=slurm_task))
    return pool_cores(ranks_here)


def _probe(read: Callable[[], T], seconds: float) -> T | Failure:
    result = call_in_children([read], seconds)
    return result if isinstance(result, Failure) else result[0]


def _judge(name: str, reading: T | Failure, check: Callable[[T], Iterable[Check]], cure: str) -> Iterable[Check]:
    """What `check` makes of the reading. If the probe failed, one line with this `name` and `cure`."""
    if isinstance(reading, Failure):
        return [Check("failure", name, reading.reason, cure)]
    return check(reading)

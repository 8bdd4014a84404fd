"""The links that a job is projected onto, and how long an all-reduce takes over each.

The speeds are round figures of what nccl-tests reaches, which is below what the wire is sold as.
docs/projection.md has their sources.
"""

import re
from dataclasses import dataclass, replace
from enum import StrEnum

NVLINK_SHARE = 0.75  # of the data sheet's speed, that an all-reduce reaches
# GB/s in each direction, by the cards that have NVLink to all others in their node.
_NVLINK_GBS = {r"G?B[23]00|B100": 900, r"G?H200|H100|H20": 450, r"A100": 300, r"[AH]800": 200, r"V100": 150, "P100": 80}
PCIE_4_GBPS = 192  # Each generation doubles it.
INFINIBAND_SHARE = 0.9  # of the wire's speed
ETHERNET_SHARE = 0.7


class Source(StrEnum):
    """Where a link's speed comes from, which says in which direction it can be wrong."""

    MEASURED = "measured"
    WIRE = "wire"  # a network's rated speed: it may do worse, and can't do much better
    TYPICAL = "typical"  # Hosts differ both ways, with their switches, sockets and bridges.


@dataclass(frozen=True)
class Link:
    """What connects the devices. The fields are keys in scale.json."""

    name: str
    gbps: float  # bus bandwidth: what each device sends during a large all-reduce
    latency_us: float  # per hop of the ring
    source: str = Source.MEASURED.value

    def all_reduce_seconds(self, size: float, devices: int) -> float:
        """The time for `size` bytes. They go round the ring twice, in as many pieces as there are devices.

        Each hop pays the latency, so a small message, or a long ring, reaches only a part of the bandwidth.
        """
        hops = 2 * (devices - 1)
        bits_per_hop = size / devices * 8
        return hops * (self.latency_us / 1e6 + bits_per_hop / (self.gbps * 1e9))


def nvlink(gpu: str) -> Link | None:
    """NVLink or NVSwitch between cards of that name, or None if they aren't known to have it."""
    if re.search(r"\b(PCIe|NVL)\b", gpu, re.IGNORECASE):  # At most, a bridge joins a few of these.
        return None
    for pattern, gigabytes in _NVLINK_GBS.items():
        if re.search(rf"\b({pattern})\b", gpu):
            return Link("NVLink", 8 * gigabytes * NVLINK_SHARE, 4, Source.TYPICAL.value)
    return None


def pcie(generation: int) -> Link:
    """16 lanes, with direct copies between the cards (P2P)."""
    return Link(f"PCIe {generation}", PCIE_4_GBPS * 2.0 ** (generation - 4), 7, Source.TYPICAL.value)


def without_p2p(link: Link, share: float) -> Link:
    """`link` for cards that copy through host memory, as GeForce cards do, at that `share` of its speed."""
    return replace(link, name=f"{link.name} without P2P", gbps=share * link.gbps)


def infiniband(wire_gbps: float, cards: int = 1) -> Link:
    """Between nodes that each have that many network cards."""
    count = f"{cards} x " if cards > 1 else ""
    return Link(f"InfiniBand {count}{wire_gbps:g} Gbit/s", INFINIBAND_SHARE * wire_gbps * cards, 10, Source.WIRE.value)


def ethernet(wire_gbps: float) -> Link:
    """Between nodes. One core can fill a slow wire, but not a fast one."""
    share = 0.9 if wire_gbps <= 25 else ETHERNET_SHARE
    return Link(f"Ethernet {wire_gbps:g} Gbit/s", share * wire_gbps, 50, Source.WIRE.value)


def limited_by(network: Link, within_node: Link) -> Link:
    """A ring over several nodes also passes through each, so it is as slow as the slower of the two links."""
    latency_us = max(network.latency_us, within_node.latency_us)
    return replace(network, gbps=min(network.gbps, within_node.gbps), latency_us=latency_us)

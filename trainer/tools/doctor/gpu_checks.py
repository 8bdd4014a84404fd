"""Judges the cards, against their data sheet and each other, and the links between them. Nothing here measures."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from trainer.failures import NO_P2P
from trainer.hardware.datasheet import is_power_bound, peaks
from trainer.messages import first_few
from trainer.tools.doctor.check import Check, warn_if
from trainer.tools.doctor.readings import WRONG_SUMS, CardReading, LinkReading, PeerReading


class Limits(NamedTuple):
    """The lowest speed of a healthy card, and what to do about one that is slower."""

    of_peak: float  # as a share of the data sheet's figure
    of_fastest: float  # as a share of the host's fastest card of the same kind
    cure: str


LOOK_AT_CARD = "Look for heat, a low power limit or locked clocks (nvidia-smi -q -d PERFORMANCE), or another user."
LOOK_AT_SLOT = "Check its slot and riser, and that this job's cores are on its socket (nvidia-smi topo -m)."
MATMUL = Limits(0.5, 0.85, LOOK_AT_CARD)
POWER_BOUND_MATMUL = Limits(0.25, 0.7, LOOK_AT_CARD)  # At a tight power cap, a warmer card is also slower.
MEMORY = Limits(0.6, 0.85, LOOK_AT_CARD)
UPLOAD = Limits(0.4, 0.6, LOOK_AT_SLOT)
LANE_GBS = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.97, 5: 3.94, 6: 7.56}  # by PCIe generation
SLOW_NETWORK_GBPS = 5.0
SLOW_PEER = 0.5  # as a share of the fastest copy over the same kind of path


def check_cards(cards: list[CardReading]) -> Iterator[Check]:
    """Each card's speed at matmul, memory and upload, and what could explain a low one."""
    for card in cards:
        if card.problem:
            cure = "Stop what else uses it. If nothing does, look for Xid errors in dmesg, and check the torch build."
            yield Check("failure", f"GPU {card.index}", f"{card.name} can't run: {card.problem}", cure)
            continue
        same_kind = [other for other in cards if other.name == card.name]
        yield from _check_speeds(card, same_kind)
        yield from _check_state(card)


def check_peers(peers: list[PeerReading]) -> Iterator[Check]:
    """Whether copies between cards are correct, direct, and as fast as the others over the same kind of path."""
    wrong = [peer for peer in peers if not peer.correct]
    if wrong:
        text = f"wrong values arrive from GPU {_pairs_text(wrong)}"
        yield Check("failure", "peer copies", text, f"Don't use dp. {NO_P2P}")
    indirect = [peer for peer in peers if not peer.direct]
    if indirect:
        cure = "That is normal on GeForce cards and across sockets. Prefer ddp to dp, and see what `scale` measures."
        yield Check("warning", "peer copies", f"through host memory, from GPU {_pairs_text(indirect)}", cure)

    peers_by_path = defaultdict(list)
    for peer in peers:
        peers_by_path[peer.path].append(peer)
    for path, peers_on_path in peers_by_path.items():
        yield _check_path(path or "an unknown path", peers_on_path)


def check_link(link: LinkReading, between_nodes: str | None = None) -> Check:
    """Whether an all-reduce works. `between_nodes` names the nodes that it crossed, and then it must be fast too."""
    name = "all-reduce"
    subject = f"{link.backend}, {link.ranks} rank(s)"
    if between_nodes:
        subject += f", {between_nodes}"
    variable = f"{link.backend.upper()}_SOCKET_IFNAME"
    if link.problem:
        if WRONG_SUMS in link.problem:  # The ranks did reach each other.
            cure = "Don't train on these ranks until this passes. Have their memory and links tested."
            for_nccl = f"It may be P2P. {NO_P2P}"
        else:
            cure = f"Name the right network interface in {variable}, and let the ranks reach each other on every port."
            for_nccl = "NCCL_DEBUG=INFO shows where it stops."
        if link.backend == "nccl":
            cure += f" {for_nccl}"
        return Check("failure", name, f"{subject}. {_how_it_failed(link)}: {link.problem}", cure)

    speed = f", {link.gbps:,.4g} Gbit/s, {link.latency_us:,.0f} us of latency per hop" if link.gbps else ""
    if link.without_p2p:
        return Check("failure", name, f"{subject}. It hung, and works without P2P{speed}", NO_P2P)
    text = f"{subject}: right sums{speed}"
    if between_nodes and link.gbps and link.gbps < SLOW_NETWORK_GBPS:
        cure = (
            f"That is slow. If there is a faster network interface, name it in {variable}. "
            f"To see what it costs your job: python -m trainer scale recipe=NAME scale.link_gbps={link.gbps:.3g}"
        )
        return Check("warning", name, text, cure)
    return Check("ok", name, text)


def _check_speeds(card: CardReading, same_kind: list[CardReading]) -> Iterator[Check]:
    assert card.tflops is not None and card.memory_gbs is not None and card.upload_gbs is not None
    name = f"GPU {card.index}"
    sheet = peaks(card.name)

    limits = MATMUL
    remark = ""
    if is_power_bound(card.name):
        limits = POWER_BOUND_MATMUL
        remark = ", which this card's power cap keeps out of reach"
    peak = sheet.half if sheet else None
    fastest = max(other.tflops or 0.0 for other in same_kind)
    yield _check_speed(f"{name} matmul", card.tflops, "TFLOP/s", peak, fastest, limits, remark)

    peak = sheet.memory_gbs if sheet else None
    fastest = max(other.memory_gbs or 0.0 for other in same_kind)
    yield _check_speed(f"{name} memory", card.memory_gbs, "GB/s", peak, fastest, MEMORY)

    peak = None
    if card.pcie:
        generation, lanes = card.pcie
        peak = LANE_GBS.get(generation, 0) * lanes
    fastest = max(other.upload_gbs or 0.0 for other in same_kind)
    yield _check_speed(f"{name} upload", card.upload_gbs, "GB/s", peak, fastest, UPLOAD)


def _check_speed(
    name: str, speed: float, unit: str, peak: float | None, fastest: float, limits: Limits, remark: str = ""
) -> Check:
    """Compare `speed` with the data sheet's `peak`, if that is known, and with the `fastest` card of its kind."""
    decimals = 0 if speed >= 100 else 1
    text = f"{speed:,.{decimals}f} {unit}"
    is_below_peak = False
    if peak:
        is_below_peak = speed < limits.of_peak * peak
        text += f", {speed / peak:.0%} of its peak"
    text += remark
    is_behind = speed < limits.of_fastest * fastest
    if is_behind:
        text += f", {speed / fastest:.0%} of the fastest card of its kind here"
    return warn_if(is_behind or is_below_peak, name, text, limits.cure)


def _check_state(card: CardReading) -> Iterator[Check]:
    name = f"GPU {card.index}"
    if card.pcie:
        generation, lanes = card.pcie
        lacks_lanes = lanes < (card.best_lanes or 0)
        text = f"generation {generation}, {lanes} lanes"
        if lacks_lanes:
            text += f" of {card.best_lanes}"
        cure = "Reseat the card, or move it to a slot with all its lanes. Many boards and clouds give each card only 8."
        yield warn_if(lacks_lanes, f"{name} PCIe", text, cure)
    if card.throttled is not None:
        text = "slowed by heat or the power supply" if card.throttled else "not throttled under load"
        yield warn_if(card.throttled, f"{name} clocks", text, "Check the fans, the airflow and the power cables.")
    if card.other_processes:
        cure = "The figures above may be low for that reason. Stop them, or choose another card."
        yield Check("warning", f"{name} users", f"{card.other_processes} other process(es) are on it", cure)


def _check_path(path: str, peers: list[PeerReading]) -> Check:
    by_speed = sorted(peers, key=lambda peer: peer.gbs)
    slowest = by_speed[0].gbs
    fastest = by_speed[-1].gbs
    slow = [peer for peer in by_speed if peer.gbs < SLOW_PEER * fastest]
    text = f"copies between GPUs: {len(peers)} over {path}, at {slowest:.3g} to {fastest:.3g} GB/s"
    if slow:
        text += f"; slow from GPU {_pairs_text(slow)}"
    cure = "Check those cards' links: nvidia-smi topo -m, and nvidia-smi nvlink -s."
    return warn_if(bool(slow), "topology", text, cure)


def _how_it_failed(link: LinkReading) -> str:
    if link.without_p2p:
        return "It hung, and without P2P too" if link.hung else "It hung, and failed without P2P"
    return "It hung" if link.hung else "It failed"


def _pairs_text(peers: list[PeerReading]) -> str:
    return first_few([f"{peer.source} to {peer.target}" for peer in peers])

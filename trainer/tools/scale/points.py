"""Measured points of the scaling curve, and where each one's efficiency went."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from trainer.config.typed import spell
from trainer.monitor.diagnose.rules import diagnose
from trainer.monitor.measure.records import GROUPS, RunRecord
from trainer.tools.trials.disturbance import is_disturbed, without_disturbed

# The trainer may choose these differently on more devices, and they change the speed a lot.
COMPARED_SETTINGS = ("cuda_graph", "compile", "cache", "decode", "accumulate")
# The counters of the seconds by which a rank kept others waiting, and the part of its time that they were spent in.
_LATENESS = {"late_data": "data", "late_compute": "compute", "late_other": "other"}
# The keys of a point's `lost`, in words that follow "lost to".
LOST_TO = {
    "data": "waiting for data",
    "compute": "slower compute",
    "communication": "communication between devices",
    "waiting": "waiting for slower ranks",
    "other": "work outside the step",
}


@dataclass(frozen=True)
class Point:
    """One setup's speed, compared with the baseline's. The fields are the keys of a point in scale.json.

    Say 4 GPUs are 2.8 times as fast as one. The efficiency is then 0.7, and `lost` tells where the other 0.3 went.
    """

    strategy: str
    world_size: int  # devices, also under dp
    nodes: int
    batch: str  # the one that stays as in the baseline: "global" or "per_device"
    batch_size: int  # global
    samples_per_second: float  # the median of `repeats`
    repeats: list[float]  # without the disturbed ones, unless all were
    speedup: float
    efficiency: float
    epoch_seconds: float | None
    lost: dict[str, float]  # sums to 1 - efficiency, largest first
    finding: str | None  # the top one, with its fix
    disturbed: list[float] = field(default_factory=list)  # the speeds of the runs that others took time from

    @property
    def label(self) -> str:
        return point_label(self.strategy, self.world_size, self.nodes)

    @property
    def main_loss(self) -> str:
        """The part of the time to which it loses the most."""
        return max(self.lost, key=lambda part: self.lost[part])

    def ideal(self, devices: int) -> float:
        """The samples per second on `devices` if scaling from this point lost nothing."""
        return self.samples_per_second / self.world_size * devices


def point_label(strategy: str, devices: int, nodes: int = 1) -> str:
    """Such as "ddp x 16 on 2 nodes"."""
    label = f"{strategy} x {devices}"
    if nodes > 1:
        label += f" on {nodes} nodes"
    return label


def device_count(run: RunRecord) -> int:
    """The run's GPUs. A CPU rank counts as one device."""
    return sum(max(1, len(rank.facts.devices)) for rank in run.ranks)


def median_run(runs: list[RunRecord]) -> RunRecord:
    """The run of median speed, of those that count. Of two in the middle, the slower."""
    counted = sorted(without_disturbed(runs), key=_rate)
    return counted[(len(counted) - 1) // 2]


def group_repeats(runs: list[RunRecord]) -> list[list[RunRecord]]:
    """Group the runs that have the same setup. The first group is the baseline, which has the fewest devices."""
    groups = defaultdict(list)
    for run in runs:
        strategy = run.facts.strategy
        is_parallel = strategy != "single"  # On one device, "single" sorts before "ddp".
        setup = (device_count(run), is_parallel, strategy, _node_count(run), _global_batch(run))
        groups[setup].append(run)
    return [groups[setup] for setup in sorted(groups)]


def make_points(groups: list[list[RunRecord]], default_batch: str = "global") -> list[Point]:
    """A point for each group of repeats that has the baseline's global batch, or its batch per device.

    A point that has both, as the baseline does, gets `default_batch` as its kind of batch.
    """
    baseline = median_run(groups[0])
    points = []
    for repeats in groups:
        batch = _fixed_batch(median_run(repeats), baseline, default_batch)
        if batch:
            points.append(_make_point(repeats, baseline, batch))
    return points


def changed_settings(run: RunRecord, baseline: RunRecord) -> list[str]:
    """The settings in which `run` differs from the baseline, each as "name=value (reason)"."""
    changes = []
    for name in COMPARED_SETTINGS:
        if name in run.facts.settings and run.facts.setting(name) != baseline.facts.setting(name):
            reason = run.facts.settings[name]["reason"]
            changes.append(f"{name}={spell(run.facts.setting(name))} ({reason})")
    return changes


def _fixed_batch(run: RunRecord, baseline: RunRecord, default_batch: str) -> str | None:
    same_global = _global_batch(run) == _global_batch(baseline)
    same_per_device = _global_batch(run) * device_count(baseline) == _global_batch(baseline) * device_count(run)
    if same_global and same_per_device:
        return default_batch
    if same_global:
        return "global"
    if same_per_device:
        return "per_device"
    return None


def _make_point(repeats: list[RunRecord], baseline: RunRecord, batch: str) -> Point:
    run = median_run(repeats)
    devices = device_count(run)
    batch_size = _global_batch(run)
    steps_per_epoch = run.facts.steps_per_epoch
    speedup = _rate(run) / _rate(baseline)
    efficiency = speedup * device_count(baseline) / devices
    return Point(
        strategy=run.facts.strategy,
        world_size=devices,
        nodes=_node_count(run),
        batch=batch,
        batch_size=batch_size,
        samples_per_second=_rate(run),
        repeats=[_rate(repeat) for repeat in without_disturbed(repeats)],
        speedup=speedup,
        efficiency=efficiency,
        epoch_seconds=steps_per_epoch * batch_size / _rate(run) if steps_per_epoch else None,
        lost=_lost_efficiency(run, baseline, efficiency),
        finding=_top_finding(run),
        disturbed=[_rate(repeat) for repeat in repeats if is_disturbed(repeat)],
    )


def _top_finding(run: RunRecord) -> str | None:
    for finding in diagnose(run):
        if finding.cause != "gpu_unused" and not finding.memory:  # Most points leave GPUs idle on purpose.
            return f"{finding.cause}: {finding.evidence} Fix: {finding.fix}"
    return None


def _lost_efficiency(run: RunRecord, baseline: RunRecord, efficiency: float) -> dict[str, float]:
    """Split 1 - efficiency over data, compute, communication, waiting and other, the largest first.

    Take the device time that a sample costs in `run` as 1. In the baseline it then costs `efficiency`. Each part is
    charged with how much more of that time it takes now, so one that got cheaper is negative.
    """
    shares = _time_shares(run)
    baseline_shares = _time_shares(baseline)
    lost = {part: shares[part] - efficiency * baseline_shares[part] for part in GROUPS}
    return dict(sorted(lost.items(), key=lambda item: -item[1]))


def _time_shares(run: RunRecord) -> dict[str, float]:
    """Where the time went, as means over the ranks.

    A slow rank's extra time counts as waiting, like the time in which the others wait for it.
    """
    shares_by_rank = []
    for rank in run.ranks:
        shares = rank.tally.shares()
        for counter, part in _LATENESS.items():
            late = min(shares[part], rank.tally.count(counter) / rank.tally.wall)
            shares[part] -= late
            shares["waiting"] += late
        shares_by_rank.append(shares)
    return {part: statistics.mean(shares[part] for shares in shares_by_rank) for part in GROUPS}


def _global_batch(run: RunRecord) -> int:
    """As measured, since a user's own loop has no config to read it from."""
    return round(sum(rank.tally.samples / rank.tally.steps for rank in run.ranks))


def _node_count(run: RunRecord) -> int:
    return round(sum(1 / rank.facts.local_ranks for rank in run.ranks))


def _rate(run: RunRecord) -> float:
    return run.samples_per_second or 0.0

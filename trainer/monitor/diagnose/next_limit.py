"""Lowers a finding's gain to what the next bottleneck allows."""

import dataclasses
import math

from trainer.monitor.diagnose.finding import Finding, gain_range, median_rank, step_ms
from trainer.monitor.diagnose.lines import MIN_SAMPLES, load_samples, share_at_syncs, share_behind_gpu
from trainer.monitor.diagnose.pace import busy_workers
from trainer.monitor.measure.records import RankRecord, RunRecord

# Causes whose fix makes the GPU's kernels faster, and all those whose fix leaves the loader as slow as it is.
SPEEDS_UP_KERNELS = ("float64", "no_tensor_cores", "gpu_throttled", "gpu_shared")
LIMITED_BY_LOADER = (
    *SPEEDS_UP_KERNELS,
    *("launch_bound", "host_sync", "shape_churn", "overhead", "gc", "recomputation", "straggler", "communication"),
)
NEVER_AHEAD = 0.8  # of the step; a host that always took this long may only have been waiting for its GPU
SLOWER_LAUNCHES = 1.4  # A usual step against the host's quickest one, with autocast's casts added.
WIDEST_RANGE = 2.0  # of faster kernels. No one figure is a fair summary of a wider one.


def allow_for_next_limit(run: RunRecord, finding: Finding) -> Finding:
    """`finding`, promising no more speed than Python can launch kernels for, and than the loader can feed."""
    if finding.cause in SPEEDS_UP_KERNELS:
        finding = _within_launch_rate(finding, run.ranks[finding.rank or 0])
    if finding.cause in LIMITED_BY_LOADER:
        finding = _within_loader_rate(finding, median_rank(run, busy_workers))
    low, high = finding.gain_range or (1.0, 1.0)
    if finding.cause in SPEEDS_UP_KERNELS and high > WIDEST_RANGE * low:
        return dataclasses.replace(finding, expected_gain=None)
    return finding


def _within_loader_rate(finding: Finding, rank: RankRecord) -> Finding:
    busy = busy_workers(rank)
    if not rank.facts.workers or not busy:
        return finding
    utilization = min(1.0, busy / rank.facts.workers)
    why = f"The loader is the next limit: its workers are busy {utilization:.0%} of the time."
    samples = load_samples(rank)
    is_sampled = samples >= MIN_SAMPLES and not rank.tally.count("load_seconds")
    margin = 1 + math.sqrt((1 - utilization) / samples) if is_sampled else 1.0  # a standard error
    return _capped(finding, 1 / (utilization * margin), margin / utilization, why)


def _within_launch_rate(finding: Finding, rank: RankRecord) -> Finding:
    if not rank.facts.issue_seconds:
        return finding
    step = step_ms(rank)
    waiting = share_at_syncs(rank)
    if waiting is None:
        waiting = share_behind_gpu(rank)
    host = min(1e3 * rank.facts.issue_seconds, step * (1 - waiting))
    if host >= NEVER_AHEAD * step and finding.expected_gain:
        _, most = finding.gain_range or (1.0, finding.expected_gain)
        fix = f"{finding.fix} How fast Python could launch the kernels then isn't known."
        return dataclasses.replace(finding, fix=fix, gain_range=gain_range(1.0, most))
    host = max(host, 1e-3)
    why = f"Python is the next limit: it takes {host:,.1f} ms to launch a step."
    return _capped(finding, step / (SLOWER_LAUNCHES * host), step / host, why)


def _capped(finding: Finding, lowest_limit: float, highest_limit: float, why: str) -> Finding:
    """`finding` under a limit to its gain that lies between these two. `why` is added where the limit bites."""
    expected = finding.expected_gain
    low, high = finding.gain_range or (expected, expected)
    if low is None or high is None:
        return finding
    limit = max(1.0, math.sqrt(lowest_limit * highest_limit))
    bites = limit < (expected or high)
    return dataclasses.replace(
        finding,
        fix=f"{finding.fix} {why}" if bites else finding.fix,
        expected_gain=min(expected, limit) if expected else None,
        gain_range=gain_range(min(low, lowest_limit), min(high, highest_limit), finding.may_lose),
    )

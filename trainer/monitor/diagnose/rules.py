"""Applies every rule, and says what bounds a run."""

import math
from statistics import geometric_mean

from trainer.monitor.diagnose import (
    device,
    epoch_start,
    holders,
    host,
    idle_gpu,
    loading,
    memory,
    overhead,
    scaling,
    stragglers,
)
from trainer.monitor.diagnose.finding import Finding, gain_from_saving, mean_share
from trainer.monitor.diagnose.images import cost_of_cpu_path
from trainer.monitor.diagnose.next_limit import allow_for_next_limit
from trainer.monitor.diagnose.pace import gpu_idle_share
from trainer.monitor.measure.efficiency import flops_text, mfu, tflops
from trainer.monitor.measure.records import GROUPS, RankRecord, RunRecord

# What every rank must have measured before its times are judged.
MIN_STEPS = 4
MIN_SECONDS = 0.3
RULES = (
    epoch_start.slow_epoch_start,
    loading.slow_loader,
    stragglers.straggler,
    scaling.communication,
    scaling.dataparallel,
    idle_gpu.starved_gpu,
    host.crowded_cores,
    host.stolen_time,
    overhead.slow_side_work,
    overhead.garbage_collection,
    overhead.recomputation,
    device.precision,
    device.slow_kernel,
    device.shape_churn,
    device.throttled_gpu,
    device.shared_gpu,
)
RULES_WITHOUT_TIMES = (scaling.gpu_unused, overhead.debug_mode)  # These apply however short the run is.
MEMORY_RULES = (holders.out_of_memory, memory.memory_full, memory.memory_growth)
# A cause, and the findings that are only its symptoms.
SYMPTOMS = {
    "debug_mode": ("launch_bound", "host_sync", "no_tensor_cores"),
    "shape_churn": ("launch_bound", "host_sync", "slow_kernel"),
    "cpu_oversubscribed": ("launch_bound",),
    "cpu_quota": ("launch_bound",),
    "gpu_shared": ("slow_kernel",),
}


def diagnose(run: RunRecord) -> list[Finding]:
    """The run's findings, without those that another finding explains. The one whose fix helps most is first."""
    findings: list[Finding] = []
    for rule in RULES_WITHOUT_TIMES:
        findings += rule(run)
    if is_judged(run):
        for rule in RULES:
            findings += rule(run)
    causes = {finding.cause for finding in findings}
    root_causes = [allow_for_next_limit(run, finding) for finding in findings if not _is_symptom(finding, causes)]
    return _with_memory_findings(run, _in_order(root_causes))


def is_judged(run: RunRecord) -> bool:
    """Whether enough was measured after the warm-up for the rules that look at times."""
    return all(rank.measured.steps >= MIN_STEPS and rank.measured.wall >= MIN_SECONDS for rank in run.ranks)


def verdict(run: RunRecord, findings: list[Finding]) -> list[str]:
    """Sentences to go with the findings, or to stand in their place."""
    if not is_judged(run):
        return [f"Too short to judge: that takes {MIN_STEPS} steps and {MIN_SECONDS} s after the warm-up."]
    rank = run.ranks[0]
    sentences = [] if findings else _describe_healthy_run(run)
    for remark in (cost_of_cpu_path(run, rank), _remark_on_utilization(rank, bool(findings))):
        if remark:
            sentences.append(remark)
    return sentences


def _in_order(findings: list[Finding]) -> list[Finding]:
    """By gain. But a fix that may lose comes after all that are known to help, whatever it might gain."""
    known = [finding for finding in findings if _known_gain(finding) >= loading.WORTHWHILE_GAIN]
    least_known = min(map(_gain_to_order_by, known), default=math.inf)

    def key(finding: Finding) -> tuple[float, bool, float]:
        gain = _gain_to_order_by(finding)
        has_no_cure = finding.cause == "launch_bound" and finding.changes_results
        is_doubtful = finding.may_lose or has_no_cure
        return min(gain, least_known) if is_doubtful else gain, not is_doubtful, finding.share

    return sorted(findings, key=key, reverse=True)


def _known_gain(finding: Finding) -> float:
    least, _ = finding.gain_range or (1.0, 1.0)
    return finding.expected_gain or least


def _gain_to_order_by(finding: Finding) -> float:
    """A range counts as its middle. With neither that nor an estimate, the fix is taken to win back all that it can."""
    if finding.expected_gain:
        return finding.expected_gain
    if finding.gain_range:
        return geometric_mean(max(1.0, gain) for gain in finding.gain_range)
    return gain_from_saving(finding.share)


def _with_memory_findings(run: RunRecord, slowdowns: list[Finding]) -> list[Finding]:
    """What has ended the run comes before what slows it, and growth comes after."""
    found = [finding for rule in MEMORY_RULES for finding in rule(run)]
    growth = [finding for finding in found if finding.cause == "memory_growth"]
    return [*(finding for finding in found if finding not in growth), *slowdowns, *growth]


def _is_symptom(finding: Finding, causes: set[str]) -> bool:
    is_rotating_straggler = finding.cause == "straggler" and finding.rank is None
    if is_rotating_straggler and causes & {"cpu_oversubscribed", "cpu_quota"}:
        return True  # Ranks that take turns on the cores take turns at being late.
    return any(finding.cause in SYMPTOMS.get(cause, ()) for cause in causes)


def _describe_healthy_run(run: RunRecord) -> list[str]:
    """What takes most of the time of a run with no findings, and what is left to try."""
    rank = run.ranks[0]
    shares = {group: mean_share(run, *phases) for group, phases in GROUPS.items()}
    largest = max(shares, key=lambda group: shares[group])
    sentences = [f"No findings. The run is bound by {largest}, {shares[largest]:.0%} of its time{_rate_clause(rank)}."]
    idle = gpu_idle_share(rank)
    if idle >= idle_gpu.NOTABLE_IDLE:
        sentences.append(f"That includes {idle:.0%} in which the GPU waits for Python, as each step is so short.")
    sentences.append(f"To go faster: {', or '.join(_ways_to_go_faster(run))}.")
    return sentences


def _rate_clause(rank: RankRecord) -> str:
    rate = tflops(rank.facts, rank.tally)
    if not rate:
        return ""
    clause = f", at {flops_text(rate)} a rank"
    share_of_peak = mfu(rank.facts, rank.tally)
    if share_of_peak:
        clause += f" ({share_of_peak:.1%} of the card's peak)"
    return clause


def _ways_to_go_faster(run: RunRecord) -> list[str]:
    if not run.ranks[0].facts.devices:
        return ["use a GPU", "more cores"]
    ways = []
    if run.facts.setting("compile") is False and run.facts.strategy != "dp" and not run.facts.triton_problem:
        ways.append("speed.compile=true, if the run is long enough to repay it")
    return [*ways, "a larger batch, which changes results", "more or faster GPUs"]


def _remark_on_utilization(rank: RankRecord, has_findings: bool) -> str | None:
    """A sentence for a user who would be misled by what nvidia-smi shows, or who has no such readings."""
    busy = rank.tally.reading("gpu_util")
    if busy is None:
        if rank.facts.devices:
            return "There are no utilization readings from NVML, so a GPU that waits for Python wouldn't be noticed."
        return None

    memory = rank.tally.reading("gpu_memory_gb")
    if busy < 0.6 and memory:
        return (
            f"Memory in use isn't utilization: {memory:.1f} GB stay reserved while the GPU works {busy:.0%} "
            "of the time."
        )

    active = rank.tally.reading("sm_activity")
    mostly_inactive = active is not None and active < 0.5
    if busy > 0.9 and (has_findings or mostly_inactive):
        remark = (
            f"{busy:.0%} utilization isn't speed: it means that some kernel was running, however small, "
            "slow or waiting."
        )
        if active is not None:
            remark += f" Its multiprocessors were {active:.0%} active."
        return remark
    return None

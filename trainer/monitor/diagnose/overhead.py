"""Time that goes to things other than training: overhead, gc, recomputation and debug_mode."""

import dataclasses
import math
from collections.abc import Iterator

from trainer.monitor.diagnose.finding import (
    NOTABLE,
    Finding,
    gain_from_saving,
    gain_range,
    mean_share,
    only_rank,
    rank_name,
    setting_fix,
    step_ms,
)
from trainer.monitor.diagnose.lines import SlowLine, largest_part, phase_line, with_line
from trainer.monitor.diagnose.pace import gpu_idle_share
from trainer.monitor.diagnose.wording import script_fix
from trainer.monitor.measure.records import ANOMALY_DETECTION, GROUPS, LAUNCH_BLOCKING, RankRecord, RunRecord

# The share of the time from which a phase is worth a finding.
MAX_OVERHEAD = {"validation": 0.2, "checkpoint": NOTABLE, "logging": NOTABLE, "rest": 0.25}
MAX_ON_ONE_LINE = 0.15  # for "rest", when one line holds that much
TARGET_OVERHEAD = 0.03  # of the training time; the advice aims at this
SHORTEST_OVERHEAD_MS = 0.1  # a step
ROOMY = 1 / 3  # With more of the memory in use, activation checkpointing is probably needed.
PHASE_TITLES = {
    "validation": "Validation",
    "checkpoint": "Saving checkpoints",
    "logging": "Logging",
    "rest": "The loop's own code between steps",
}


def slow_side_work(run: RunRecord) -> Iterator[Finding]:
    """Validation, checkpoints, logging or the loop's own code take too much of some rank's time."""
    for phase, most in MAX_OVERHEAD.items():
        if phase == "rest" and run.facts.config:  # In the trainer, that code isn't the user's to change.
            continue
        rank = _worst_rank(run, phase)
        share = rank.tally.share(phase)
        slow = None if run.facts.config else phase_line(rank, phase)  # In the trainer, a key is the cure.
        is_one_line = phase == "rest" and slow is not None and slow.part * share >= MAX_ON_ONE_LINE
        if (share >= most or is_one_line) and step_ms(rank, phase) >= SHORTEST_OVERHEAD_MS:
            finding = _own_code(run, rank, slow) if phase == "rest" else _overhead(run, rank, phase)
            yield with_line(finding, slow)


def garbage_collection(run: RunRecord) -> Iterator[Finding]:
    """Python's garbage collector takes too much of some rank's time."""
    rank = _worst_rank(run, "gc")
    share = rank.tally.share("gc")
    if share >= NOTABLE:
        evidence = f"Python's garbage collector pauses {rank_name(run, rank)} for {share:.0%} of the time."
        fix = (
            "Remove any gc.collect() from the step, and create fewer Python objects in it. "
            "gc.freeze() after set-up keeps the collector off the long-lived ones."
        )
        finding = Finding("gc", _culprit(run, rank, "gc"), share, evidence, fix, expected_gain=gain_from_saving(share))
        yield with_line(finding, phase_line(rank, "gc"))


def recomputation(run: RunRecord) -> Iterator[Finding]:
    """The user has turned activation checkpointing on, and every rank has much memory to spare."""
    share = mean_share(run, "recompute")
    is_users_choice = not run.facts.config or run.facts.config.get("speed.activation_checkpointing") is True
    memory_used = max(map(_share_of_memory, run.ranks))
    if share < NOTABLE or not is_users_choice or memory_used > ROOMY:
        return
    evidence = (
        f"Activation checkpointing runs blocks again in backward, for {share:.0%} of the time. "
        f"At its peak the run needs {memory_used:.0%} of its memory."
    )
    in_a_script = "Turn activation (gradient) checkpointing off."
    fix, overrides = setting_fix(run, ["speed.activation_checkpointing=false"], in_a_script)
    fix += " Whether the activations then fit isn't known, so try a few steps first."
    gain = gain_from_saving(share)
    yield Finding("recomputation", only_rank(run), share, evidence, fix, expected_gain=gain, overrides=overrides)


def debug_mode(run: RunRecord) -> Iterator[Finding]:
    """A switch for debugging was left on. What it costs can't be measured, so the share is all of compute."""
    affected = [rank for rank in run.ranks if rank.facts.debug_modes]
    if not affected:
        return
    rank = affected[0]
    modes = rank.facts.debug_modes
    share = rank.tally.share(*GROUPS["compute"])
    evidence = (
        f"Left on: {' and '.join(modes)}. It slows every operation in the {share:.0%} of the time that is compute."
    )
    fixes = {
        ANOMALY_DETECTION: script_fix(run, "anomaly_detection_off"),
        LAUNCH_BLOCKING: "Unset CUDA_LAUNCH_BLOCKING; an imported module may set it.",
    }
    fix = " ".join(fixes[mode] for mode in modes)
    everywhere = len(affected) == len(run.ranks)
    yield Finding("debug_mode", only_rank(run) if everywhere else rank.rank, share, evidence, fix)


def _overhead(run: RunRecord, rank: RankRecord, phase: str) -> Finding:
    share = rank.tally.share(phase)
    factor = _times_less_often(share)
    fix = script_fix(run, phase, factor=factor)
    overrides: list[str] = []
    if run.facts.config and phase != "logging":
        key = _interval_key(run, rank, phase)
        interval = round(run.facts.config[key] * factor, 6)
        fix, overrides = setting_fix(run, [f"{key}={interval}"], fix)

    saved = share * (1 - 1 / factor)
    gain = gain_from_saving(saved)
    span = None
    if run.facts.config and phase == "checkpoint":
        # The trainer writes in a thread, which can take up to half of the host's time from the steps beside it.
        waits_for_host = gpu_idle_share(rank) if rank.facts.devices else rank.tally.shares()["compute"]
        span = gain_range(gain, gain_from_saving(saved + waits_for_host / 2))
    finding = _phase_finding(run, rank, phase, fix)
    return dataclasses.replace(finding, expected_gain=gain, overrides=overrides, gain_range=span)


def _own_code(run: RunRecord, rank: RankRecord, slow: SlowLine | None) -> Finding:
    if slow is None:
        return _phase_finding(run, rank, "rest", script_fix(run, "rest"))
    share = slow.part * rank.tally.share("rest")
    factor = _times_less_often(share)
    finding = _phase_finding(run, rank, "rest", f"Run that line {factor} times less often, or make it cheaper.")
    most_share = largest_part(rank, "rest", slow) * rank.tally.share("rest")
    low, high = (gain_from_saving(saved * (1 - 1 / factor)) for saved in (share, most_share))
    return dataclasses.replace(finding, expected_gain=math.sqrt(low * high), gain_range=gain_range(low, high))


def _phase_finding(run: RunRecord, rank: RankRecord, phase: str, fix: str) -> Finding:
    share = rank.tally.share(phase)
    evidence = f"{PHASE_TITLES[phase]} takes {share:.0%} of {rank_name(run, rank)}'s time."
    return Finding("overhead", _culprit(run, rank, phase), share, evidence, fix)


def _times_less_often(share: float) -> int:
    """For work that takes `share` of the time to come down to TARGET_OVERHEAD."""
    return math.ceil(share / (1 - share + 1e-9) / TARGET_OVERHEAD)


def _interval_key(run: RunRecord, rank: RankRecord, phase: str) -> str:
    """The config key that says how often the validations or the checkpoints come."""
    config = run.facts.config
    if phase == "checkpoint":
        if config.get("checkpoint.every_steps"):
            return "checkpoint.every_steps"
        minutes = config.get("checkpoint.every_minutes")
        if minutes and minutes * 60 < rank.tally.wall / 2:
            return "checkpoint.every_minutes"
    # Without a step interval or a very short one by the clock, checkpoints come with a better validation.
    return "train.validate_every_steps" if config.get("train.validate_every_steps") else "train.validate_every"


def _share_of_memory(rank: RankRecord) -> float:
    """The peak, over what the rank could have. It is 1 without readings."""
    memory = rank.memory
    if "gpu_peak_gb" in memory:
        return memory["gpu_peak_gb"] / memory["gpu_limit_gb"]
    if "host_peak_gb" in memory and not rank.facts.devices:
        return memory["host_peak_gb"] / (memory["host_peak_gb"] + memory["host_free_gb"] / rank.facts.local_ranks)
    return 1.0


def _worst_rank(run: RunRecord, phase: str) -> RankRecord:
    return max(run.ranks, key=lambda rank: rank.tally.share(phase))


def _culprit(run: RunRecord, worst: RankRecord, phase: str) -> int | None:
    """The number of the `worst` rank if it spends over twice as long in `phase` as any other, or else None."""
    half = worst.tally.share(phase) / 2
    stands_out = all(rank is worst or rank.tally.share(phase) < half for rank in run.ranks)
    return worst.rank if stands_out else None

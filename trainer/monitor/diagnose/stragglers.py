"""Ranks that the others wait for: straggler."""

import dataclasses
import statistics
from collections.abc import Iterator

from trainer.monitor.diagnose.finding import Finding, gain_from_saving, gain_range, rank_name, step_ms
from trainer.monitor.diagnose.lines import straggler_line, with_line
from trainer.monitor.diagnose.loading import explain_wait
from trainer.monitor.diagnose.pace import gpu_idle_share
from trainer.monitor.diagnose.wording import script_fix
from trainer.monitor.measure.records import GROUPS, RankRecord, RunRecord

# Some jitter belongs to any healthy job, so these shares of the time are above NOTABLE.
STEADILY_LATE = 0.12  # one rank's lateness beyond the median rank's
LATE_IN_TURNS = 0.2  # the lateness of all ranks together
MOSTLY_ONE_RANK = 0.65  # of all the lateness, for one rank to be the straggler


def straggler(run: RunRecord) -> Iterator[Finding]:
    """The ranks wait for one that is usually last, or for a different one each time."""
    # Lateness from checkpoints, logging or garbage collection has rules of its own.
    late_seconds = [rank.tally.count("late_data") + rank.tally.count("late_compute") for rank in run.ranks]
    total = sum(late_seconds)
    most = max(late_seconds)
    worst = run.ranks[late_seconds.index(most)]
    wall = run.ranks[0].tally.wall
    share = total / wall
    beyond_jitter = (most - statistics.median_low(late_seconds)) / wall

    if beyond_jitter >= STEADILY_LATE and most >= MOSTLY_ONE_RANK * total:
        yield _fixed_straggler(run, worst, share, beyond_jitter)
    elif share >= LATE_IN_TURNS:
        queued = max(map(_queued_share, run.ranks))
        if sum(rank.tally.count("late_data") for rank in run.ranks) > total / 2:
            doing = "waiting for its data"
            fix = "Raise data.workers and data.prefetch, so that one slow batch is absorbed."
            if not run.facts.config:
                fix = script_fix(run, "prefetch")
        elif queued >= share / 2:
            doing = f"short of a core: one is ready to run but has none {queued:.0%} of the time"
            fix = "Stop other programs on the host, or give the job more cores."
        else:
            doing = "still computing"
            fix = "Make batches cost the same: group samples by size, and look for work that only some batches do."
        evidence = (
            f"Ranks wait {share:.0%} of the time for whichever is last. The straggler is rotating: "
            f"{rank_name(run, worst)} causes only {most / total:.0%} of it. The late rank is usually {doing}."
        )
        yield Finding("straggler", None, share, evidence, fix)


def _queued_share(rank: RankRecord) -> float:
    """The share of the time that the rank loses in waiting for a core. A GPU with work queued loses none."""
    queued = rank.tally.reading("thread_queued") or 0.0
    return min(queued, gpu_idle_share(rank)) if rank.facts.devices else queued


def _fixed_straggler(run: RunRecord, rank: RankRecord, share: float, own_share: float) -> Finding:
    """Of the `share` of the time that the ranks wait, `own_share` would go if `rank` were like the others."""
    waits = f"The other ranks wait {share:.0%} of the time for {rank_name(run, rank)}."
    gain = gain_from_saving(own_share)
    if rank.tally.count("late_data") <= rank.tally.count("late_compute"):
        why, fix = _explain_slow_compute(run, rank)
        slow = straggler_line(run, rank, own_share)
        if slow:
            fix = "The other ranks hardly run that line. Remove it, run it less often, or share its work among them."
        finding = Finding("straggler", rank.rank, share, f"{waits} {why}", fix, expected_gain=gain)
        return with_line(finding, slow, "the difference")

    loader = explain_wait(run, rank)
    if loader is None:
        fix = "Look at that rank's storage and cores."
        return Finding("straggler", rank.rank, share, f"{waits} Its data comes late.", fix, expected_gain=gain)
    low, high = loader.gain_range or (gain, gain)
    return dataclasses.replace(
        loader,
        cause="straggler",
        share=share,
        evidence=f"{waits} {loader.evidence}",
        expected_gain=min(loader.expected_gain, gain) if loader.expected_gain else None,
        gain_range=gain_range(low, min(high, gain)),
    )


def _explain_slow_compute(run: RunRecord, rank: RankRecord) -> tuple[str, str]:
    """The evidence and the fix, for a rank that computes for longer than the others."""
    others = [other for other in run.ranks if other is not rank]
    own_ms = step_ms(rank, *GROUPS["compute"])
    usual_ms = statistics.median(step_ms(other, *GROUPS["compute"]) for other in others)
    why = f"Its compute takes {own_ms:,.1f} ms a step, against {usual_ms:,.1f} ms."

    other_cards = {name for other in others for name in other.facts.devices}
    if rank.facts.devices and rank.facts.devices[0] not in other_cards:
        why += f" Its card is a different one: {rank.facts.devices[0]}, against {', '.join(sorted(other_cards))}."
        return why, "If that card is the slower kind, leave it out with CUDA_VISIBLE_DEVICES."

    clock = rank.tally.reading("sm_clock_mhz")
    usual_clock = _median_clock([other for other in others if other.facts.devices == rank.facts.devices])
    if clock and usual_clock and clock < 0.9 * usual_clock:
        why += f" Its GPU's clock is {clock:,.0f} MHz, against {usual_clock:,.0f} MHz."
        return why, "Check that card's cooling and power limit (nvidia-smi -q -d PERFORMANCE), or leave it out."
    return why, "Look for work that only that rank does, a slower or shared device, or fewer free cores."


def _median_clock(ranks: list[RankRecord]) -> float | None:
    readings = [rank.tally.reading("sm_clock_mhz") for rank in ranks]
    clocks = [clock for clock in readings if clock]
    return statistics.median(clocks) if clocks else None

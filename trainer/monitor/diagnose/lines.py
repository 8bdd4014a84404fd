"""Which of the user's lines holds the time that a finding is about. When the samples leave a doubt, none is named."""

import dataclasses
import math
import statistics
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from trainer.monitor.diagnose.finding import Finding
from trainer.monitor.measure.records import FIRST_BATCH, FIRST_LOAD, GROUPS, RankRecord, RunRecord, Stack
from trainer.sampling.sampler import LOAD

MIN_SAMPLES = 6  # on a line
MIN_TIMING_SAMPLES = 12  # for a share of the time to be read from them
MIN_CALLEE_SAMPLES = 30
STANDARD_ERRORS = 1.3  # A line must hold half of the time with this margin, which is 90% confidence.
NOTABLE_CALLEE = 0.2  # of the loading
OTHER_RANKS_AT_MOST = 0.15  # of the straggler's time on its line


class Seen(NamedTuple):
    """A stack, with the time that was spent in it."""

    stack: Stack
    seconds: float
    squares: float  # of the seconds that each of its samples stands for


class SlowLine(NamedTuple):
    """A line that holds `part`, from a half to 1, of the time in question."""

    line: str  # "file:line"
    part: float
    text: str  # the same with its source, and the library's function that it mostly calls


def with_line(finding: Finding, slow: SlowLine | None, what: str = "that") -> Finding:
    """`finding` with its line, if there is one. `what` names the time that the line holds a part of."""
    if slow is None:
        return finding
    part = "Nearly all" if slow.part >= 0.95 else f"About {slow.part:.0%}"
    evidence = f"{finding.evidence} {part} of {what} is at {slow.text}."
    return dataclasses.replace(finding, evidence=evidence, line=slow.line)


def with_loading_line(finding: Finding, rank: RankRecord) -> Finding:
    """`finding` with the line that most of the loading is in, or else with the library's functions that take most."""
    seen = _seen(rank, LOAD if rank.facts.workers else "data")
    slow = _slow_line(rank, seen)
    if slow or _samples(seen) < MIN_CALLEE_SAMPLES:
        return with_line(finding, slow, "the loading")
    parts = [f"{part:.0%} is in {callee}" for callee, part in _callees(seen) if part >= NOTABLE_CALLEE]
    if not parts:
        return finding
    return dataclasses.replace(finding, evidence=f"{finding.evidence} Of the loading, about {', and '.join(parts)}.")


def epoch_start_line(rank: RankRecord) -> SlowLine | None:
    """The line that an epoch's first batch waits for, unless it is one that every batch spends its time in."""
    first, later = (FIRST_LOAD, LOAD) if rank.facts.workers else (FIRST_BATCH, "data")
    at_start = _seen(rank, first)
    afterwards = _seen(rank, later)
    return _slow_line(rank, at_start, lambda line: _seconds(afterwards, line) < _seconds(at_start, line) / 2)


def phase_line(rank: RankRecord, phase: str) -> SlowLine | None:
    """The line that holds the time of a phase outside the step, such as "checkpoint"."""
    seen = _seen(rank, phase)
    lost = None
    if rank.facts.devices:  # The host's time in the phase counts only as far as the GPU had run dry.
        lost = rank.tally.share(phase) * _seconds(_of_training_thread(rank))
        seen = _without_wait_for_gpu(rank, seen, _seconds(seen) - lost)
    compute = _seen(rank, *GROUPS["compute"])

    def is_outside_step(line: str) -> bool:
        """Lines such as `main()` and `trainer.fit()` hold every phase, and the model's hold a validation too."""
        if not compute:  # The steps are too small a part to have been sampled.
            return any(entry.stack.lines[:1] == (line,) for entry in seen)
        return _seconds(compute, line) < 0.02 * _seconds(compute)

    # Of a validation, the call that starts it says more than a line within it.
    return _slow_line(rank, seen, is_outside_step, lost, outermost=phase == "validation")


def largest_part(rank: RankRecord, phase: str, slow: SlowLine) -> float:
    """The most of the phase that the line may hold: that is if the other lines with a sync only wait."""
    waiting = set(_sync_lines(rank)) - {slow.line}
    seen = [
        entry for entry in _seen(rank, phase) if slow.line in entry.stack.lines or not waiting & {*entry.stack.lines}
    ]
    return max(slow.part, _seconds(seen, slow.line) / _seconds(seen)) if waiting else slow.part


def straggler_line(run: RunRecord, rank: RankRecord, late_share: float) -> SlowLine | None:
    """The line that explains why `rank` is late for `late_share` of the time, and that the other ranks hardly run."""
    others = [_of_training_thread(other) for other in run.ranks if other is not rank]
    own = _of_training_thread(rank)
    if not own or not all(others):
        return None
    # A rank with a slower GPU waits for it in backward and at syncs, and those lines aren't why.
    seen = [entry for entry in _seen(rank, *GROUPS["compute"]) if not entry.stack.callee.endswith("backward")]
    for line in _innermost_first(seen):
        share = _seconds(seen, line) / _seconds(own)
        usual = statistics.median(_seconds(other, line) / _seconds(other) for other in others)
        part = min(1.0, (share - usual) / late_share)
        differs = usual <= OTHER_RANKS_AT_MOST * share and line not in _sync_lines(rank)
        if differs and _is_surely_most(part, _samples(seen, line)):
            return SlowLine(line, part, _describe(rank, seen, line))
    return None


def sync_line(rank: RankRecord) -> str | None:
    """The user's line that waits for the GPU. Of several, the one that does most of the waiting."""
    lines = _sync_lines(rank)
    if len(lines) == len(rank.facts.syncs) == 1:
        return lines[0]
    slow = _slow_line(rank, _at_syncs(rank), lambda line: line in lines)
    return slow.line if slow else None


def share_at_syncs(rank: RankRecord) -> float | None:
    """The share of its time in which the host is on a line that waits for the GPU. None if that isn't known."""
    own = _of_training_thread(rank)
    at_syncs = _at_syncs(rank)
    if _samples(own) < MIN_TIMING_SAMPLES or _runs_whole_steps(at_syncs):
        return None
    return _seconds(at_syncs) / _seconds(own)


def share_behind_gpu(rank: RankRecord) -> float:
    """The least share of its time in which the host waits for the GPU, where no line shows it.

    If the host spends 80% of its time in a phase that takes 5% on the GPU's clock, it was waiting for earlier work.
    """
    own = _of_training_thread(rank)
    if not rank.facts.syncs or _samples(own) < MIN_TIMING_SAMPLES or rank.tally.share("unsplit", "graph") > 0.5:
        return 0.0
    phases = ("forward", "backward", "optimizer", "rest")
    return max(0.0, *(_seconds(_seen(rank, phase)) / _seconds(own) - rank.tally.share(phase) for phase in phases))


def sampled_load_seconds(rank: RankRecord) -> float:
    """The time in which the workers were loading, summed over them. 0 if they were sampled too seldom to tell."""
    return _seconds(_seen(rank, LOAD, FIRST_LOAD)) if load_samples(rank) >= MIN_SAMPLES else 0.0


def collating_part(rank: RankRecord) -> float | None:
    """The part of the training thread's own loading that puts samples together. None if it was sampled too seldom."""
    seen = _seen(rank, "data")
    if _samples(seen) < MIN_CALLEE_SAMPLES:
        return None
    return sum(part for callee, part in _callees(seen) if "collat" in callee.lower())


def load_samples(rank: RankRecord) -> float:
    """How many samples `sampled_load_seconds` rests on."""
    return _samples(_seen(rank, LOAD, FIRST_LOAD))


def _slow_line(
    rank: RankRecord,
    seen: list[Seen],
    may_be: Callable[[str], bool] = lambda line: True,
    lost: float | None = None,
    outermost: bool = False,
) -> SlowLine | None:
    """The innermost line that holds most of `seen`, with what it calls.

    If only `lost` of those seconds cost anything, the other lines get the benefit of the doubt: say a line takes 30 ms
    and the others 10, and 20 ms are lost. Then the line is sure to have caused only 10 of the 20.
    """
    total = _seconds(seen)
    lost = total if lost is None else min(lost, total)
    if not lost:
        return None
    lines = _innermost_first(seen)
    for line in reversed(lines) if outermost else lines:
        part = 1 - (total - _seconds(seen, line)) / lost
        if may_be(line) and _is_surely_most(part, _samples(seen, line) * lost / total):
            return SlowLine(line, part, _describe(rank, seen, line))
    return None


def _is_surely_most(part: float, samples_on_line: float) -> bool:
    if part <= 0.5 or samples_on_line < MIN_SAMPLES:
        return False
    standard_error = math.sqrt(0.25 / (samples_on_line / part))  # of a line that holds just half
    return part - STANDARD_ERRORS * standard_error >= 0.5


def _describe(rank: RankRecord, seen: list[Seen], line: str) -> str:
    source = rank.tally.sources.get(line)
    text = f"{line} (`{source}`)" if source else line
    callees = _callees([entry for entry in seen if line in entry.stack.lines])
    for callee, part in callees[:1]:
        if part > 0.5 and callee.partition(".")[0] not in (source or ""):
            text += f", mostly in {callee}"
    return text


def _callees(seen: list[Seen]) -> list[tuple[str, float]]:
    """The library's functions that `seen` is in, each with its part of the time, the largest first."""
    seconds: dict[str, float] = {}
    for entry in seen:
        if entry.stack.callee:
            seconds[entry.stack.callee] = seconds.get(entry.stack.callee, 0.0) + entry.seconds
    return [(callee, spent / _seconds(seen)) for callee, spent in Counter(seconds).most_common()]


def _without_wait_for_gpu(rank: RankRecord, seen: list[Seen], overlap: float) -> list[Seen]:
    """`seen`, less up to `overlap` seconds at its first sync. That is where the host waits for the step's kernels."""
    first_sync = next((line for line in _sync_lines(rank) if _seconds(seen, line)), None)
    if first_sync is None or overlap <= 0:
        return seen
    kept = max(0.0, 1 - overlap / _seconds(seen, first_sync))
    return [
        Seen(stack, seconds * kept, squares * kept) if first_sync in stack.lines else Seen(stack, seconds, squares)
        for stack, seconds, squares in seen
    ]


def _sync_lines(rank: RankRecord) -> list[str]:
    """The sampled lines that wait for the GPU, in the order that a step reaches them."""
    return [line for sync in rank.facts.syncs for line in rank.tally.sources if sync.startswith(f"{line}: ")]


def _at_syncs(rank: RankRecord) -> list[Seen]:
    lines = _sync_lines(rank)
    return [entry for entry in _of_training_thread(rank) if entry.stack.lines and entry.stack.lines[0] in lines]


def _runs_whole_steps(seen: list[Seen]) -> bool:
    """Whether one line is the innermost in several parts of a step, as `trainer.fit()` is. It does more than wait."""
    phases_by_line: dict[str, set[str]] = {}
    for entry in seen:
        phases_by_line.setdefault(entry.stack.lines[0], set()).add(entry.stack.phase)
    return any(len(phases & {"forward", "backward", "optimizer", "rest"}) > 2 for phases in phases_by_line.values())


def _innermost_first(seen: list[Seen]) -> list[str]:
    """Each line comes after all that were seen below it."""
    height: dict[str, int] = {}
    for entry in seen:
        for index, line in enumerate(entry.stack.lines):
            height[line] = max(height.get(line, 0), index)
    return sorted(height, key=lambda line: height[line])


def _of_training_thread(rank: RankRecord) -> list[Seen]:
    return [entry for entry in _all_seen(rank) if entry.stack.phase not in (LOAD, FIRST_LOAD)]


def _seen(rank: RankRecord, *phases: str) -> list[Seen]:
    return [entry for entry in _all_seen(rank) if entry.stack.phase in phases]


def _all_seen(rank: RankRecord) -> list[Seen]:
    return [Seen(Stack.from_key(key), seconds, squares) for key, (seconds, squares) in rank.tally.stacks.items()]


def _seconds(seen: list[Seen], line: str | None = None) -> float:
    """All of them, or those in `line` and what it calls."""
    return sum(entry.seconds for entry in seen if line is None or line in entry.stack.lines)


def _samples(seen: list[Seen], line: str | None = None) -> float:
    """How many samples of equal weight these are worth (Kish's effective size). The rate changes during a run."""
    squares = sum(entry.squares for entry in seen if line is None or line in entry.stack.lines)
    return _seconds(seen, line) ** 2 / squares if squares else 0.0

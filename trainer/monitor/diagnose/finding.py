"""What a rule returns, and the few things that all rules share."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from trainer.hardware.process import FORK_CURE
from trainer.monitor.measure.records import RankRecord, RunRecord

NOTABLE = 0.10  # the share of wall time from which a loss is worth a finding


@dataclass(frozen=True)
class Finding:
    """One thing that slows a run, with the measurements that show it and what to do about it."""

    cause: str  # a fixed name such as "data_cpu", which scripts rely on
    rank: int | None  # None when it isn't one rank's
    share: float  # of the wall time, from 0 to 1
    evidence: str
    fix: str
    changes_results: bool = False  # The fix would change what the model learns.
    expected_gain: float | None = None  # the speed after the fix over the speed now; None with no honest estimate
    overrides: list[str] = field(default_factory=list)  # the fix as key=value arguments, which `tune` tries
    line: str | None = None  # "file:line" of the user's code that holds the time, where one surely does
    gain_range: tuple[float, float] | None = None  # the least and the most gain, where the next limit isn't known
    memory: str | None = field(default=None, kw_only=True)  # "host" or "gpu", if it is about memory and not speed
    seconds_left: float | None = field(default=None, kw_only=True)  # until that memory runs out

    @property
    def may_lose(self) -> bool:
        """Whether the fix could make the run slower."""
        return self.gain_range is not None and self.gain_range[0] < 1


def gain_range(low: float, high: float, may_lose: bool = False) -> tuple[float, float] | None:
    """A finding's `gain_range`. None if the two are so close that `expected_gain` says it all."""
    low = low if may_lose else max(1.0, low)
    return (low, high) if high >= 1.1 * low else None


def gain_from_saving(share: float) -> float:
    """How many times as fast a run gets without this share of its time: 2 for a half, and 100 at most."""
    return 1 / max(1 - share, 0.01)


def median_rank(run: RunRecord, measure: Callable[[RankRecord], float]) -> RankRecord:
    """The rank in the middle by `measure`. What only a few ranks suffer is the straggler rule's business."""
    return sorted(run.ranks, key=measure)[(len(run.ranks) - 1) // 2]


def mean_share(run: RunRecord, *phases: str) -> float:
    """The share of the time that these phases take together, as a mean over the ranks."""
    return statistics.mean(rank.tally.share(*phases) for rank in run.ranks)


def rank_name(run: RunRecord, rank: RankRecord) -> str:
    """Such as "rank 3", or "rank 41 on node5" in a run on several hosts."""
    hosts = {other.facts.host for other in run.ranks}
    return f"rank {rank.rank} on {rank.facts.host}" if len(hosts) > 1 else f"rank {rank.rank}"


def only_rank(run: RunRecord) -> int | None:
    """The `rank` of a finding about the whole run: 0 if there is no other, or else None."""
    return 0 if len(run.ranks) == 1 else None


def setting_fix(run: RunRecord, overrides: list[str], in_a_script: str) -> tuple[str, list[str]]:
    """The `fix` and `overrides` of a finding that a setting cures.

    The trainer is told to set `overrides`. A user's own loop has no config, so it gets the advice `in_a_script`.
    """
    if not run.facts.can_fork and any(override.startswith("data.workers=") for override in overrides):
        return f"Use workers, which are forked. {FORK_CURE}", []
    if not run.facts.config:
        return in_a_script, []
    return f"Set {' '.join(overrides)}.", overrides


def step_ms(rank: RankRecord, *phases: str) -> float:
    """The milliseconds that these phases take in a mean step. With no phases, those of the whole step."""
    tally = rank.tally
    share = tally.share(*phases) if phases else 1
    return 1e3 * tally.wall * share / max(1, tally.steps)

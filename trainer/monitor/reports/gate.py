"""Whether a run got slower than a baseline, and where the time went, for `python -m trainer report --against`."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from trainer.config.typed import spell
from trainer.messages import UserError
from trainer.monitor.diagnose.finding import Finding, mean_share
from trainer.monitor.diagnose.rules import diagnose
from trainer.monitor.measure.records import GROUPS, RunRecord
from trainer.monitor.reports.columns import rate_text
from trainer.monitor.reports.document import Table, hardware_text
from trainer.monitor.units import duration_text

NEW_FINDINGS = "Findings that the baseline doesn't have:"
NOTABLY_SLOWER = 0.995
TRUSTED_SECONDS = 5.0  # A shorter measurement gets a note.
MAX_LISTED_DIFFERENCES = 8
SMALLEST_MS = 0.005  # A smaller time would be shown as 0.00.
_GROUP_NAMES = {
    "data": "waiting for data",
    "compute": "compute",
    "communication": "communication",
    "waiting": "waiting for other ranks",
    "other": "work beside the steps",
}
_HARDWARE: dict[str, Callable[[RunRecord], object]] = {
    "devices": hardware_text,
    "ranks": lambda run: len(run.ranks),
    "hosts": lambda run: len({rank.facts.host for rank in run.ranks}),
    "CPU cores": lambda run: run.ranks[0].facts.cores,
}


@dataclass(frozen=True)
class Judgement:
    """A run against its baseline, in the order in which it is shown."""

    passed: bool
    answer: str
    remarks: list[str]  # where a slower run lost its time, and why the comparison may not be fair
    table: Table
    new_findings: list[Finding]  # those that the baseline doesn't have


def require_comparable(name: str, run: RunRecord) -> None:
    """Raise a UserError for a run whose speed says nothing."""
    if run.status == "failed":
        raise UserError(f"Can't compare: {name} failed at step {run.step:,}. Fix its error, and run it again.")
    if run.status == "running":
        raise UserError(f"Can't compare: {name} is still running, or was killed. Let it finish, or run it again.")
    if not all(rank.measured.steps and rank.measured.wall for rank in run.ranks):
        raise UserError(f"Can't compare: {name} has no measured steps after its warm-up. Run it for more steps.")


def judge(run: RunRecord, baseline: RunRecord, fail_below: float | None) -> Judgement:
    """Compare two runs that passed `require_comparable`. With no `fail_below`, any speed passes."""
    rate, unit = run.speed
    baseline_rate, baseline_unit = baseline.speed
    if unit != baseline_unit:
        raise UserError(
            f"Can't compare: the run is measured in {unit} and the baseline in {baseline_unit}, since only one of "
            "them counted its samples. Record the baseline again, in the same way as the run."
        )
    ratio = rate / baseline_rate
    passed = fail_below is None or ratio >= fail_below
    speeds = f"{rate_text(rate)} against {rate_text(baseline_rate)} {unit}"
    answer = f"{_ratio_text(ratio, fail_below)} times the baseline's speed ({speeds})"
    if fail_below is not None:
        answer = f"PASS: {answer}, not below" if passed else f"FAIL: {answer}, below"
        answer += f" the limit of {fail_below:g}"

    # Both sides get the work of one of the baseline's steps, so that another batch size doesn't distort the times.
    before_ms = 1e3 * statistics.mean(rank.measured.wall / rank.measured.steps for rank in baseline.ranks)
    times = _Times(run, before_ms / ratio, baseline, before_ms)
    remarks = [times.explain_loss()] if ratio < NOTABLY_SLOWER else []
    remarks += [f"Note: {note}" for note in _notes(run, baseline)]
    known_causes = {finding.cause for finding in diagnose(baseline)}
    return Judgement(
        passed=passed,
        answer=f"{answer}.",
        remarks=remarks,
        table=times.table(),
        new_findings=[finding for finding in diagnose(run) if finding.cause not in known_causes],
    )


@dataclass(frozen=True)
class _Times:
    """The milliseconds that the same work takes in both runs."""

    run: RunRecord
    run_ms: float
    baseline: RunRecord
    baseline_ms: float

    def of(self, *phases: str) -> tuple[float, float]:
        """In the baseline, and in the run."""
        return self.baseline_ms * mean_share(self.baseline, *phases), self.run_ms * mean_share(self.run, *phases)

    def added(self, group: str) -> float:
        before, after = self.of(*GROUPS[group])
        return after - before

    def explain_loss(self) -> str:
        group = max(GROUPS, key=self.added)
        before, after = self.of(*GROUPS[group])
        return (
            f"The work of one baseline step takes {self.run_ms - self.baseline_ms:,.2f} ms longer. The largest rise "
            f"is in {_GROUP_NAMES[group]}, from {before:,.2f} to {after:,.2f} ms."
        )

    def table(self) -> Table:
        """A row for each share. "other" is divided, since its phases have nothing in common."""
        times = {group: self.of(*phases) for group, phases in GROUPS.items() if group != "other"}
        times |= {f"other: {phase}": self.of(phase) for phase in GROUPS["other"]}
        times = {name: pair for name, pair in times.items() if max(pair) >= SMALLEST_MS}
        times["total"] = (self.baseline_ms, self.run_ms)
        rows = [[name, f"{old:,.2f}", f"{new:,.2f}", f"{new - old:+z,.2f}"] for name, (old, new) in times.items()]
        return Table("Milliseconds for the work of one baseline step", ["", "baseline", "run", "change"], rows)


def _ratio_text(ratio: float, limit: float | None) -> str:
    """With as many decimals as it takes to show which side of the limit it is on."""
    for decimals in range(2, 9):
        if limit is None or (round(ratio, decimals) >= limit) == (ratio >= limit):
            break
    return f"{ratio:.{decimals}f}"


def _notes(run: RunRecord, baseline: RunRecord) -> list[str]:
    notes = []
    hardware = _differences({name: (read(baseline), read(run)) for name, read in _HARDWARE.items()})
    if hardware:
        notes.append(f"The hardware differs, which may explain the change: {hardware}.")
    old, new = _settings(baseline), _settings(run)
    # A key that only one side has was added by a later release.
    settings = _differences({key: (old[key], new[key]) for key in old if key in new})
    if settings:
        notes.append(f"The settings differ: {settings}.")
    for name, record in (("run", run), ("baseline", baseline)):
        seconds = record.ranks[0].measured.wall
        if record.status == "stopped":
            notes.append(f"The {name} was stopped early, at step {record.step:,}.")
        if seconds < TRUSTED_SECONDS:
            notes.append(f"The {name} was measured for only {duration_text(seconds)}, so noise may decide the result.")
    return notes


def _settings(run: RunRecord) -> dict[str, object]:
    """The config, what its `auto`s became, and what is known of a user's own loop."""
    facts = run.facts
    settings: dict[str, object] = {"name": facts.name, "strategy": facts.strategy}
    if not facts.config:
        tally = run.ranks[0].measured
        settings["workers"] = run.ranks[0].facts.workers
        settings["samples a step"] = round(tally.samples / tally.steps)
    for key, value in facts.config.items():
        if key in ("recipe.name", "strategy") or key.startswith("run."):
            continue
        # A setting goes by the last part of its key. A recipe's own option may have the same name.
        setting = None if key.startswith("recipe.") else facts.settings.get(key.rpartition(".")[2])
        settings[key] = spell(setting["value"] if setting else value)
    return settings


def _differences(pairs: dict[str, tuple[object, object]]) -> str:
    """Such as "data.workers was 8 and is 0; speed.compile was true and is false"."""
    changes = [f"{name} was {old} and is {new}" for name, (old, new) in pairs.items() if old != new]
    unlisted = len(changes) - MAX_LISTED_DIFFERENCES
    return "; ".join(changes[:MAX_LISTED_DIFFERENCES]) + (f"; and {unlisted} more" if unlisted > 0 else "")

"""Several runs side by side, for `python -m trainer report RUN OTHER ...`."""

import statistics

from trainer.config.typed import spell
from trainer.monitor.diagnose.rules import diagnose
from trainer.monitor.measure.records import GROUPS, RunRecord, step_rate
from trainer.monitor.reports.columns import rate_text
from trainer.monitor.reports.document import Table


def comparison_table(runs_by_name: dict[str, RunRecord]) -> Table:
    """One column per run: its speed, where its time went, its top finding, its metrics, and the keys that differ."""
    runs = list(runs_by_name.values())
    unit, rates = _common_rates(runs)
    rows = [
        ["set-up", *(f"{run.facts.strategy}, {len(run.ranks)} rank(s)" for run in runs)],
        [unit, *map(rate_text, rates)],
        ["against the first", *(f"{rate / rates[0]:.2f} x" if rates[0] else "" for rate in rates)],
    ]
    for group in GROUPS:
        rows.append([group, *(f"{_mean_share(run, group):.0%}" for run in runs)])
    rows.append(["top finding", *map(_top_finding, runs)])
    rows += _metric_rows(runs)
    rows += _differing_config_rows(runs)
    return Table("Comparison", ["", *runs_by_name], rows)


def _common_rates(runs: list[RunRecord]) -> tuple[str, list[float]]:
    """A unit that all the runs have, and each one's speed in it."""
    if any(run.samples_per_second == 0 for run in runs):  # It counted no samples.
        return "steps/s", [step_rate(run.timed) or 0.0 for run in runs]
    return "samples/s", [run.samples_per_second or 0.0 for run in runs]


def _mean_share(run: RunRecord, group: str) -> float:
    return statistics.mean(rank.tally.shares()[group] for rank in run.ranks)


def _top_finding(run: RunRecord) -> str:
    findings = diagnose(run)
    return findings[0].cause if findings else "none"


def _metric_rows(runs: list[RunRecord]) -> list[list[str]]:
    rows = []
    for name in dict.fromkeys(name for run in runs for name in run.metrics):
        values = [f"{run.metrics[name]:.5g}" if name in run.metrics else "" for run in runs]
        rows.append([name, *values])
    return rows


def _differing_config_rows(runs: list[RunRecord]) -> list[list[str]]:
    rows = []
    for key in dict.fromkeys(key for run in runs for key in run.facts.config):
        values = [spell(run.facts.config.get(key, "")) for run in runs]
        if key != "run.dir" and len(set(values)) > 1:
            rows.append([key, *values])
    return rows

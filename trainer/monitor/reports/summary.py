"""summary.json: the figures that scripts read."""

import dataclasses
from typing import Any

from trainer.monitor.diagnose.finding import Finding
from trainer.monitor.diagnose.rules import diagnose, verdict
from trainer.monitor.measure.efficiency import joules_per_sample, mfu, tflops
from trainer.monitor.measure.records import RankRecord, RunRecord, item_rate, step_rate
from trainer.monitor.reports import document

FORMAT = 1


def summarize(run: RunRecord) -> dict[str, Any]:
    """The content of summary.json. Users' scripts rely on its keys: add to them, and never rename one."""
    findings = diagnose(run)
    bad_files = document.bad_files(run)
    items_per_second = item_rate(run.timed)
    return {
        "format": FORMAT,
        "name": run.facts.name,
        "status": run.status,
        "strategy": run.facts.strategy,
        "world_size": run.facts.world_size,
        "rehearsed_ranks": run.facts.rehearsed_ranks,
        "predicted_peak_gb": run.facts.predicted_peak_gb,
        "steps": run.step,
        "samples_per_second": run.samples_per_second or None,
        "steps_per_second": step_rate(run.timed),
        "items_per_second": items_per_second,
        f"{run.facts.item_name}_per_second": items_per_second,
        "measured_steps": run.ranks[0].measured.steps,
        "warmup": {"steps": run.ranks[0].warmup.steps, "seconds": run.ranks[0].warmup.wall},
        "metrics": run.metrics,
        "best": run.best,
        "settings": {name: _setting(setting) for name, setting in run.facts.settings.items()},
        "ranks": [_rank(rank) for rank in run.ranks],
        "findings": [_finding(run, finding) for finding in findings],
        "verdict": " ".join(verdict(run, findings)),
        "bad_files": {"count": len(bad_files), "files": bad_files},
        "notices": run.notices,
    }


def _setting(setting: dict[str, Any]) -> dict[str, Any]:
    """The basis is only for the rules to branch on."""
    return {key: value for key, value in setting.items() if key != "basis"}


def _rank(rank: RankRecord) -> dict[str, Any]:
    """A figure that wasn't measured has no key."""
    tally = rank.tally
    figures = {
        "rank": rank.rank,
        "host": rank.facts.host,
        "devices": rank.facts.devices or ["cpu"],
        "seconds": tally.wall,
        "time": tally.shares(),
        "phases": {phase: tally.share(phase) for phase in tally.seconds},
        "tflops": tflops(rank.facts, tally),
        "mfu": mfu(rank.facts, tally),
        "joules_per_sample": joules_per_sample(tally),
        "profile": rank.facts.profile or None,
        "memory": rank.memory or None,
        "out_of_memory": rank.facts.exhaustion,
        "syncs": rank.facts.syncs,
        "readings": {name: mean for name, (mean, _) in tally.readings.items()},
    }
    return {name: figure for name, figure in figures.items() if figure is not None}


def _finding(run: RunRecord, finding: Finding) -> dict[str, Any]:
    host = None if finding.rank is None else run.ranks[finding.rank].facts.host
    return dataclasses.asdict(finding) | {"host": host}

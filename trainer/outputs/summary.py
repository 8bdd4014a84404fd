"""summary.json: the figures that scripts read."""

from typing import Any

from trainer.measure.records import RankRecord, RunRecord

FORMAT = 1


def summarize(run: RunRecord) -> dict[str, Any]:
    bad_files = {path: reason for rank in run.ranks for path, reason in rank.facts.bad_files.items()}
    return {
        "format": FORMAT,
        "name": run.facts.name,
        "status": run.status,
        "strategy": run.facts.strategy,
        "world_size": run.facts.world_size,
        "steps": run.step,
        "samples_per_second": run.samples_per_second,
        "measured_steps": run.ranks[0].measured.steps,
        "warmup": {"steps": run.ranks[0].warmup.steps, "seconds": run.ranks[0].warmup.wall},
        "metrics": run.metrics,
        "settings": run.facts.settings,
        "ranks": [_rank(rank) for rank in run.ranks],
        "findings": [],
        "bad_files": {"count": len(bad_files), "files": bad_files},
        "notices": run.notices,
    }


def _rank(rank: RankRecord) -> dict[str, Any]:
    tally = rank.tally
    return {
        "rank": rank.rank,
        "host": rank.facts.host,
        "devices": rank.facts.devices or ["cpu"],
        "seconds": tally.wall,
        "time": tally.shares(),
        "phases": {phase: tally.share(phase) for phase in tally.seconds},
        "syncs": rank.facts.syncs,
        "readings": {name: mean for name, (mean, _) in tally.readings.items()},
    }

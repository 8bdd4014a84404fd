"""Rehearsals: trials in which one device really runs one rank of N, and the speed of all N that follows from them."""

import math
from dataclasses import dataclass, field, replace
from statistics import stdev
from typing import Any

from trainer.config.schema import Config
from trainer.images.cache import CACHE_NOT_FILLED
from trainer.monitor.measure.efficiency import mfu
from trainer.monitor.measure.records import RunRecord, item_rate
from trainer.plan.cores import RANKS_PER_NODE
from trainer.tools.scale.points import Point, changed_settings, median_run
from trainer.tools.scale.projection import Projection, links_for, profile_step, project
from trainer.tools.scale.projection_links import Link
from trainer.tools.scale.setups import batch_overrides, fixed_batches
from trainer.tools.trials.disturbance import is_disturbed, without_disturbed, worst_disturbance
from trainer.tools.trials.runner import TrialRunner

LARGEST_SPREAD = 1.2  # of the slowest trial's step to the fastest's


@dataclass(frozen=True)
class RehearsedRank:
    """What the one rank was given, and what was measured on it. The fields are keys in scale.json."""

    batch_size: int  # its own share
    cores: int
    workers: int
    step_seconds: float  # with no exchange; the median of `repeats`
    repeats: list[float]
    compute_seconds: float  # of a step, as is the next
    data_seconds: float
    gpu_memory_gb: float | None
    host_memory_gb: float | None  # with its workers'
    gpu_peak_gb: float | None = None  # the most that its tensors took
    gpu_limit_gb: float | None = None  # the most that they could have taken
    items_per_second: float | None = None  # of this one rank, as is the next
    mfu: float | None = None


@dataclass(frozen=True)
class Rehearsal:
    """One rehearsed job. Nothing in it is a measurement of scaling. The fields are keys in scale.json."""

    world_size: int
    batch_size: int  # global
    measured: RehearsedRank
    modelled: list[Projection]  # one for each link; none for FSDP, whose exchanges have no model
    notes: list[str]
    strategy: str = "ddp"
    item_name: str = "items"
    predicted_peak_gb: float | None = None  # of the rank's GPU memory, before its first step; only under FSDP

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Rehearsal":
        measured = RehearsedRank(**stored["measured"])
        modelled = [Projection.from_json(projection) for projection in stored["modelled"]]
        return replace(cls(**stored), measured=measured, modelled=modelled)


@dataclass
class _Plan:
    """One job to rehearse, with the outcomes of its trials."""

    label: str
    overrides: list[str]
    runs: list[RunRecord] = field(default_factory=list)
    problem: str | None = None  # of the latest trial


class Rehearsals:
    """Runs the trials of scale.rehearse. Results are stored as they come, so that Ctrl-C loses none."""

    def __init__(self, config: Config, runner: TrialRunner) -> None:
        self._runner = runner
        self._cores = config.scale.cores_per_rank
        self._extra_rounds = config.scale.repeats if config.scale.extra_rounds == "auto" else config.scale.extra_rounds
        self._plans = []
        strategy = "fsdp" if config.strategy == "fsdp" else "ddp"
        size = config.train.batch_size or config.train.batch_per_device or 0
        for ranks in sorted(set(config.scale.rehearse)):
            for batch in fixed_batches(config):
                global_batch = size * ranks if batch == "per_device" else size
                overrides = [f"strategy={strategy}", f"trial.rehearse={ranks}", f"trial.cores={self._cores}"]
                label = f"the rehearsal of one rank of {ranks}, batch {global_batch}"
                self._plans.append(_Plan(label, [*overrides, *batch_overrides(batch, size)]))

    def run_round(self) -> None:
        """One more trial of each, unless it has only failed."""
        for plan in self._plans:
            if plan.runs or not plan.problem:
                self._run_trial(plan)

    def repeat_disturbed(self) -> None:
        """More trials of those that have no calm one."""
        for _ in range(self._extra_rounds):
            for plan in self._plans:
                if plan.runs and all(map(is_disturbed, plan.runs)):
                    self._run_trial(plan)

    def results(
        self, baseline: Point, alone: RunRecord, local_link: Link | None, user_link: Link | None
    ) -> list[Rehearsal]:
        """The arguments are as for `make_rehearsal`."""
        return [make_rehearsal(plan.runs, baseline, alone, local_link, user_link) for plan in self._plans if plan.runs]

    def results_alone(self) -> list[Rehearsal]:
        """For a model that no real setup of this host could run."""
        return [_unmodelled(without_disturbed(plan.runs)) for plan in self._plans if plan.runs]

    def notes(self) -> list[str]:
        """On what couldn't be rehearsed as the user asked."""
        notes = []
        for plan in self._plans:
            if plan.problem:
                notes.append(f"A trial of {plan.label} failed: {plan.problem}")
            elif not plan.runs:
                notes.append(f"There was no time for {plan.label}. Raise scale.budget_seconds.")
        cores = [run.ranks[0].facts.cores for plan in self._plans for run in plan.runs]
        if cores and self._cores != "auto" and max(cores) < self._cores:
            notes.append(
                f"The rehearsals had only this host's {max(cores)} cores, not scale.cores_per_rank={self._cores}."
            )
        return notes

    def _run_trial(self, plan: _Plan) -> None:
        if not self._runner.has_time_for():
            return
        trial = self._runner.run(plan.label, plan.overrides, processes=1)
        plan.problem = trial.problem
        if trial.record:
            plan.runs.append(trial.record)


def make_rehearsal(
    runs: list[RunRecord], baseline: Point, alone: RunRecord, local_link: Link | None, user_link: Link | None
) -> Rehearsal:
    """From one rehearsal's `runs`. Efficiency is against `baseline`, the curve's first point, whose run is `alone`."""
    runs = without_disturbed(runs)
    run = median_run(runs)
    rehearsal = _unmodelled(runs)
    rehearsal = replace(rehearsal, notes=[*rehearsal.notes, *_differences(run, alone)])
    if rehearsal.strategy == "fsdp":
        return rehearsal
    ranks = rehearsal.world_size
    batch_size = rehearsal.batch_size
    # Ranks differ from each other as this one does from trial to trial, and as it does from step to step.
    between_trials = stdev(map(_step_seconds, runs)) if len(runs) > 1 else 0.0

    def model(trial: RunRecord, link: Link) -> Projection:
        step = profile_step(trial)
        deviation = math.hypot(between_trials, step.deviation_seconds)
        samples = batch_size / ranks  # Of unequal shares, rank 0 has the largest.
        step = replace(step, samples=samples, deviation_seconds=deviation)
        return project(step, link, ranks, local_link).against(baseline.ideal(ranks))

    modelled = []
    for link in links_for(run, ranks, local_link, user_link):
        # The range also covers the trials' own spread.
        of_each_trial = [model(trial, link) for trial in runs]
        low = min(each.efficiency_low or each.efficiency for each in of_each_trial)
        high = max(each.efficiency_high or each.efficiency for each in of_each_trial)
        modelled.append(replace(model(run, link), efficiency_low=low, efficiency_high=high))
    return replace(rehearsal, modelled=modelled)


def _unmodelled(runs: list[RunRecord]) -> Rehearsal:
    run = median_run(runs)
    facts = run.facts
    assert facts.rehearsed_ranks
    return Rehearsal(
        world_size=facts.rehearsed_ranks,
        batch_size=facts.setting("batch_size"),
        measured=_measured(run, runs),
        modelled=[],
        notes=_notes(run, runs),
        strategy=facts.strategy,
        item_name=facts.item_name,
        predicted_peak_gb=facts.predicted_peak_gb,
    )


def _measured(run: RunRecord, runs: list[RunRecord]) -> RehearsedRank:
    facts = run.ranks[0].facts
    tally = run.ranks[0].tally
    shares = tally.shares()
    host_memory = tally.reading("host_memory_gb")
    return RehearsedRank(
        batch_size=round(tally.samples / tally.steps),
        cores=facts.cores,
        workers=facts.workers,
        step_seconds=_step_seconds(run),
        repeats=[_step_seconds(repeat) for repeat in runs],
        compute_seconds=shares["compute"] * _step_seconds(run),
        data_seconds=shares["data"] * _step_seconds(run),
        gpu_memory_gb=tally.reading("gpu_memory_gb") or tally.reading("gpu_peak_gb"),
        host_memory_gb=host_memory and host_memory + (tally.reading("worker_memory_gb") or 0.0),
        gpu_peak_gb=run.ranks[0].memory.get("gpu_peak_gb"),
        gpu_limit_gb=run.ranks[0].memory.get("gpu_limit_gb"),
        items_per_second=item_rate([tally]),
        mfu=mfu(facts, tally),
    )


def _notes(run: RunRecord, runs: list[RunRecord]) -> list[str]:
    """What a reader has to know before trusting it."""
    notes = []
    seconds = [_step_seconds(repeat) for repeat in runs]
    if is_disturbed(run):
        notes.append(f"It is inconclusive, since every trial was disturbed: {worst_disturbance(runs).text}.")
    elif max(seconds) > LARGEST_SPREAD * min(seconds):
        notes.append(f"Its trials differ by {max(seconds) / min(seconds) - 1:.0%}, so its figures are rough.")
    if run.facts.strategy == "fsdp":
        notes.append("FSDP's exchanges are neither measured nor modelled, so the real job will be slower.")
    if run.facts.setting("cuda_graph") is True:
        notes.append("It replays a CUDA graph, which DDP keeps only over a fast link. A slow one may do worse.")
    if CACHE_NOT_FILLED in run.notices:
        notes.append("There was no time to fill the image cache, so the data wait is that of a first epoch.")
    if run.facts.config.get("train.sync_batchnorm"):
        notes.append("SyncBatchNorm's exchanges are neither measured nor modelled, so the real job will be slower.")
    return notes


def _differences(run: RunRecord, alone: RunRecord) -> list[str]:
    """Notes on how the rehearsal differs from the baseline's run, `alone`."""
    notes = []
    changes = changed_settings(run, alone)
    if changes:
        notes.append(f"Unlike the first setup, it runs with {' and '.join(changes)}.")
    local_ranks = min(run.facts.rehearsed_ranks or 1, RANKS_PER_NODE)
    node_cores = local_ranks * run.ranks[0].facts.cores
    if node_cores > alone.ranks[0].facts.cores:
        notes.append(f"It stands for a node with {node_cores} cores, and this host has {alone.ranks[0].facts.cores}.")
    return notes


def _step_seconds(run: RunRecord) -> float:
    tally = run.ranks[0].tally
    return tally.wall / tally.steps

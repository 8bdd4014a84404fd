"""Waiting for data throughout an epoch: data_cpu, data_io and data_decoder."""

import dataclasses
import math
from collections.abc import Iterator

from trainer.monitor.diagnose.epoch_start import startup_share
from trainer.monitor.diagnose.finding import (
    NOTABLE,
    Finding,
    gain_from_saving,
    gain_range,
    median_rank,
    only_rank,
    rank_name,
    setting_fix,
    step_ms,
)
from trainer.monitor.diagnose.images import cheaper_images, saturated_decoder
from trainer.monitor.diagnose.lines import collating_part, sampled_load_seconds, with_loading_line
from trainer.monitor.diagnose.pace import busy_workers, gpu_idle_share, is_replayed, loader_sets_the_pace, worker_demand
from trainer.monitor.diagnose.wording import script_fix
from trainer.monitor.diagnose.workers import LoadingWork, best_workers, is_too_quick_for_workers, measure_loading
from trainer.monitor.measure.records import RankRecord, RunRecord

SHORTEST_WAIT_MS = 0.1  # Below this, the wait is the cost of asking for a batch.
SATURATED_PREFETCH = 0.8  # of the time
WORTHWHILE_GAIN = 1.1
SAMPLING_SECONDS = 1.0  # Busy workers have sent dozens of samples by then.


def slow_loader(run: RunRecord) -> Iterator[Finding]:
    """Most ranks wait for their batches."""
    rank = median_rank(run, lambda rank: steady_share(rank) + _idle_for_the_loader(rank))
    idle = _idle_for_the_loader(rank)
    share = steady_share(rank) + idle
    if share < NOTABLE or share * step_ms(rank) < SHORTEST_WAIT_MS:
        return
    finding = explain_wait(run, rank)
    if finding:
        yield dataclasses.replace(_with_idling(finding, idle), rank=only_rank(run))


def steady_share(rank: RankRecord) -> float:
    """The share of the time spent waiting for data, without the pauses at the start of each epoch."""
    return rank.tally.share("data") - startup_share(rank)


def explain_wait(run: RunRecord, rank: RankRecord) -> Finding | None:
    """Name the stage of the loader that `rank` waits for, going from the GPU back to the storage.

    None if there are no readings yet to tell busy workers from idle ones.
    """
    tally = rank.tally
    share = steady_share(rank)
    in_stalls = _waits_in_stalls(rank, share)
    waits = f"{rank_name(run, rank).capitalize()} waits {share:.0%} of the time for data"
    if in_stalls:
        waits += f", in a stall about every {tally.steps / tally.count('stalls'):.0f} steps"

    decoder = saturated_decoder(run, rank, share, waits)
    if decoder:
        return decoder

    prefetching = tally.count("prefetch_seconds") / tally.wall
    if prefetching > SATURATED_PREFETCH:
        evidence = f"{waits}. The thread that takes batches to the GPU is busy {min(1, prefetching):.0%} of the time."
        return _out_of_cores(run, rank, share, evidence)

    work = measure_loading(rank)
    if work is None:
        return None
    sign = None if in_stalls else _sign_of_slow_handover(run, rank)
    if sign:
        return _slow_handover(run, rank, share, f"{waits}, {sign}: handing each batch over is the limit.")

    finding = _slow_loading(run, rank, work, f"{waits}. {_describe_loading(rank, work)}", in_stalls)
    # Workers that are mostly idle may spend their time on one line, and stall on another.
    is_unclear = in_stalls and busy_workers(rank) < rank.facts.workers / 2
    return finding if is_unclear else with_loading_line(finding, rank)


def _slow_loading(run: RunRecord, rank: RankRecord, work: LoadingWork, evidence: str, in_stalls: bool) -> Finding:
    """For a wait that is due to the loading itself: more workers if they would help, or else what would."""
    share = steady_share(rank)
    if not in_stalls and is_too_quick_for_workers(run, rank, work):
        return _quick_loading(rank, share, evidence)
    stall_steps = share * rank.tally.steps / rank.tally.count("stalls") if in_stalls else 0.0
    workers, gain = best_workers(run, rank, share, work, stall_steps)
    if workers > rank.facts.workers and gain.expected >= WORTHWHILE_GAIN:
        fix, overrides = _more_workers_fix(run, rank, work, workers, in_stalls)
        cause = "data_cpu" if work.is_cpu_bound else "data_io"
        if gain.crowds_threads and not run.facts.config:  # How the step does with fewer threads isn't known.
            threads = max(1, rank.facts.cores // rank.facts.local_ranks - workers)
            fix += f" Also call torch.set_num_threads({threads}), or the workers will slow the step."
            return Finding(cause, rank.rank, share, evidence, fix)
        span = gain_range(gain.low, gain.high)
        return Finding(
            cause, rank.rank, share, evidence, fix, expected_gain=gain.expected, overrides=overrides, gain_range=span
        )
    if work.is_cpu_bound:
        return _out_of_cores(run, rank, share, evidence)
    return _slow_storage(run, rank, share, evidence)


def _quick_loading(rank: RankRecord, share: float, evidence: str) -> Finding:
    """For short steps whose loading is shorter still. Of ready tensors, a DataLoader has only to collate a batch."""
    fix = (
        f"A batch loads in only {step_ms(rank, 'data'):.1f} ms, and one from a worker may take as long to receive. "
        "If the data fits in memory and has no random transforms, keep the data as tensors, and slice batches from "
        "those. With larger batches, workers would help."
    )
    collating = collating_part(rank)
    if collating is None:
        return Finding("data_cpu", rank.rank, share, evidence, fix)
    gain = gain_from_saving(share * (1 - collating))
    span = gain_range(gain, gain_from_saving(share))
    return Finding("data_cpu", rank.rank, share, evidence, fix, expected_gain=gain, gain_range=span)


def _idle_for_the_loader(rank: RankRecord) -> float:
    """The GPU's idle time within steps, where that is the loader's doing too.

    A starved step starts with nothing queued, and shares the cores with a loader at full tilt.
    """
    return gpu_idle_share(rank) if loader_sets_the_pace(rank) and not is_replayed(rank) else 0.0


def _with_idling(finding: Finding, idle: float) -> Finding:
    """`finding`, with the GPU's `idle` share added to its own."""
    share = finding.share + idle
    if idle < NOTABLE:
        return dataclasses.replace(finding, share=share)
    evidence = (
        f"{finding.evidence} The GPU idles for another {idle:.0%} within steps, "
        "but faster launches would only wait longer for this loader."
    )
    gain = finding.expected_gain
    span = finding.gain_range
    if "data.decode=auto" in finding.overrides:  # That frees the cores too.
        gain = gain_from_saving(share)
        span = gain_range(gain_from_saving(finding.share), gain)
    elif gain:  # How much of the idling goes with the wait shows only afterwards.
        low, high = span or (gain, gain)
        span = gain_range(low, high * gain_from_saving(share) / gain_from_saving(finding.share))
    return dataclasses.replace(finding, share=share, evidence=evidence, expected_gain=gain, gain_range=span)


def _waits_in_stalls(rank: RankRecord, share: float) -> bool:
    """Whether most of the wait comes in occasional long stalls. A few stalls beside a steady wait aren't its cause."""
    tally = rank.tally
    are_occasional = 0 < tally.count("stalls") <= tally.steps / 2.5
    stall_seconds = tally.counts.get("stall_seconds", math.inf)
    return are_occasional and stall_seconds > share * tally.wall / 2


def _sign_of_slow_handover(run: RunRecord, rank: RankRecord) -> str | None:
    """A clause on what shows that the limit is getting finished batches from the workers. None if nothing does."""
    tally = rank.tally
    workers = rank.facts.workers
    if not workers:
        return None
    training_seconds = tally.wall * (1 - tally.share("validation", "checkpoint"))  # Workers rest during those.
    loading = (tally.count("load_seconds") or sampled_load_seconds(rank)) / training_seconds
    was_measured = loading or (run.facts.framework and tally.wall > SAMPLING_SECONDS)  # `watch` always samples them.
    is_cpu_saturated = not tally.count("load_seconds") and worker_demand(rank) >= workers / 2  # surer than samples
    if was_measured and loading < workers / 2 and not is_cpu_saturated:
        busy = f"busy only {loading / workers:.0%} of the time" if loading else "hardly ever busy"
        return f"though its workers are {busy}"
    receiving = tally.count("data_cpu_seconds") / (tally.count("data_host_seconds") or math.inf)
    if receiving > 0.5:
        return f"and is itself on the CPU for {min(1, receiving):.0%} of that wait"
    return None


def _describe_loading(rank: RankRecord, work: LoadingWork) -> str:
    """A sentence on how busy the loading keeps the CPU."""
    cpu_use = min(1, work.computing / work.occupied)
    if rank.facts.workers:
        sentence = f"Its {rank.facts.workers} worker(s) are at {cpu_use:.0%} CPU"
    else:
        sentence = f"With no workers it loads between steps, at {cpu_use:.0%} CPU"
    if not work.is_cpu_bound:
        return f"{sentence}, so the time goes to storage or the network."
    idle_cores = rank.tally.reading("idle_cores")
    if idle_cores is None:
        return f"{sentence}."
    return f"{sentence}, and {idle_cores:.1f} cores are idle."


def _more_workers_fix(
    run: RunRecord, rank: RankRecord, work: LoadingWork, workers: int, in_stalls: bool
) -> tuple[str, list[str]]:
    overrides = [f"data.workers={workers}"]
    if in_stalls and rank.facts.workers and run.facts.config.get("data.prefetch", 2) < 4:
        overrides.append("data.prefetch=4")
    fix, overrides = setting_fix(run, overrides, script_fix(run, "workers", workers=workers))

    cheaper = cheaper_images(run, rank)
    if not work.is_cpu_bound:
        fix += " More reads then overlap. A local disk would help too."
    elif cheaper:
        alternative, _ = cheaper
        fix += f" Or: {alternative}"
    if not rank.facts.devices and rank.facts.threads > 1 and run.facts.config.get("speed.threads") == "auto":
        fix += " The step then gets fewer threads, which the estimate leaves out."
    return fix, overrides


def _slow_handover(run: RunRecord, rank: RankRecord, share: float, evidence: str) -> Finding:
    if rank.facts.devices and run.facts.setting("decode") == "cpu" and cheaper_images(run, rank):
        return _out_of_cores(run, rank, share, evidence)
    if run.facts.images and rank.facts.devices:  # Such a batch is one tensor already.
        fix = "One thread takes in every batch for the GPU: it needs a faster or quieter core."
    else:
        fix = "Put fewer separate tensors in a batch, or use larger batches."
    return Finding("data_cpu", rank.rank, share, evidence, f"More workers won't help. {fix}")


def _out_of_cores(run: RunRecord, rank: RankRecord, share: float, evidence: str) -> Finding:
    """For loading that needs more CPU than there is: the only cures are less work and more cores."""
    cheaper = cheaper_images(run, rank)
    if cheaper:
        fix, overrides = cheaper
        fix = f"More workers won't help. {fix}"
        gain = gain_from_saving(share)
        return Finding("data_cpu", rank.rank, share, evidence, fix, expected_gain=gain, overrides=overrides)
    if run.facts.images:
        less_work = "store smaller files"
    else:
        less_work = "do less per sample, keep the data as tensors, or decode on the GPU"
    fix = f"More workers won't help. Give the job more cores, or {less_work}."
    return Finding("data_cpu", rank.rank, share, evidence, fix)


def _slow_storage(run: RunRecord, rank: RankRecord, share: float, evidence: str) -> Finding:
    fix = "Copy the data to a local disk, or into memory."
    idle_cores = rank.tally.reading("idle_cores")
    if idle_cores is not None and idle_cores < 0.5 and not run.facts.streaming:
        fix += " More workers would overlap the reads, but no core is free for them."
    return Finding("data_io", rank.rank, share, evidence, fix)

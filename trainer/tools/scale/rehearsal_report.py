"""The two tables of the rehearsals: what was measured on the one rank, and what is modelled from that."""

from trainer.monitor.reports.columns import rate_text
from trainer.monitor.reports.document import Table
from trainer.monitor.units import size_text
from trainer.plan.cores import RANKS_PER_NODE
from trainer.tools.scale.rehearsal import Rehearsal

LONG_DATA_WAIT = 0.1  # as a share of the step
TIGHT_FIT = 0.9  # of the card's memory


def rehearsal_tables(rehearsals: list[Rehearsal]) -> list[Table]:
    """Neither title can be taken for measured scaling."""
    tables = [_measured_table(rehearsals), _modelled_table(rehearsals)]
    return [table for table in tables if table.rows]


def _measured_table(rehearsals: list[Rehearsal]) -> Table:
    rows = []
    sentences = ["One device ran one rank's share of the batch, the cores and the cache. No other rank ran."]
    for rehearsal in rehearsals:
        rank = rehearsal.measured
        milliseconds = [f"{1e3 * part:.1f}" for part in (rank.step_seconds, rank.compute_seconds, rank.data_seconds)]
        gigabytes = [f"{size:.1f}" if size else "" for size in (rank.gpu_memory_gb, rank.host_memory_gb)]
        rows.append(
            [f"1 of {rehearsal.world_size}", f"{rank.batch_size:,}", str(rank.cores), *milliseconds, *gigabytes]
        )

        notes = [*_fit_and_rate(rehearsal), *rehearsal.notes]
        if rank.data_seconds > LONG_DATA_WAIT * rank.step_seconds:
            notes.append(
                f"It waits for data {rank.data_seconds / rank.step_seconds:.0%} of the time, with {rank.workers} "
                f"worker(s) on {rank.cores} core(s). If your nodes have more, set scale.cores_per_rank."
            )
        if notes:
            sentences.append(f"{_label(rehearsal)}: {' '.join(notes)}")
    columns = ["rank", "its batch", "cores", "step, ms", "compute", "data wait", "GPU GB", "host GB"]
    return Table("Rehearsed: measured on one rank alone", columns, rows, explanation=" ".join(sentences))


def _fit_and_rate(rehearsal: Rehearsal) -> list[str]:
    rank = rehearsal.measured
    sentences = []
    if rank.gpu_peak_gb and rank.gpu_limit_gb:
        is_tight = rank.gpu_peak_gb > TIGHT_FIT * rank.gpu_limit_gb
        answer = "It only just fits, and NCCL's buffers may not" if is_tight else "It fits"
        peak = size_text(rank.gpu_peak_gb * 1e9)
        sentences.append(f"{answer}: its peak is {peak} of this card's {size_text(rank.gpu_limit_gb * 1e9)}.")
    if rehearsal.predicted_peak_gb:
        sentences.append(f"The peak that was predicted for a GPU is {size_text(rehearsal.predicted_peak_gb * 1e9)}.")
    if rank.items_per_second:
        utilization = f", at an MFU of {rank.mfu:.0%}" if rank.mfu else ""
        sentences.append(f"The rank does {rate_text(rank.items_per_second)} {rehearsal.item_name}/s{utilization}.")
    return sentences


def _modelled_table(rehearsals: list[Rehearsal]) -> Table:
    rows = []
    for rehearsal in rehearsals:
        for number, projection in enumerate(rehearsal.modelled):
            added_seconds = rehearsal.batch_size / projection.samples_per_second - rehearsal.measured.step_seconds
            rows.append(
                [
                    "" if number else _label(rehearsal),
                    projection.link.name,
                    f"{1e3 * max(0.0, added_seconds):.1f}",
                    rate_text(projection.samples_per_second),
                    projection.efficiency_text(),
                ]
            )
    explanation = (
        "Each row adds a modelled time to the rehearsed step: the gradient exchange, and waiting for the slowest rank. "
        f"A node has up to {RANKS_PER_NODE} ranks. The likely range is in brackets."
    )
    columns = ["", "link", "added ms", "samples/s", "efficiency"]
    return Table("Rehearsed: all ranks, modelled and not measured", columns, rows, 2, explanation)


def _label(rehearsal: Rehearsal) -> str:
    return f"{rehearsal.strategy} x {rehearsal.world_size}, batch {rehearsal.batch_size:,}"

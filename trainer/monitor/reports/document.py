"""A report's content, apart from its form: the terminal, Markdown and HTML all show these tables and sentences."""

import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

from trainer.config.typed import spell
from trainer.monitor.diagnose.finding import Finding
from trainer.monitor.measure.efficiency import flops_text, joules_per_sample, mfu, tflops
from trainer.monitor.measure.records import GROUPS, RankRecord, RunFacts, RunRecord, Tally, item_rate
from trainer.monitor.reports.columns import (
    DETAILS,
    HARDWARE,
    LIVE,
    Column,
    device_rows,
    measured_columns,
    rate_text,
)
from trainer.monitor.units import duration_text, size_text

MAX_RANK_ROWS = 8
MAX_BAD_FILE_ROWS = 50
SMALLEST_PHASE = 0.0005  # A smaller share would be shown as 0.0%.
_PROFILE_TITLES = {
    "categories": "Profile of rank 0, by category",
    "kernels": "Top kernels",
    "modules": "Top modules, forward pass",
}

_MEMORY_TITLES = {
    "host_memory_gb": "host",
    "worker_memory_gb": "of it, workers",
    "host_peak_gb": "host peak",
    "host_free_gb": "host free",
    "host_limit_gb": "host limit",
    "gpu_allocated_gb": "GPU between steps",
    "gpu_peak_gb": "GPU peak",
    "gpu_limit_gb": "GPU limit",
}

RankTallies = list[tuple[int, Tally]]  # each with its rank's number


@dataclass(frozen=True)
class Table:
    """Cells of plain text. Each output escapes them in its own way."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # These come first. The others hold numbers, and are aligned to the right.
    explanation: str = ""  # how to read the table, shown below its title


def headline(run: RunRecord) -> str:
    """Such as "Finished at step 600: 7,235 samples/s after 12 s of warm-up"."""
    state = "Still running or killed," if run.status == "running" else run.status.capitalize()
    rate, unit = run.speed
    if not rate:
        is_watched = run.facts.framework and run.step
        return f"{state} at step {run.step}, too soon to be timed" if is_watched else f"{state} before its first step"
    rank0 = run.ranks[0]
    warmup = f"after {duration_text(rank0.warmup.wall)} of warm-up" if rank0.measured.steps else "all in warm-up"
    items = items_text(run.facts, run.timed)
    return f"{state} at step {run.step:,}: {rate_text(rate)} {unit}{items} {warmup}"


def items_text(facts: RunFacts, tallies: list[Tally]) -> str:
    """Such as " (518,000 tokens/s)", to follow the rate of samples. Empty if no items were counted."""
    rate = item_rate(tallies)
    return f" ({rate_text(rate)} {facts.item_name}/s)" if rate else ""


def setup_text(run: RunRecord) -> str:
    """Such as "resnet50, ddp, 2 rank(s) on 1 host(s), 2 x NVIDIA H200"."""
    hosts = len({rank.facts.host for rank in run.ranks})
    if run.facts.rehearsed_ranks:
        return f"{run.facts.name}, a rehearsal of one rank of {run.facts.rehearsed_ranks}, {hardware_text(run)}"
    return f"{run.facts.name}, {run.facts.strategy}, {len(run.ranks)} rank(s) on {hosts} host(s), {hardware_text(run)}"


def hardware_text(run: RunRecord) -> str:
    """Such as "2 x NVIDIA H200", or "CPU"."""
    cards = Counter(name for rank in run.ranks for name in rank.facts.devices)
    return ", ".join(f"{count} x {name}" for name, count in cards.items()) or "CPU"


def efficiency_text(rank: RankRecord) -> str:
    """The arithmetic rate, its share of the card's peak (MFU) and the energy, as far as they are known."""
    rate = tflops(rank.facts, rank.tally)
    share_of_peak = mfu(rank.facts, rank.tally)
    joules = joules_per_sample(rank.tally)
    parts = []
    if rate:
        parts.append(flops_text(rate))
    if share_of_peak:
        parts.append(f"MFU {share_of_peak:.1%}")
    if joules:
        parts.append(f"{joules:.3g} J per sample")
    return ", ".join(parts)


def memory_text(run: RunRecord) -> str:
    """Such as "host 3.2 GB with 57 GB free, GPU 20.1 GB of 79.2 GB": the peaks of the rank that needs most."""
    parts = []
    host = max((rank.memory for rank in run.ranks), key=lambda memory: memory.get("host_peak_gb", 0))
    if "host_peak_gb" in host:
        parts.append(f"host {size_text(1e9 * host['host_peak_gb'])} with {size_text(1e9 * host['host_free_gb'])} free")
    gpu = max((rank.memory for rank in run.ranks), key=lambda memory: memory.get("gpu_peak_gb", 0))
    if "gpu_peak_gb" in gpu:
        parts.append(f"GPU {size_text(1e9 * gpu['gpu_peak_gb'])} of {size_text(1e9 * gpu['gpu_limit_gb'])}")
    return ", ".join(parts)


def finding_title(finding: Finding) -> str:
    """Such as "straggler (rank 1): 30% of the time"."""
    rank = "" if finding.rank is None else f" (rank {finding.rank})"
    if finding.memory:
        outlook = f" runs out in about {duration_text(finding.seconds_left)}" if finding.seconds_left else ""
        return f"{finding.cause}{rank}: {'GPU' if finding.memory == 'gpu' else 'host'} memory{outlook}"
    return f"{finding.cause}{rank}: {finding.share:.0%} of the time"


def finding_outlook(finding: Finding) -> str:
    """What the fix would gain, and whether it changes what the model learns."""
    if finding.memory:
        return "This is about whether the run can go on, not about its speed."
    span = "{:.1f} to {:.1f}".format(*finding.gain_range) if finding.gain_range else ""
    if finding.expected_gain and span:
        gain = f"Expect about {finding.expected_gain:.1f} times the speed ({span})"
    elif span:
        gain = f"Expect {span} times the speed"
    elif finding.expected_gain and finding.expected_gain < 1.05:
        gain = "Expect no gain from this fix alone"
    elif finding.expected_gain:
        gain = f"Expect about {finding.expected_gain:.1f} times the speed"
    else:
        gain = "The gain can't be estimated"
    results = "this changes training results" if finding.changes_results else "results are unchanged"
    return f"{gain}; {results}."


def rank_tallies(run: RunRecord) -> RankTallies:
    """The whole run's tallies, in the form that the live display has for the latest steps."""
    return [(rank.rank, rank.tally) for rank in run.ranks]


def rank_rows(ranks: RankTallies) -> list[tuple[str, Tally]]:
    """Named rows for all of a few ranks. Of many, for those that wait least: the others are waiting for them."""
    by_waiting = sorted(ranks, key=lambda rank: rank[1].share("waiting"))
    shown = sorted(by_waiting[:MAX_RANK_ROWS], key=lambda rank: rank[0])
    return [row for rank, tally in shown for row in device_rows(rank, tally)]


def time_table(ranks: RankTallies) -> Table:
    """Where each rank's time went, with the main readings of its hardware."""
    return _rank_table("Time by rank", LIVE, ranks)


def profile_tables(run: RunRecord) -> list[Table]:
    """What the profiler found on rank 0. There are none unless the run was profiled."""
    tables = []
    for name, entries in run.ranks[0].facts.profile.items():
        rows = [[label, f"{ms:,.2f}", f"{share:.1%}"] for label, ms, share in entries]
        if rows:
            tables.append(Table(_PROFILE_TITLES[name], ["", "ms a step", "share"], rows))
    return tables


def best_text(best: dict[str, Any]) -> str:
    """Such as "score 0.93 (accuracy), at step 1,200"."""
    step = f", at step {best['step']:,}" if best["step"] else ""
    return f"score {best['score']:.4g} ({best['name']}){step}"


def bad_files(run: RunRecord) -> dict[str, str]:
    """{path: reason} for the files that couldn't be read. Over the epochs, several ranks meet the same one."""
    return {path: reason for rank in run.ranks for path, reason in rank.facts.bad_files.items()}


def detail_tables(run: RunRecord) -> list[Table]:
    """The tables that end a written report. Those with nothing to show are left out."""
    metrics = [[name, f"{value:.5g}"] for name, value in run.metrics.items()]
    settings = [[name, spell(setting["value"]), setting["reason"]] for name, setting in run.facts.settings.items()]
    hardware = _rank_table("Hardware", [*HARDWARE, *DETAILS], rank_tallies(run))

    tables = [_phase_table(run)]
    if len(hardware.columns) > 1:  # The first only names the rank.
        tables.append(hardware)
    tables += [
        _memory_table(run),
        *profile_tables(run),
        Table("Last validation", ["", "value"], metrics),
        Table("In best.pt", [""], [[best_text(run.best)]] if run.best else []),
        Table("Settings", ["", "value", "reason"], settings, text_columns=3),
        _bad_file_table(run),
        Table("Notices", [""], [[text] for text in run.notices]),
    ]
    return [table for table in tables if table.rows]


def _rank_table(title: str, columns: list[Column], ranks: RankTallies) -> Table:
    if len(ranks) > MAX_RANK_ROWS:
        title += f" (the {MAX_RANK_ROWS} of {len(ranks)} ranks that wait least)"
    named_tallies = rank_rows(ranks)
    columns = measured_columns(columns, [tally for _, tally in named_tallies])
    rows = [[name, *(column.text(tally) for column in columns)] for name, tally in named_tallies]
    return Table(title, ["", *(column.title for column in columns)], rows)


def _bad_file_table(run: RunRecord) -> Table:
    rows = [[path, reason] for path, reason in bad_files(run).items()]
    title = "Unreadable files"
    if len(rows) > MAX_BAD_FILE_ROWS:
        title += f" ({MAX_BAD_FILE_ROWS} of the {len(rows):,} that summary.json lists)"
    return Table(title, ["file", "reason"], rows[:MAX_BAD_FILE_ROWS], text_columns=2)


def _memory_table(run: RunRecord) -> Table:
    """The latest readings. Of many ranks, those that hold most."""
    measured = [rank for rank in run.ranks if rank.memory]
    by_size = sorted(measured, key=lambda rank: -rank.memory.get("host_memory_gb", 0))
    shown = sorted(by_size[:MAX_RANK_ROWS], key=lambda rank: rank.rank)
    names = [name for name in _MEMORY_TITLES if any(name in rank.memory for rank in shown)]
    rows = []
    for rank in shown:
        sizes = [size_text(1e9 * rank.memory[name]) if name in rank.memory else "" for name in names]
        rows.append([f"rank{rank.rank}", *sizes])
    title = "Memory at the last step"
    if len(measured) > len(shown):
        title += f" (the {len(shown)} of {len(measured)} ranks that hold most on the host)"
    return Table(title, ["", *(_MEMORY_TITLES[name] for name in names)], rows)


def _phase_table(run: RunRecord) -> Table:
    """Each phase's share of the time, and how much that differs between the ranks."""
    rows = []
    for group, phases in GROUPS.items():
        for phase in phases:
            shares = [rank.tally.share(phase) for rank in run.ranks]
            if max(shares) >= SMALLEST_PHASE:
                spread = (min(shares), statistics.median(shares), max(shares))
                rows.append([group, phase, *(f"{share:.1%}" for share in spread)])
    return Table("Phases, over the ranks", ["", "", "least", "median", "most"], rows, text_columns=2)

"""The figures that are charted, by name. TensorBoard and the trackers show the same ones."""

import statistics

from trainer.monitor.diagnose.finding import mean_share
from trainer.monitor.measure.collect import speed_by_name
from trainer.monitor.measure.efficiency import joules_per_sample, mfu, tflops
from trainer.monitor.measure.records import GROUPS, RunRecord, Tally, Window, item_rate, step_rate
from trainer.monitor.reports.columns import ALL, Column, device_rows

MAX_RANK_LINES = 16  # Past that: the lowest, the median and the highest.


def speed_figures(run: RunRecord, windows: list[Window]) -> dict[str, float]:
    """The whole job's speed and efficiency in the latest steps, given each rank's window."""
    figures = {f"train/{name}": rate for name, rate in speed_by_name(windows).items()}
    items_per_second = item_rate([window.tally for window in windows])
    if items_per_second:
        figures[f"train/{run.facts.item_name}_per_second"] = items_per_second
    facts = run.ranks[0].facts
    tally = windows[0].tally
    efficiency = {
        "tflops": tflops(facts, tally),
        "mfu": mfu(facts, tally),
        "joules_per_sample": joules_per_sample(tally),
    }
    return figures | {f"efficiency/{name}": figure for name, figure in efficiency.items() if figure}


def rank_figures(windows: list[Window]) -> dict[str, dict[str, float]]:
    """For each chart, the next point of each of its lines, such as {"time/step_ms": {"rank0": 21.5}}."""
    rows = [row for window in windows for row in device_rows(window.rank, window.tally)]
    return {column.tag: _values_by_line(column, rows) for column in ALL}


def summary_figures(run: RunRecord) -> dict[str, float]:
    """The shares and the speed over the whole run. A speed that wasn't measured is 0."""
    figures = {f"summary/{group}_share": mean_share(run, *phases) for group, phases in GROUPS.items()}
    figures["summary/samples_per_second"] = run.samples_per_second or 0.0
    figures["summary/steps_per_second"] = step_rate(run.timed) or 0.0
    return figures


def measured_summary_figures(run: RunRecord) -> dict[str, float]:
    """Those of `summary_figures` that were measured."""
    figures = summary_figures(run)
    if not figures["summary/samples_per_second"]:
        del figures["summary/samples_per_second"]
    return figures if figures["summary/steps_per_second"] else {}


def _values_by_line(column: Column, rows: list[tuple[str, Tally]]) -> dict[str, float]:
    """A line for each rank, or three that sum up many ranks."""
    by_rank = {}
    for name, tally in rows:
        value = column.read(tally)
        if value is not None:
            by_rank[name] = value
    if len(rows) <= MAX_RANK_LINES or not by_rank:
        return by_rank
    values = list(by_rank.values())
    return {"ranks-min": min(values), "ranks-median": statistics.median(values), "ranks-max": max(values)}
